"""Columns, their types, and the names that the format gives them."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rlrec.base.tree import is_under

TEXT, JSON = "text", "json"
EXACT_IN_FLOAT = 2**53

OBSERVATIONS = "observations"
ACTIONS = "actions"
REWARDS = "rewards"
TERMINATEDS = "terminateds"
TRUNCATEDS = "truncateds"
INFOS = "infos"
LOG_PROBS = "log_probs"
VALUES = "values"
EXTRAS = "extras"
EXPERT_ACTIONS = "extras/expert_actions"
"""What --expert would have done in each step. It is nested, shaped and filtered like `actions`."""
IS_INTERVENTION = "extras/is_intervention"
AGENTS = "agents"
STEP_TASKS = "tasks"
"""The column of a step's task, present only where that differs from its episode's."""
LENGTHS = "episodes/lengths"
SEEDS = "episodes/seeds"
RETURNS = "episodes/returns"
FINAL_OBSERVATIONS = "episodes/final_observations"
FINAL_VALUES = "episodes/final_values"
RESET_INFOS = "episodes/reset_infos"
RESET_OPTIONS = "episodes/reset_options"
UNFINISHED = "episodes/unfinished"
SOURCES = "episodes/sources"
NUMBERS = "episodes/numbers"
TASKS = "episodes/tasks"
BRANCHES = "episodes/branches"
"""A group that says where an episode of --start-from left a stored one, and how to get there."""
BRANCH_EPISODES, BRANCH_STEPS = f"{BRANCHES}/episode", f"{BRANCHES}/step"
LEAD_INS = f"{BRANCHES}/lead_in"
LEAD_IN_OPTION = "rlrec_lead_in"
"""The reset option that takes a row of `LEAD_INS`."""
TRIMS = "episodes/trims"
"""A group that says what was cut off a trimmed episode."""
TRIMMED_AT_START, TRIMMED_AT_END = f"{TRIMS}/start", f"{TRIMS}/end"
TRIMMED_STEPS = (TRIMMED_AT_START, TRIMMED_AT_END, f"{TRIMS}/merged_start", f"{TRIMS}/merged_end")
"""How many steps were cut off each end, and how many of those left their outcome to a kept one."""
TRIMMED_ACTIONS = f"{TRIMS}/actions"
SPARE_ROW = f"{RESET_INFOS}/spare_row"
"""The columns in which an import keeps a row that begins no step, as LIBERO's first action is."""
SPLITS = "episodes/splits"
"""A group with a flag for each split. An absent row is that of an episode outside the split."""
MINARI_OPTIONS = f"{RESET_INFOS}/minari_options"
"""The column in which imports by releases before 0.3.0 kept Minari's reset options."""

STEP_ROOTS = (
    OBSERVATIONS, ACTIONS, REWARDS, TERMINATEDS, TRUNCATEDS, AGENTS, INFOS, LOG_PROBS, VALUES,
    EXTRAS, STEP_TASKS,
)  # fmt: skip
EPISODE_ROOTS = (
    LENGTHS, SEEDS, RETURNS, FINAL_OBSERVATIONS, RESET_INFOS, RESET_OPTIONS, UNFINISHED, SOURCES,
    NUMBERS, TASKS, FINAL_VALUES, SPLITS, BRANCHES, TRIMS,
)  # fmt: skip
TRANSITION_ROOTS = (
    OBSERVATIONS, ACTIONS, REWARDS, TERMINATEDS, TRUNCATEDS, AGENTS, LENGTHS, FINAL_OBSERVATIONS,
)  # fmt: skip
"""The columns that the digest covers."""
OUTPUT_ROOTS = (LOG_PROBS, VALUES, EXTRAS)
"""The columns of what the policy returned beside its actions."""
FREE_ROOTS = (INFOS, EXTRAS, RESET_INFOS)
"""The groups of columns whose keys and types may change from row to row."""


class ColumnType(NamedTuple):
    """The dtype and row shape of a column, and whether some of its rows are absent (masked)."""

    dtype: str
    """A NumPy dtype's name, or `TEXT` or `JSON`."""
    shape: tuple[int, ...] = ()
    """The shape of one row."""
    masked: bool = False
    big: bool = False
    """Whether the column holds integers that a float would round."""
    text_bytes: int = 0
    """A generous estimate of the bytes in a row of text, or 0 for numbers."""

    @property
    def is_text(self) -> bool:
        return self.dtype in (TEXT, JSON)

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.is_text else self.dtype)

    @property
    def row_bytes(self) -> int:
        return self.text_bytes or self.numpy_dtype.itemsize * math.prod(self.shape)


class Column(NamedTuple):
    """The rows of one stored array, such as the rewards, with a mask if some are absent."""

    values: np.ndarray
    """The rows. Absent ones hold zeros or empty text, or NaN if they are rewards."""
    mask: np.ndarray | None = None
    """A flag for each row that is present, or None if all are."""
    is_json: bool = False

    def rows(self, which: slice | np.ndarray) -> "Column":
        mask = None if self.mask is None else self.mask[which]
        if isinstance(which, np.ndarray) and which.dtype.kind == "i":  # faster for rows of arrays
            return Column(self.values.take(which, axis=0), mask, self.is_json)
        return Column(self.values[which], mask, self.is_json)

    def type(self) -> ColumnType:
        """Returns the column's type. For text it includes an estimate of a row's bytes."""
        values, masked = self.values, self.mask is not None
        if values.dtype != object:
            name = _name_of(values.dtype)
            return ColumnType(name, values.shape[1:], masked, has_big_integers(values))
        # A power of two, so that most blocks of a run have equal types.
        size = 1 << (128 + sum(map(len, values)) // max(1, len(values))).bit_length()
        return ColumnType(JSON if self.is_json else TEXT, masked=masked, text_bytes=size)


Block = dict[str, Column]
"""Columns by path, all with the same number of rows."""
Schema = dict[str, ColumnType]


@functools.cache
def _name_of(dtype: np.dtype) -> str:
    """Returns `dtype.name`. It is cached, since NumPy takes longer for it than to copy a frame."""
    return dtype.name


def has_big_integers(values: np.ndarray) -> bool:
    """Returns whether an array holds an integer that a float64 would round."""
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return False
    return int(values.max()) > EXACT_IN_FLOAT or int(values.min()) < -EXACT_IN_FLOAT


def blank(column_type: ColumnType, count: int) -> np.ndarray:
    """Returns `count` rows of zeros or of empty text, as absent rows hold."""
    shape = (count, *column_type.shape)
    return np.full(shape, "", object) if column_type.is_text else np.zeros(shape, column_type.dtype)


def spread(present: Column, mask: np.ndarray) -> Column:
    """Returns a column with the rows of `present` where `mask` is true, and absent rows between."""
    values = blank(present.rows(slice(0)).type(), len(mask))
    values[mask] = present.values
    return Column(values, mask, present.is_json)


def under_mask(column: Column, mask: np.ndarray | None) -> Column:
    """Returns the column with its rows absent and blank where `mask` is false."""
    if mask is None or mask.all():
        return column
    present = mask if column.mask is None else mask & column.mask
    return spread(column.rows(present), present)


def rewards_column(values: np.ndarray, mask: np.ndarray | None) -> Column:
    """Returns a column with NaN for absent rewards, so that nobody mistakes them for zero."""
    if mask is None or mask.all():
        return Column(values)
    return Column(np.where(mask.reshape(-1, *[1] * (values.ndim - 1)), values, np.nan), mask)


def text_array(texts: Iterable[object]) -> np.ndarray:
    """Returns a one-dimensional array of objects, even if the objects are lists or arrays."""
    return np.fromiter(texts, object)


def rows_of(block: Block, which: slice | np.ndarray) -> Block:
    return {path: column.rows(which) for path, column in block.items()}


def is_episode_path(path: str) -> bool:
    return path.startswith("episodes/")


def paths_under(paths: Iterable[str], *roots: str) -> list[str]:
    return [path for path in paths if any(is_under(path, root) for root in roots)]


def final_path(observation_path: str) -> str:
    """Returns the path of the final observations that belong to a column of observations."""
    return FINAL_OBSERVATIONS + observation_path.removeprefix(OBSERVATIONS)


def label_path(action_path: str) -> str:
    """Returns the path of the expert's actions that belong to a column of actions."""
    return EXPERT_ACTIONS + action_path.removeprefix(ACTIONS)
