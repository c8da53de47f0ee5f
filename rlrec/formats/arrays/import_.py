"""The import of a file of named arrays: it is opened, given a row for each step, and read."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlrec.base.errors import Notify, RlrecError, warn
from rlrec.base.plain import to_plain
from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import distinct
from rlrec.formats.arrays.columns import Columns, add_own_tasks
from rlrec.formats.arrays.padded import unpad
from rlrec.formats.arrays.signatures import recognise
from rlrec.formats.containers import csv_table
from rlrec.formats.containers.opening import open_arrays, opener_of
from rlrec.formats.exchange import SINGLE_VALUES, TYPES
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.images import decode_images
from rlrec.formats.importing.roles import Roles, role_named, with_layouts_keys
from rlrec.formats.importing.rows import Mapped, block_rows, blocks_of
from rlrec.formats.importing.source import (
    Imported,
    Request,
    absent,
    file_rewards,
    spaces_of,
    unknown_source,
)
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    OBSERVATIONS,
    REWARDS,
    Block,
    Column,
    paths_under,
    under_mask,
)
from rlrec.values.spaces import leaves, space_from_json, space_leaves
from rlrec.values.types import Space
from rlrec.writing.derive import EpisodeBlocks
from rlrec.writing.encoder import Encoder

FORMAT = "d4rl"
"""The format that a dataset's history names for any file of arrays, beside its layout."""
_NO_FORMAT = "arrays"


def recognises(path: str) -> bool:
    return opener_of(path) is not None


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    """Opens a file of named arrays for import, in whichever known layout it has."""
    with open_arrays(request) as file:
        keys = recognise(file, request)
        format = file.layout.format or _NO_FORMAT
        file.details[TYPES] = {
            name: [array.rows.dtype.name, list(array.shape[1:])]
            for name, array in file.arrays.items()
            if role_named(name) == REWARDS and array.is_numbers
        }
        yield replace(_import_arrays(file, keys, request), format=format)


def imported_as_laid_out(file: ArrayFile, keys: dict[str, str], request: Request) -> Imported:
    """Imports a file of a known format. `keys` maps each column to the format's array for it.

    Arrays that the file lacks are skipped, and the user's --key takes precedence.
    """
    names = [*file.arrays, *file.unread]
    present_keys = {path: name for path, name in keys.items() if paths_under(names, name)}
    return _import_arrays(file, with_layouts_keys(present_keys, request.keys), request)


def _import_arrays(file: ArrayFile, keys: dict[str, str], request: Request) -> Imported:
    """Finds the role of each array and the ends of the episodes, and returns them ready to read."""
    if not file.is_own:
        decode_images(file)
    roles = Roles(file, keys)
    unpad(file, roles, request)
    add_own_tasks(file)
    mapped = Columns(file, roles, request)
    spaces = _spaces(file, mapped, request)
    if not (request.spaces or file.spaces or file.is_own) and hasattr(spaces[1], "n"):
        file.uses[roles.names[ACTIONS]] += f", taken for {spaces[1]}"
    if file.container == csv_table.CONTAINER:
        _restore_float32(mapped, spaces)
    if REWARDS not in roles:
        warn(f"{file.name} has no rewards, so they are masked. --key rewards=PATH names them.")
    meta = file.kept.meta | _single_values(file)
    _report_left_out(file)
    pieces = iter(PieceReader(mapped, spaces, request.notify, file.is_own))
    layout = f"{file.layout.name} ({file.container})"
    uses = {file.joined.get(name, name): use for name, use in file.uses.items()}
    return Imported(
        *spaces, _sources(file, mapped), meta, mapped.count, pieces, layout, uses, mapped.names,
        file.details, file.layout.format,
    )  # fmt: skip


def _spaces(file: ArrayFile, mapped: Columns, request: Request) -> tuple[Space, Space]:
    """Returns the observation and action spaces: of --env, of the file, or else from its arrays."""
    arrays = {path: mapped.steps[path] for path in paths_under(mapped.steps, OBSERVATIONS, ACTIONS)}
    spaces = request.spaces or file.spaces
    if not spaces and (kept := file.kept.spaces):
        spaces = space_from_json(kept["observation"]), space_from_json(kept["action"])
    wanted = leaves(spaces[0], OBSERVATIONS) | leaves(spaces[1], ACTIONS) if spaces else {}
    for path, array in arrays.items():
        is_absent_agent = file.is_own and array.is_numbers
        needs_numbers = getattr(wanted.get(path), "shape", ()) is not None
        if array.flaw and needs_numbers and not is_absent_agent:
            raise RlrecError(f"{array.flaw}, where {path} need numbers. Mend it.")
    if not spaces:
        rows = {path: array.rows for path, array in arrays.items()}
        return spaces_of(rows, lambda: (block for _, block in blocks_of(rows[ACTIONS])))
    if wanted.keys() != arrays.keys():
        raise RlrecError(
            f"{file.name} has {', '.join(arrays)}, but the environment has {', '.join(wanted)}. "
            "Check --env."
        )
    return spaces


def _restore_float32(mapped: Columns, spaces: tuple[Space, Space]) -> None:
    """Rounds a CSV's numbers to float32 where the space is float32 and the text was printed so."""

    def restore(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            singles = values.astype(np.float32)
        return np.where(singles.astype(str).astype(np.float64) == values, singles, values)

    for path, space in space_leaves(*spaces).items():
        arrays = mapped.steps if path in mapped.steps else mapped.episodes
        if path in arrays and space.dtype == np.float32 and arrays[path].rows.dtype == np.float64:
            arrays[path] = arrays[path]._replace(rows=Mapped(arrays[path].rows, restore))


def _sources(file: ArrayFile, mapped: Columns) -> list[Source]:
    """Returns the sources that an export kept, or one unknown source if episodes name none."""
    sources = file.kept.sources
    if columns.SOURCES in mapped.episodes:
        numbers = mapped.episodes[columns.SOURCES].rows[:]
        if not np.isin(numbers, np.arange(len(sources))).all():
            raise ValueError("an episode has no source")
    elif len(sources) != 1:
        recipes = distinct(source["recipe"] for source in sources)
        return [unknown_source(recipes[0] if len(recipes) == 1 else {})]
    return sources


def _single_values(file: ArrayFile) -> JsonObject:
    """Returns the file's single values, such as D4RL's metadata/algorithm, for the `meta`."""
    meta = {}
    for name, array in file.arrays.items():
        if array.shape == () and array.rows.dtype.kind in "biufSUTO" and name not in file.uses:
            value = np.asarray(array.rows[()]).item()
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            meta[name.removeprefix("metadata/")], file.uses[name] = value, "meta"
            file.details.setdefault(SINGLE_VALUES, []).append(name)
    return dict(to_plain(meta))


def _report_left_out(file: ArrayFile) -> None:
    """Warns of the arrays that were not imported, and notes each reason for the history."""
    unused = {name: "has no row for each step" for name in file.arrays if name not in file.uses}
    reasons = unused | file.unread
    file.uses |= {name: f"not imported: it {why}" for name, why in reasons.items()}
    if left_out := [name for name in file.uses if name in reasons]:
        warn(
            "These arrays cannot be read or fit no step, and are not imported: "
            f"{listed(left_out)}. The dataset's history says why."
        )


class PieceReader:
    """Reads a file's columns in blocks of whole episodes, and a long episode in several blocks."""

    def __init__(
        self, mapped: Columns, spaces: tuple[Space, Space], notify: Notify, is_own: bool
    ) -> None:
        self._mapped, self._ends, self._is_own = mapped, mapped.ends, is_own
        self._encode = Encoder(spaces, notify).file_column

    def __iter__(self) -> Iterator[EpisodeBlocks]:
        stops = self._ends.stops
        size = block_rows(array.rows for array in self._mapped.steps.values())
        episode = start = 0
        while episode < len(stops):
            last = max(episode + 1, int(stops.searchsorted(start + size, "right")))
            stop = int(stops[last - 1])
            if stop - start <= size:
                steps = self._steps(start, stop)
                yield EpisodeBlocks(steps, self._episodes(episode, last, start, steps))
            else:
                for first in range(start, stop, size):
                    steps = self._steps(first, min(first + size, stop))
                    yield EpisodeBlocks(steps, {})
                yield EpisodeBlocks({}, self._episodes(episode, last, start, steps))
            episode, start = last, stop

    def _read(self, path: str, array: Array, rows: slice) -> Column:
        """Reads some rows of an array, encoded as the dataset's column `path`."""
        mask = None if array.mask is None else np.asarray(array.mask[rows], bool)
        if path == REWARDS:
            return file_rewards(array.rows[rows], mask, self._is_own)
        return under_mask(self._encode(path, array.rows[rows], array.is_json), mask)

    def _steps(self, start: int, stop: int) -> Block:
        """Returns the step columns of these steps, with end flags at the episodes' ends."""
        ends, count = self._ends, stop - start
        block = {
            path: self._read(path, array, slice(start, stop))
            for path, array in self._mapped.steps.items()
        }
        if REWARDS not in block:
            block[REWARDS] = file_rewards(np.zeros(count), np.zeros(count, bool), self._is_own)
        ending = slice(*ends.stops.searchsorted((start, stop), "right"))
        for path, flags in (
            (columns.TERMINATEDS, ends.terminated),
            (columns.TRUNCATEDS, ends.truncated),
        ):
            block[path] = Column(np.zeros(count, bool))
            block[path].values[ends.stops[ending] - 1 - start] = flags[ending]
        return block

    def _episodes(self, first: int, last: int, start: int, steps: Block) -> Block:
        """Returns the episode columns of the episodes `first` to `last`, from step `start` on.

        Columns that the file lacks get defaults. `steps` only gives the observations' types.
        """
        rows, count = slice(first, last), last - first
        block = {
            columns.LENGTHS: Column(np.diff(self._ends.stops[rows], prepend=start)),
            columns.SEEDS: Column(np.zeros(count, np.int64), np.zeros(count, bool)),
            columns.UNFINISHED: Column(np.zeros(count, bool)),
            columns.SOURCES: Column(np.zeros(count, np.int32)),
            **{
                columns.final_path(p): absent(steps[p], count)
                for p in paths_under(steps, OBSERVATIONS)
            },
            **{path: self._read(path, each, rows) for path, each in self._mapped.episodes.items()},
        }
        unfinished = block[columns.UNFINISHED].values | self._ends.unfinished[rows]
        return block | {columns.UNFINISHED: Column(unfinished)}
