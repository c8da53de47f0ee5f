"""The encoder: the one place where values become checked columns."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import Notify, RlrecError
from rlrec.base.plain import to_plain
from rlrec.base.types import Json
from rlrec.envs.lead_in import Leg
from rlrec.values import columns
from rlrec.values.agents import agent_columns
from rlrec.values.anomalies import AnomalyFinder
from rlrec.values.columns import Block, Column, is_episode_path, spread, text_array
from rlrec.values.infos import pack_dicts, pack_values
from rlrec.values.jsontext import dumps
from rlrec.values.numbers import BadValue, stack
from rlrec.values.packing import pack_leaf, pack_rows
from rlrec.values.schema import interleaved
from rlrec.values.snapshot import snapshot_info
from rlrec.values.spaces import ARRAY_SPACES, AgentDict, leaves, space_leaves
from rlrec.values.types import Arrays, Info, Space, Value

Flags = Sequence[bool] | np.ndarray
Counts = Sequence[int] | np.ndarray
SpaceRows = Sequence[Value] | Arrays
"""Many values of a space: a list of them, or an array for each leaf by its column's path."""


class Branch(NamedTuple):
    """Where an episode left a stored one: that one's index, the step, and the actions up to it."""

    episode: int
    step: int
    lead_in: Sequence[Leg]


class Start(NamedTuple):
    """How an episode began: its seed, source, reset info, reset options, task and branch."""

    seed: int | None = None
    source: int = 0
    reset_info: Info = {}  # noqa: RUF012
    reset_options: Json = None
    """The options of the reset that the recipe does not give, as JSON from `to_plain`."""
    task: str | None = None
    branch: Branch | None = None


class BatchInfos(NamedTuple):
    """The infos of some steps of a batched simulator."""

    arrays: Arrays
    """The infos that are numbers, by their columns' paths, with a row for each step."""
    dicts: np.ndarray | None = None
    """For each step, a dict that replaces its row of `arrays`, or None to use that row."""


class RawSteps(NamedTuple):
    """Steps as the environment and the policy gave them. Each field has a row for each step."""

    observations: SpaceRows
    actions: SpaceRows
    rewards: Any
    infos: Sequence[Info] | BatchInfos
    """A dict for each step, unless they come from a batched simulator."""
    outputs: Sequence[Mapping[str, Any]]
    """A dict for each step of what the policy gave beside its action, such as `log_probs`."""


class RawEnds(NamedTuple):
    """How some episodes ended. Each field has a row for each episode."""

    final_observations: SpaceRows
    terminated: Flags
    truncated: Flags
    unfinished: Flags
    final_values: Sequence[float | None] = ()
    """The policy's values of the final observations, where it was asked for them."""


class RawEpisodes(NamedTuple):
    """Steps of some episodes, end to end, as the environment and the policy gave them."""

    numbers: Sequence[int]
    starts: Sequence[Start]
    earlier_steps: Counts
    """For each episode, how many of its steps were encoded before these."""
    step_counts: Counts
    steps: RawSteps
    ends: RawEnds | None
    """How the episodes ended, or None if these are steps of one episode that goes on."""


class UnstorableError(RlrecError):
    """A value does not fit its space's shape or kind, or --strict refuses it."""

    @classmethod
    def at(cls, number: int, seed: int | None, step: int, bad: BadValue) -> "UnstorableError":
        """Returns the error for a bad value, naming its episode, seed and step."""
        culprit = "policy" if bad.path.startswith(columns.ACTIONS) else "environment"
        where = _name_step(number, seed, step)
        advice = f"Mend the {culprit}, or the space that it declares."
        if culprit == "policy" and "has shape" in str(bad):
            advice += " If it gives several actions at once, add --action-chunk."
        return cls(f"{where}: {bad}. {advice}")


class Encoder:
    """Turns raw steps into checked columns: observations, actions, rewards, flags and infos.

    A `Block` is a dict of columns by their paths. `spaces` are the observation and action spaces.
    """

    def __init__(self, spaces: tuple[Space, Space], notify: Notify, strict: bool = False) -> None:
        self._spaces = {
            columns.OBSERVATIONS: spaces[0],
            columns.FINAL_OBSERVATIONS: spaces[0],
            columns.ACTIONS: spaces[1],
        }
        self._leaves, self._finder = space_leaves(*spaces), AnomalyFinder(*spaces)
        self._notify, self._strict = notify, strict
        self._reward_shape: tuple[int, ...] | None = None
        arrays = (each for each in leaves(spaces[0], "").values() if isinstance(each, ARRAY_SPACES))
        self.observation_bytes = max(1, sum(a.dtype.itemsize * math.prod(a.shape) for a in arrays))
        """The bytes in the arrays of one observation, according to its space."""

    def encode(self, raw: RawEpisodes) -> tuple[Block, Block]:
        """Returns the step columns, and the episode columns if the episodes have ended."""
        try:
            steps = self._steps(raw)
            episodes = {} if raw.ends is None else self._episodes(raw, raw.ends)
            self._check_bounds(steps | episodes, raw)
        except BadValue as bad:
            cause = self._earlier_bad_action(raw, bad) or bad
            raise UnstorableError.at(*_locate(raw, cause.path, cause.row), cause) from None
        return steps, episodes

    def _earlier_bad_action(self, raw: RawEpisodes, bad: BadValue) -> BadValue | None:
        """Returns the error of a bad action before the row of `bad`, its likely cause, or None."""
        try:
            self.space_columns(columns.ACTIONS, raw.steps.actions)
        except BadValue as action:
            return action if action.row < bad.row else None
        return None

    def space_columns(self, root: str, rows: SpaceRows) -> Block:
        """Returns the columns of observations, final observations or actions, as `root` says."""
        if not isinstance(rows, dict):
            return pack_rows(self._spaces[root], rows, root, self._notify)
        return {path: self._leaf_column(path, values) for path, values in rows.items()}

    def _leaf_column(self, path: str, values: Sequence[Value] | np.ndarray) -> Column:
        if isinstance(values, np.ndarray) and values.dtype == object:
            values = values.tolist()
        return pack_leaf(self._leaves[path], values, path, self._notify)

    def file_column(self, path: str, values: np.ndarray, is_json: bool = False) -> Column:
        """Returns an array from another tool's file as a column, checked against its space."""
        values = _native(values)
        if is_json:
            return Column(values, None, True)
        if path in (columns.TASKS, columns.STEP_TASKS):  # plain text, where other text becomes JSON
            return Column(values)
        if (space := self._leaves.get(path)) is None:
            if values.dtype != object:
                return Column(values)
            return pack_values(list(map(snapshot_info, values)), path, self._notify)
        if isinstance(space, ARRAY_SPACES):
            squeezed = tuple(size for size in space.shape if size != 1)
            fitting = (squeezed, (math.prod(squeezed),))  # tables and buffers hold rows flat
            if values.dtype == object or values[:1].squeeze().shape not in fitting:
                raise RlrecError(
                    f"The rows of {path} are {values.dtype} of shape {values.shape[1:]}, which "
                    f"does not fit their space, {space}. If you gave --env, check it."
                )
            values = values.reshape(len(values), *space.shape)
        return self._leaf_column(path, values)

    def _steps(self, raw: RawEpisodes) -> Block:
        observations, actions, rewards, infos, outputs = raw.steps
        if self._reward_shape is None:
            self._reward_shape = np.shape(np.asarray(rewards[0], object))[:1]
        terminateds, truncateds = np.zeros((2, len(rewards)), bool)
        if raw.ends is not None:
            last_rows = np.cumsum(raw.step_counts) - 1
            terminateds[last_rows], truncateds[last_rows] = raw.ends.terminated, raw.ends.truncated
        float64, agents = np.dtype(np.float64), self._spaces[columns.ACTIONS]
        return {
            **self.space_columns(columns.OBSERVATIONS, observations),
            **self.space_columns(columns.ACTIONS, actions),
            columns.REWARDS: Column(stack(rewards, self._reward_shape, float64, columns.REWARDS)),
            columns.TERMINATEDS: Column(terminateds),
            columns.TRUNCATEDS: Column(truncateds),
            **(agent_columns(agents, rewards, truncateds) if isinstance(agents, AgentDict) else {}),
            **self._infos(infos),
            **self._outputs(outputs, len(rewards)),
        }

    def _infos(self, infos: Sequence[Info] | BatchInfos) -> Block:
        if not isinstance(infos, BatchInfos):
            return pack_dicts(infos, columns.INFOS, self._notify)
        block = {path: Column(values) for path, values in infos.arrays.items()}
        if infos.dicts is None or not (is_dict := np.not_equal(infos.dicts, np.array(None))).any():
            return block
        packed = pack_dicts(infos.dicts[is_dict].tolist(), columns.INFOS, self._notify)
        if is_dict.all():
            return packed
        return interleaved(columns.rows_of(block, ~is_dict), packed, is_dict)

    def _outputs(self, outputs: Sequence[Mapping[str, Any]], count: int) -> Block:
        """Returns the columns of what the policy gave beside its actions, for `count` steps."""
        if count > 1 and all(map(operator.is_, outputs, itertools.repeat(outputs[0]))):
            return columns.rows_of(self._outputs(outputs[:1], 1), np.zeros(count, np.intp))
        block = {path[1:]: column for path, column in pack_dicts(outputs, "", self._notify).items()}
        for path in block.keys() & {columns.LOG_PROBS, columns.VALUES}:
            block[path] = block[path]._replace(values=block[path].values.astype(np.float32))
        return block

    def _episodes(self, raw: RawEpisodes, ends: RawEnds) -> Block:
        seeds, sources, reset_infos, reset_options, tasks, branches = (
            list(map(operator.attrgetter(name), raw.starts)) for name in Start._fields
        )
        seeded = np.array([seed is not None for seed in seeds]) if None in seeds else None
        return {
            columns.LENGTHS: Column(np.add(raw.earlier_steps, raw.step_counts, dtype=np.int64)),
            columns.SEEDS: Column(np.array([seed or 0 for seed in seeds], np.int64), seeded),
            **self.space_columns(columns.FINAL_OBSERVATIONS, ends.final_observations),
            **pack_dicts(reset_infos, columns.RESET_INFOS, self._notify),
            **reset_options_column(reset_options),
            **tasks_column(tasks),
            **_branch_columns(branches),
            **final_values_column(ends.final_values),
            columns.UNFINISHED: Column(np.array(ends.unfinished, bool)),
            columns.SOURCES: Column(np.array(sources, np.int32)),
        }

    def _check_bounds(self, block: Block, raw: RawEpisodes) -> None:
        """Warns of values that are out of bounds or NaN, or refuses them under --strict."""
        for anomaly in self._finder.find(block):
            row, path = int(anomaly.rows[0]), anomaly.path
            problem = f"{anomaly.problem}: {self._finder.describe(anomaly, block[path])}"
            if self._strict:
                raise BadValue(row, path, f"{problem}, which --strict refuses")
            self._notify(
                f"{anomaly.kind} {path.replace('episodes/final_', '')}",
                f"{_name_step(*_locate(raw, path, row))}: {path} {problem}. Such values are "
                "recorded as they are, and `rlrec inspect` counts them. --strict makes them an "
                "error.",
            )


def reset_options_column(options: Sequence[Json]) -> Block:
    """Returns the column of each episode's reset options, or no column if none has any."""
    if not any(options):
        return {}
    texts = text_array(dumps(each) for each in options if each)
    present = np.array(list(map(bool, options)))
    return {columns.RESET_OPTIONS: spread(Column(texts, is_json=True), present)}


def _branch_columns(branches: Sequence[Branch | None]) -> Block:
    """Returns the columns of where each episode branched, or none if no episode did."""
    if not any(branches):
        return {}
    episodes, steps, lead_ins = zip(*filter(None, branches))
    block = {
        columns.BRANCH_EPISODES: Column(np.array(episodes, np.int64)),
        columns.BRANCH_STEPS: Column(np.array(steps, np.int64)),
        columns.LEAD_INS: Column(
            text_array(dumps(to_plain(each)) for each in lead_ins), None, True
        ),
    }
    present = np.array(list(map(bool, branches)))
    return {path: spread(column, present) for path, column in block.items()}


def final_values_column(values: Sequence[float | None]) -> Block:
    """Returns the column of each episode's final value, or no column if all are None."""
    if not (known := [each for each in values if each is not None]):
        return {}
    present = np.array([each is not None for each in values])
    return {columns.FINAL_VALUES: spread(Column(np.array(known, np.float32)), present)}


def tasks_column(tasks: Sequence[str | None]) -> Block:
    """Returns the column of each episode's task, or no column if none has one."""
    if not any(tasks):
        return {}
    present = np.array(list(map(bool, tasks)))
    return {columns.TASKS: spread(Column(text_array(filter(None, tasks))), present)}


def _locate(raw: RawEpisodes, path: str, row: int) -> tuple[int, int | None, int]:
    """Returns the episode number, the seed and the step that a row of a column belongs to."""
    stops = np.cumsum(raw.step_counts)
    index = row if is_episode_path(path) else int(stops.searchsorted(row, "right"))
    rows_after = 0 if is_episode_path(path) else stops[index] - row
    step = raw.earlier_steps[index] + raw.step_counts[index] - rows_after
    return raw.numbers[index], raw.starts[index].seed, int(step)


def _name_step(number: int, seed: int | None, step: int) -> str:
    return f"Episode {number}{'' if seed is None else f' (seed {seed})'}, step {step}"


def _native(values: np.ndarray) -> np.ndarray:
    """Returns an array with numbers in this machine's byte order, and text as Python's strings."""
    if values.dtype.kind in "biufc":
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    return text_array(map(_decoded, values.tolist()))


def _decoded(value: object) -> object:
    if isinstance(value, list):
        return [_decoded(member) for member in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
