"""The returns, baselines and advantages of a padded batch.

They are computed backwards in time, and an episode may not fit in memory, so they go through files.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.base.types import Progress
from rlrec.base.wording import counted
from rlrec.commands.pad.critic import Conversion, Critic
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.table import Table
from rlrec.datasets.view import MAX_BLOCK_ROWS, OpenTables, View
from rlrec.values.columns import (
    FINAL_VALUES,
    REWARDS,
    SOURCES,
    VALUES,
    Block,
    Column,
    ColumnType,
    Schema,
)
from rlrec.values.returns import sums_to_go
from rlrec.values.schema import presence

RETURNS, BASELINES, ADVANTAGES = "returns", "baselines", "advantages"


class _FileTable(Table):
    """Columns in raw files. The files are not mapped, since mapped pages would count as memory."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.schema: Schema = {}

    def write(self, path: str, start: int, rows: np.ndarray) -> None:
        mode = "r+b" if path in self.schema else "wb"
        self.schema[path] = ColumnType(rows.dtype.name, rows.shape[1:])
        with open(f"{self._folder}/{path}", mode) as file:
            file.seek(start * self.schema[path].row_bytes)
            file.write(rows.tobytes())

    def write_mask(self, path: str, start: int, mask: np.ndarray) -> None:
        """Writes rows of a column's mask.

        Call it after each `write` of a column that has a mask.
        """
        self.schema[path] = self.schema[path]._replace(masked=True)
        with open(f"{self._folder}/{path}.mask", "r+b" if start else "wb") as file:
            file.seek(start)
            file.write(mask.tobytes())

    def read(self, paths: Sequence[str], start: int, stop: int) -> Block:
        return {path: self._read_column(path, start, stop) for path in paths}

    def _read_column(self, path: str, start: int, stop: int) -> Column:
        kind = self.schema[path]
        mask = self._read(f"{path}.mask", ColumnType("bool"), start, stop) if kind.masked else None
        return Column(self._read(path, kind, start, stop), mask)

    def _read(self, path: str, kind: ColumnType, start: int, stop: int) -> np.ndarray:
        count, offset = (stop - start) * math.prod(kind.shape), start * kind.row_bytes
        values = np.fromfile(f"{self._folder}/{path}", kind.dtype, count, offset=offset)
        return values.reshape(stop - start, *kind.shape)

    def release(self) -> None:
        """Does nothing, since no file stays open."""


def targets(
    view: View,
    discount: float,
    gae: float | None,
    critic: Critic | None,
    recorded: Sequence[Conversion],
    scratch: str,
    progress: Progress,
) -> dict[str, tuple[View, str]]:
    """Computes the returns, and any baselines and advantages, into files in `scratch`.

    Returns the view and the path at which each of them can be read, by its name in the batch.
    Without a `critic`, the baselines are the recorded values, converted for each source by
    `recorded`.
    """
    if gae is not None:
        _check_advantages(view, critic)
    table = _FileTable(scratch)
    table_of = np.broadcast_to(np.int32(0), len(view))
    derived = replace(
        view, tables=[table], schema=table.schema, table_of=table_of, origins=view.offsets[:-1],
        source_maps=None, _open=OpenTables(),
    )  # fmt: skip

    later_return = np.zeros(view.schema[REWARDS].shape)
    for start, stop, is_last, _ in _blocks_backwards(view):
        rewards = view.read_steps(start, stop, [REWARDS])[REWARDS].values
        returns = sums_to_go(rewards, discount, is_last, later_return)
        table.write(RETURNS, start, returns)
        later_return = returns[0]
        progress("returns summed", view.steps - start, view.steps)
    found = {RETURNS: (derived, RETURNS)}

    if critic:
        for start, values in critic.step_values():
            table.write(BASELINES, start, values)
            progress("steps valued", start + len(values), view.steps)
        found[BASELINES] = derived, BASELINES
    elif VALUES in view.schema and (failed := _first_obstacle(view, recorded)):
        problem = (
            "the recorded values cannot be brought to the units of the stored rewards: "
            f"{failed.obstacle}. {failed.remedy}If they are in those already, add --values-fit."
        )
        if gae is not None:
            raise RlrecError(f"--gae needs baselines, and {problem}")
        warn(f"The batch has `values` but no `baselines`, since {problem}")
    elif VALUES in view.schema and any(each.factor != 1 for each in recorded):
        _write_converted(view, recorded, table)
        found[BASELINES] = derived, BASELINES
    elif VALUES in view.schema:
        found[BASELINES] = view, VALUES

    if gae is not None:
        bootstraps = _bootstraps(view, critic, recorded)
        for start, advantages in _advantages(view, found[BASELINES], bootstraps, discount, gae):
            table.write(ADVANTAGES, start, advantages)
        found[ADVANTAGES] = derived, ADVANTAGES
    return found


def _values_by_source(view: View) -> Iterator[tuple[int, Column, np.ndarray]]:
    """Yields each block's first row number, its recorded values, and the source of each row."""
    sources = view.column(SOURCES).values
    for first, block in view.step_blocks([VALUES]):
        rows = first + np.arange(len(block[VALUES].values))
        yield first, block[VALUES], sources[view.episodes_at(rows)]


def _first_obstacle(view: View, recorded: Sequence[Conversion]) -> Conversion | None:
    """Returns the first conversion without a known factor that recorded values would need.

    `recorded` has the conversion to the stored rewards' scale for each of the dataset's sources.
    Returns None if all values can be converted.
    """
    if any(each.obstacle for each in recorded):
        for _, column, sources in _values_by_source(view):
            for number in np.unique(sources[presence(column)]):
                if recorded[number].obstacle:
                    return recorded[number]
    return None


def _write_converted(view: View, recorded: Sequence[Conversion], table: _FileTable) -> None:
    """Writes the recorded values, times the factor of their source, as the baselines."""
    factors = np.array([each.factor for each in recorded])
    for first, column, sources in _values_by_source(view):
        table.write(BASELINES, first, (column.values * factors[sources]).astype(np.float32))
        if view.schema[VALUES].masked:
            table.write_mask(BASELINES, first, presence(column))


def _check_advantages(view: View, critic: Critic | None) -> None:
    """Raises unless every step has a single reward and a value, as --gae needs."""
    if view.schema[REWARDS].shape:
        raise RlrecError("--gae needs one reward a step, and these rewards are vectors. Drop it.")
    if not critic and (VALUES not in view.schema or view.schema[VALUES].masked):
        lacking = "only some steps have" if VALUES in view.schema else "the dataset has no"
        raise RlrecError(f"--gae needs values, and {lacking} values. Add --value-from CHECKPOINT.")


def _blocks_backwards(view: View) -> Iterator[tuple[int, int, np.ndarray, slice]]:
    """Yields blocks of steps, from the last to the first.

    Each is its start and stop row, a flag for each row that ends an episode, and the slice of the
    episodes that end in it.
    """
    ends = view.offsets[1:]
    for start in reversed(range(0, view.steps, MAX_BLOCK_ROWS)):
        stop = min(start + MAX_BLOCK_ROWS, view.steps)
        ending = slice(*ends.searchsorted((start, stop), "right"))
        is_last = np.zeros(stop - start, bool)
        is_last[ends[ending] - 1 - start] = True
        yield start, stop, is_last, ending


def _bootstraps(view: View, critic: Critic | None, recorded: Sequence[Conversion]) -> np.ndarray:
    """Returns the value of what follows each episode's last step, which is 0 if it terminated."""
    terminated = Outcomes.of(view).terminated
    if critic:
        finals, lacking = critic.final_values(), "their final observation is absent"
        way_out = "Leave them out with `rlrec select --ended terminated`."
    else:
        kind = ColumnType("float32", masked=True)
        finals = view.with_schema({FINAL_VALUES: kind}).column(FINAL_VALUES)
        factors = np.array([each.factor for each in recorded])[view.column(SOURCES).values]
        finals = finals._replace(values=(finals.values * factors).astype(np.float32))
        lacking = "the value of their final observation is not recorded"
        way_out = "Add --value-from CHECKPOINT, or give T+1 `values` with `rlrec transform`."
    if unknown := int(np.count_nonzero(~presence(finals) & ~terminated)):
        raise RlrecError(
            f"--gae cannot bootstrap {counted(unknown, 'truncated episode')}, since {lacking}. "
            + way_out
        )
    return np.where(terminated, 0.0, finals.values)


def _advantages(
    view: View, baselines: tuple[View, str], bootstraps: np.ndarray, discount: float, gae: float
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each block's first row number and GAE advantages, from the last block to the first."""
    holder, path = baselines
    next_value = next_advantage = 0.0
    for start, stop, is_last, ending in _blocks_backwards(view):
        rewards = view.read_steps(start, stop, [REWARDS])[REWARDS].values
        values = holder.read_steps(start, stop, [path])[path].values.astype(np.float64)
        next_values = np.append(values[1:], next_value)
        next_values[is_last] = bootstraps[ending]
        with np.errstate(all="ignore"):
            td_errors = rewards + discount * next_values - values
        advantages = sums_to_go(td_errors, discount * gae, is_last, next_advantage)
        next_value, next_advantage = values[0], advantages[0]
        yield start, advantages
