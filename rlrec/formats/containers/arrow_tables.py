"""Parquet files, and the folders that Hugging Face's `datasets` saves, as imitation's are."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require
from rlrec.datasets.view import rows_in_block
from rlrec.formats.containers.per_episode import numeric_order
from rlrec.formats.containers.tables import check_names, copied, join_numbered
from rlrec.formats.exchange import PARQUET_EPISODE_COLUMNS, PROVENANCE
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.images import EncodedRows, decode_image, is_image_file
from rlrec.formats.importing.layouts import TABLE, Layout
from rlrec.formats.importing.roles import role_named
from rlrec.formats.importing.source import Provenance, Request
from rlrec.values.columns import ACTIONS, Block, Column, paths_under, spread, text_array
from rlrec.values.jsontext import to_json
from rlrec.values.snapshot import snapshot_info

if TYPE_CHECKING:
    import pyarrow as pa


SAVED_STATE = "state.json"
_PURPOSE = "Importing Parquet or Arrow"


def parquet_files(path: str) -> list[Path]:
    """Returns the Parquet file at `path`, or those in that folder in the order of their numbers."""
    if not os.path.isdir(path):
        return [Path(path)]
    return sorted(
        [*Path(path).glob("*.parquet"), *Path(path).glob("*=*/**/*.parquet")],
        key=lambda file: numeric_order(str(file)),
    )


def _with_partitions(batch: "pa.RecordBatch", folders: Iterable[str]) -> "pa.RecordBatch":
    """Returns the batch with a column for each partition folder, such as `episode=3`."""
    for name, equals, text in (unquote(folder).partition("=") for folder in folders):
        if equals and name not in batch.schema.names:
            value = int(text) if re.fullmatch(r"-?\d{1,18}", text) else text
            batch = batch.append_column(name, [value] * len(batch))
    return batch


def parquet_batches(path: Path, columns: list[str] | None = None) -> Iterator["pa.RecordBatch"]:
    with require("pyarrow.parquet", _PURPOSE).ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max([1, *(g.total_byte_size // max(1, g.num_rows) for g in groups)])
        size = rows_in_block(row_bytes)
        yield from file.iter_batches(size, columns=columns)


def open_parquet(request: Request) -> contextlib.AbstractContextManager[ArrayFile]:
    parquet = require("pyarrow.parquet", _PURPOSE)
    paths = parquet_files(request.path)

    def batches() -> Iterator["pa.RecordBatch"]:
        for path in paths:
            for batch in parquet_batches(path):
                yield _with_partitions(batch, path.relative_to(request.path).parts[:-1])

    metadata = parquet.read_schema(paths[0]).metadata or {}
    kept = Provenance.parse(metadata.get(PROVENANCE.encode()) if len(paths) == 1 else None)
    return _open_table(request, "Parquet", batches, kept)


def open_saved_dataset(request: Request) -> contextlib.AbstractContextManager[ArrayFile]:
    """Opens the Arrow files in a folder that Hugging Face's `save_to_disk` wrote."""
    arrow = require("pyarrow", _PURPOSE)
    state = json.loads(Path(request.path, SAVED_STATE).read_bytes())
    names = [os.path.basename(each["filename"]) for each in state["_data_files"]]

    def batches() -> Iterator["pa.RecordBatch"]:
        for name in names:
            with arrow.memory_map(f"{request.path}/{name}") as source:
                yield from arrow.ipc.open_stream(source)

    return _open_table(request, "Arrow", batches, Provenance())


@contextlib.contextmanager
def _open_table(
    request: Request,
    container: str,
    batches: Callable[[], Iterable["pa.RecordBatch"]],
    kept: Provenance,
) -> Iterator[ArrayFile]:
    """Opens Arrow batches as a file of arrays, whose rows are steps or whole episodes."""
    reader = BatchReader(request, batches)
    reader.find_episode_rows()
    with reader.arrays() as arrays:
        file = ArrayFile(request.name, container, arrays, TABLE, kept=kept)
        if reader.lengths:
            file.layout = Layout("a table of episodes")
            file.cuts = np.cumsum(np.concatenate(reader.lengths))
        if file.is_own:
            _name_own_columns(file)
        else:
            join_numbered(file, request.keys)
        yield file


def _name_own_columns(file: ArrayFile) -> None:
    """Restores the episode boundaries and episode columns of a table that rlrec exported.

    The export repeats an episode's values in each of its rows, so the last row's are taken.
    """
    ids = file.arrays.pop("episode").rows[:]
    file.cuts = np.flatnonzero(np.diff(ids, append=-1)) + 1
    del file.arrays["step"]
    for root, group in PARQUET_EPISODE_COLUMNS.items():
        for name in paths_under(file.arrays, group):
            path = root + name.removeprefix(group)
            file.arrays[path] = file.arrays.pop(name).at(file.cuts - 1)


class BatchReader:
    """Reads an Arrow table as arrays. `batches` reads the table anew each time it is called."""

    def __init__(self, request: Request, batches: Callable[[], Iterable["pa.RecordBatch"]]) -> None:
        self._arrow, self._request, self._batches = require("pyarrow", _PURPOSE), request, batches
        self._flaws: dict[str, str] = {}
        self.lengths: list[np.ndarray] = []
        """The episodes' lengths in each batch, if each row of the table is an episode."""
        self._row = 0
        self._actions: str | None = None
        self._images: set[str] = set()

    @contextlib.contextmanager
    def arrays(self) -> Iterator[dict[str, Array]]:
        """Yields the table's columns as arrays in a scratch file, with image files decoded."""
        with contextlib.ExitStack() as stack:
            arrays = stack.enter_context(copied(self._blocks, self._request))
            found = {name: a._replace(flaw=self._flaws.get(name, "")) for name, a in arrays.items()}
            for name in sorted(self._images):
                files = EncodedRows(self._request.scratch, stack, decode_image)
                for batch in self._batches():
                    column = dict(self._leaves(batch))[name][1]
                    files.add(
                        (column.flatten() if self._is_list(column.type) else column).to_pylist()
                    )
                # Hugging Face keeps an image as its bytes and the path that it once had.
                found.pop(f"{name.removesuffix('/bytes')}/path", None)
                found[name.removesuffix("/bytes")] = Array(files)
            yield found

    def find_episode_rows(self) -> None:
        """Checks whether each row is a whole episode, in which case `arrays` unpacks its steps."""
        batch = next(iter(self._batches()), None)
        if batch is None:
            raise RlrecError(f"{self._request.name} holds no steps.")
        columns = dict(self._leaves(batch))
        named = {role_named(name): name for name in reversed(columns)}
        actions = self._request.keys.get(ACTIONS, named.get(ACTIONS))
        observations = self._request.keys.get("observations", named.get("observations"))
        if actions not in columns or observations not in columns:
            return
        if not all(self._is_list(columns[name][1].type) for name in (actions, observations)):
            return
        action_counts, observation_counts = (
            self._lengths(columns[name][1]) for name in (actions, observations)
        )
        if not np.isin(observation_counts - action_counts, (0, 1)).all():
            return
        # A row that is one step can also hold two lists of equal length, but that length is then
        # the same in every row.
        is_imitations = {"obs", "acts", "infos", "terminal"} <= columns.keys() and (
            observation_counts > action_counts
        ).all()
        if is_imitations or len(set(action_counts.tolist())) > 1:
            self._actions = actions

    def _blocks(self) -> Iterator[Block]:
        """Yields the columns of each batch. Columns of image files are only noted in `_images`."""
        self._row, self.lengths, names = 0, [], None
        for batch in self._batches():
            leaves = list(self._leaves(batch))
            check_names([name for name, _ in leaves], self._request.name)
            block = {}
            for name, (field, array) in leaves:
                if self._actions and self._is_list(array.type):
                    if name == self._actions:
                        self.lengths.append(self._lengths(array))
                    array = array.flatten()
                if not self._row and len(array) and is_image_file(array[0].as_py()):
                    self._images.add(name)
                if name not in self._images:
                    block[name] = self._column(name, field, array)
            names = names or block.keys()
            if names != block.keys():
                raise RlrecError(
                    f"The files of {self._request.name} have different columns. Import each alone."
                )
            self._row += len(batch)
            if len(batch):
                yield block

    def _leaves(
        self, batch: "pa.RecordBatch"
    ) -> Iterator[tuple[str, tuple["pa.Field", "pa.Array"]]]:
        """Yields `(name, (field, values))` for each column. A struct's members are columns too."""
        waiting = [(field.name, field, each) for field, each in zip(batch.schema, batch.columns)]
        for name, field, array in waiting:
            if isinstance(array, self._arrow.ExtensionArray):
                array = array.storage
            if self._arrow.types.is_struct(array.type):
                members = zip(array.type, array.flatten())
                waiting += [(f"{name}/{each.name}", each, values) for each, values in members]
            else:
                yield name, (field, array)

    def _is_list(self, kind: "pa.DataType") -> bool:
        types = self._arrow.types
        tests = types.is_list, types.is_large_list, types.is_fixed_size_list
        return any(test(kind) for test in tests)

    def _lengths(self, lists: "pa.Array") -> np.ndarray:
        return np.array(lists.value_lengths().fill_null(0).to_numpy(), np.int64)

    def _column(self, name: str, field: "pa.Field", array: "pa.Array") -> Column:
        """Converts an Arrow array to a column, in which the null rows are masked."""
        is_json = (field.metadata or {}).get(b"encoding") == b"json"
        column = self._column_without_nulls(
            name, array.drop_null() if array.null_count else array, is_json
        )
        if not array.null_count:
            return column
        present = array.is_valid().to_numpy(zero_copy_only=False)
        self._note_flaw(name, int(present.argmin()), "is null")
        return spread(column, present)

    def _column_without_nulls(self, name: str, array: "pa.Array", is_json: bool) -> Column:
        """Converts an Arrow array to a column of numbers if it can, and else of text or JSON."""
        values, shape, types = array, [len(array)], self._arrow.types
        while self._is_list(values.type) and not values.null_count:
            sizes = self._lengths(values)
            if len(set(sizes.tolist())) > 1:
                self._note_flaw(name, 0, "and the rows after it hold lists of several lengths")
                break
            shape.append(int(sizes[0]) if len(sizes) else 0)
            values = values.flatten()
        kinds = (types.is_integer, types.is_floating, types.is_boolean)
        if any(each(values.type) for each in kinds) and not values.null_count:
            return Column(values.to_numpy(zero_copy_only=False).reshape(shape))
        is_printed = types.is_temporal(array.type) or types.is_decimal(array.type)
        rows = (array.cast("string") if is_printed else array).to_pylist()
        self._note_flaw(name, 0, f"is {rows[0] if rows else None!r:.60}")
        if all(isinstance(row, str) and "\0" not in row for row in rows):
            return Column(text_array(rows), is_json=is_json)
        return Column(text_array(to_json(snapshot_info(row)) for row in rows), is_json=True)

    def _note_flaw(self, name: str, row: int, what: str) -> None:
        """Keeps, for error messages, the first reason why a column is not all numbers."""
        where = f"In {self._request.name}, {name} of row {self._row + row:,}"
        self._flaws.setdefault(name, f"{where} {what}")
