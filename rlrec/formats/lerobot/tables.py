"""Writing the Parquet files of a LeRobot dataset, and the statistics that it normalises with."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlrec.base.optional import require
from rlrec.base.threads import in_threads
from rlrec.base.types import JsonObject
from rlrec.datasets.dimensions import Dimensions
from rlrec.formats.exporting.demonstrations import image_file
from rlrec.formats.exporting.features import ARRAY, Feature
from rlrec.formats.lerobot import layout
from rlrec.values.columns import TEXT
from rlrec.values.jsontext import from_json
from rlrec.values.robot_names import DEPTH

if TYPE_CHECKING:
    import pyarrow as pa


PURPOSE = "The lerobot format"
FILE_BYTES = 100 << 20
EPISODES_IN_FILE = 1000
_ROW_GROUP_BYTES = 1 << 24

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
PIXELS_OF_A_FRAME = 512
SAMPLED_ROWS, SAMPLED_VALUES = 1 << 16, 1 << 20


def write_table(folder: str, name: str, table: "pa.Table") -> None:
    require("pyarrow.parquet", PURPOSE).write_table(table, _new_file(folder, name))


def _new_file(folder: str, name: str) -> Path:
    (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
    return path


def write_texts(folder: str, name: str, texts: list[str]) -> None:
    """Writes the tasks or the subtasks, as pandas' index, from which LeRobot takes them."""
    word = name.removesuffix("s")
    types = {f"{word}_index": ("int64", "int64"), word: ("unicode", "object")}
    columns = [
        {"name": key, "field_name": key, "pandas_type": own, "numpy_type": held, "metadata": None}
        for key, (own, held) in types.items()
    ]
    for_pandas = {"index_columns": [word], "column_indexes": [], "columns": columns}
    table = require("pyarrow", PURPOSE).table(
        {f"{word}_index": range(len(texts)), word: texts},
        metadata={"pandas": json.dumps(for_pandas)},
    )
    write_table(folder, layout.TEXTS.format(name), table)


class EpisodeTables:
    """Writes the Parquet files that have a row for each episode."""

    def __init__(self, folder: str) -> None:
        self._folder, self._file = folder, 0
        self._rows: list[dict[str, object]] = []

    def add(self, row: dict[str, object]) -> None:
        self._rows.append(row | layout.file_indices(self._file, "meta/episodes/"))
        if len(self._rows) == EPISODES_IN_FILE:
            self.end_file()

    def end_file(self) -> None:
        if self._rows:
            table = require("pyarrow", PURPOSE).Table.from_pylist(self._rows)
            name = layout.EPISODES.format(**layout.file_indices(self._file))
            write_table(self._folder, name, table)
            self._rows, self._file = [], self._file + 1


class StepTables:
    """Writes the Parquet files of the steps. An episode has its own row groups, in one file."""

    def __init__(
        self, folder: str, features: list[Feature], types: "dict[str, pa.DataType]"
    ) -> None:
        """`types` has the Arrow type to restore for each feature that rlrec holds as JSON."""
        self._arrow, self._parquet = (
            require(each, PURPOSE) for each in ("pyarrow", "pyarrow.parquet")
        )
        self._folder, self._features, self._types = folder, features, types
        cameras = (each for each in features if each.kind not in (ARRAY, TEXT))
        images = {each.name: {"_type": "Image"} for each in cameras}
        self._metadata = {"huggingface": json.dumps({"info": {"features": images}})}
        self._writer: pa.parquet.ParquetWriter | None = None
        self._batches: list[pa.RecordBatch] = []
        self._file = self._episodes = self._file_bytes = self._waiting_bytes = 0

    def add(self, rows: dict[str, np.ndarray]) -> None:
        columns = {each.name: self._column(each, rows[each.name]) for each in self._features}
        self._batches.append(self._arrow.record_batch(columns, metadata=self._metadata))
        self._waiting_bytes += self._batches[-1].nbytes
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()

    def end_episode(self) -> dict[str, int]:
        """Ends the episode, and returns the chunk and file index of its Parquet file."""
        self._write_row_group()
        place = layout.file_indices(self._file, "data/")
        self._episodes += 1
        if self._file_bytes >= FILE_BYTES or self._episodes == EPISODES_IN_FILE:
            self.close()
            self._file, self._episodes, self._file_bytes = self._file + 1, 0, 0
        return place

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _column(self, feature: Feature, rows: np.ndarray) -> "pa.Array":
        arrow = self._arrow
        if (kind := self._types.get(feature.name)) is not None:
            return arrow.array([from_json(text or "null") for text in rows], kind)
        if feature.kind == TEXT:
            return arrow.array([text.encode(errors="replace") for text in rows], arrow.string())
        if feature.kind != ARRAY:
            files = [{"bytes": each, "path": None} for each in in_threads(image_file, rows)]
            return arrow.array(
                files, arrow.struct({"bytes": arrow.binary(), "path": arrow.string()})
            )
        column = arrow.array(rows.reshape(-1))
        for size in reversed(feature.shape) if feature.shape != (1,) else ():
            column = arrow.FixedSizeListArray.from_arrays(column, size)
        return column

    def _write_row_group(self) -> None:
        if not self._batches:
            return
        table = self._arrow.Table.from_batches(self._batches)
        if not self._writer:
            path = _new_file(self._folder, layout.DATA.format(**layout.file_indices(self._file)))
            self._writer = self._parquet.ParquetWriter(path, table.schema)
        self._writer.write_table(table)
        self._file_bytes += self._waiting_bytes
        self._batches, self._waiting_bytes = [], 0


def samples_of(feature: Feature, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the values for a feature's statistics, as (samples, size of the last axis).

    Of an image, only some random pixels are taken, and colours are scaled to between 0 and 1.
    """
    if feature.kind == ARRAY:
        return rows.reshape(-1, feature.shape[-1])
    down, across = (rng.integers(side, size=PIXELS_OF_A_FRAME) for side in feature.shape[:2])
    pixels = rows[:, down, across].reshape(-1, feature.shape[-1])
    return pixels if feature.kind == DEPTH else pixels / 255


class Statistics:
    """The min, max, mean, standard deviation and quantiles of a feature over `steps` steps.

    With many steps, the quantiles come from a random sample.
    """

    def __init__(self, feature: Feature, steps: int, rng: np.random.Generator) -> None:
        *others, width = feature.shape
        self._feature, self._steps = feature, steps
        self._measured = Dimensions(feature.name, (width,))
        expected = steps * (math.prod(others) if feature.kind == ARRAY else PIXELS_OF_A_FRAME)
        share = min(SAMPLED_ROWS, max(1000, SAMPLED_VALUES // width)) / expected
        self._measured.keep_sample(share, rng)

    def update(self, samples: np.ndarray) -> None:
        self._measured.update(samples)

    def to_json(self) -> JsonObject:
        measured = self._measured
        quantiles = dict(zip(QUANTILES, measured.quantiles(list(QUANTILES.values()))))
        mean, std = measured.moments()
        found = {"min": measured.min, "max": measured.max, "mean": mean, "std": std} | quantiles
        shape = (-1,) if self._feature.kind == ARRAY else (-1, 1, 1)
        listed = {name: each.reshape(shape).tolist() for name, each in found.items()}
        return listed | {"count": [self._steps]}
