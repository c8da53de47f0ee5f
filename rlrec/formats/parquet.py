"""One Parquet file with a row for each step."""

import math
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from rlrec.base.optional import require
from rlrec.formats import exchange
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EPISODE, STEP, transition_schema, transitions
from rlrec.formats.exporting.splits import draw_split_columns
from rlrec.values import columns
from rlrec.values.columns import JSON, Column, ColumnType, paths_under
from rlrec.values.schema import presence

if TYPE_CHECKING:
    import pyarrow as pa


_PURPOSE = "The parquet format"
# The columns' names are in the singular, like the fields of `rlrec.Step`.
_NAMES = {
    EPISODE: "episode",
    STEP: "step",
    columns.OBSERVATIONS: "observation",
    columns.ACTIONS: "action",
    columns.REWARDS: "reward",
    exchange.NEXT_OBSERVATIONS: "next_observation",
    columns.TERMINATEDS: "terminated",
    columns.TRUNCATEDS: "truncated",
    columns.AGENTS: "agents",
    columns.INFOS: "info",
    columns.LOG_PROBS: "log_prob",
    columns.VALUES: "value",
    columns.EXTRAS: "extras",
    **exchange.PARQUET_EPISODE_COLUMNS,
    **dict.fromkeys((columns.TASKS, columns.STEP_TASKS), exchange.STEP_TASK_NAMES["parquet"]),
}


def write(job: Job) -> None:
    """Exports the dataset as one Parquet file, with a row for each transition."""
    draw_split_columns(job)
    arrow, parquet = require("pyarrow", _PURPOSE), require("pyarrow.parquet", _PURPOSE)
    schema = transition_schema(job.view)
    names = {
        path: name + path.removeprefix(root)
        for root, name in _NAMES.items()
        for path in paths_under(schema, root)
        if schema[path].numpy_dtype.kind != "c"  # Arrow has no complex numbers
    }
    job.report_left_out(names)
    if columns.STEP_TASKS in names:
        names.pop(columns.TASKS, None)
    fields = [
        arrow.field(
            name,
            _arrow_type(arrow, schema[path]),
            metadata={"encoding": "json"} if schema[path].dtype == JSON else None,
        )
        for path, name in names.items()
    ]
    layout = arrow.schema(fields, {exchange.PROVENANCE: exchange.provenance(job.contents, [])})
    with parquet.ParquetWriter(job.path, layout, compression="zstd") as writer:
        for done, block in transitions(job.view, list(names)):
            arrays = [
                _arrow_array(arrow, block[path], field.type) for path, field in zip(names, fields)
            ]
            writer.write_table(arrow.Table.from_arrays(arrays, schema=writer.schema))
            job.report(done)


def _arrow_type(arrow: ModuleType, kind: ColumnType) -> "pa.DataType":
    if kind.is_text:
        return arrow.string()
    nested = arrow.from_numpy_dtype(kind.numpy_dtype)
    for size in reversed(kind.shape):
        # Readers fail on a list of fixed size that is null or empty.
        nested = arrow.list_(nested, -1 if kind.masked or not all(kind.shape) else size)
    return nested


def _arrow_array(arrow: ModuleType, column: Column, arrow_type: "pa.DataType") -> "pa.Array":
    """Returns a column as an Arrow array of nested lists, with null for absent rows."""
    values, present = column.values, presence(column)
    if values.ndim == 1:
        return arrow.array(values, arrow_type, mask=~present)
    values = values if present.all() else values[present]
    array = arrow.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        size = values.shape[axis]
        if arrow.types.is_fixed_size_list(arrow_type):
            array = arrow.FixedSizeListArray.from_arrays(array, size)
            continue
        filled = present if axis == 1 else np.ones(math.prod(values.shape[:axis]), bool)
        offsets = arrow.array(np.append(0, np.cumsum(filled)) * size, arrow.int32())
        array = arrow.ListArray.from_arrays(offsets, array, mask=arrow.array(~filled))
    return array
