"""An episode of a dataset. Each of its columns is read when it is first used."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, cast, overload

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.plain import from_plain
from rlrec.base.tree import Tree, flatten, map_leaves, nest
from rlrec.datasets.contents import Contents
from rlrec.datasets.labels import splits_of, step_tasks
from rlrec.values import columns
from rlrec.values.columns import Block, is_episode_path, paths_under
from rlrec.values.packing import unpack_batch, unpack_column
from rlrec.values.schema import present_rows
from rlrec.values.types import Batch, Info, Value


def unpack(contents: Contents, block: Block, root: str) -> Tree:
    """Returns the columns under `root`, nested as the environment gave them, or None if absent."""
    if root in (columns.OBSERVATIONS, columns.FINAL_OBSERVATIONS):
        return unpack_batch(contents.observation_space, block, root)
    if root == columns.ACTIONS:
        return unpack_batch(contents.action_space, block, root)
    if not block and root not in columns.FREE_ROOTS:
        return None
    return nest({path: unpack_column(column) for path, column in block.items()}, root)


class Window:
    """A range of a dataset's steps and episodes, read once for all the `Episode`s in it.

    `window[root]` gives the columns under `root`, such as "observations", as nested arrays.
    """

    def __init__(self, contents: Contents, episodes: range, steps: range) -> None:
        self.contents, self.episodes, self.steps = contents, episodes, steps
        self._unpacked: dict[str, Any] = {}

    @functools.cached_property
    def twin(self) -> "Window":
        """A second window on the same rows, whose arrays the user cannot have changed."""
        return Window(self.contents, self.episodes, self.steps)

    @functools.cached_property
    def tasks(self) -> np.ndarray:
        return step_tasks(self.contents.view, self.steps.start, self.steps.stop)

    @functools.cached_property
    def splits(self) -> dict[str, np.ndarray]:
        return splits_of(self.contents, self.episodes)

    def read(self, root: str, rows: range) -> Block:
        view = self.contents.view
        read = view.read_episodes if is_episode_path(root) else view.read_steps
        return read(rows.start, rows.stop, paths_under(view.schema, root))

    def __getitem__(self, root: str) -> Tree:
        if root not in self._unpacked:
            rows = self.episodes if is_episode_path(root) else self.steps
            self._unpacked[root] = unpack(self.contents, self.read(root, rows), root)
        return self._unpacked[root]


class Step(NamedTuple):
    """One transition of an episode, as `episode[t]` gives it."""

    observation: Value
    action: Value
    reward: Any
    next_observation: Value
    terminated: bool
    truncated: bool
    info: Info


def _step_column(root: str, doc: str) -> Any:
    """Returns a property of `Episode` that gives its rows of the columns under `root`."""

    def get(self: "Episode") -> Tree:
        tree = self._window[root]
        if type(tree) is np.ndarray:
            return tree[self._rows]
        return None if tree is None else map_leaves(operator.itemgetter(self._rows), tree)

    return property(get, doc=doc)


class Episode:
    """One episode, whose step columns have a row for each step. Absent rows are masked.

    `episode[t]` is one step and `episode[a:b]` a stretch of them; neither reads the rest.
    """

    __slots__ = ("_rows", "_window", "index")

    def __init__(self, window: Window, index: int, rows: slice) -> None:
        self._window, self._rows = window, rows
        self.index = index
        """The episode's index in its dataset."""

    observations = _step_column(columns.OBSERVATIONS, "The observations that were acted on.")
    actions = _step_column(columns.ACTIONS, "The actions that were passed to `step`.")
    rewards = _step_column(columns.REWARDS, "The reward of each step.")
    terminateds = _step_column(columns.TERMINATEDS, "Whether each step terminated the episode.")
    truncateds = _step_column(columns.TRUNCATEDS, "Whether each step truncated the episode.")
    infos = _step_column(columns.INFOS, "The infos by key. Row t describes observation t+1.")
    log_probs = _step_column(columns.LOG_PROBS, "The log-probability of each action, or None.")
    values = _step_column(columns.VALUES, "The policy's value of each observation, or None.")
    agents = _step_column(
        columns.AGENTS, "Each agent's rewards, terminateds and truncateds by its name, or None."
    )
    extras = _step_column(columns.EXTRAS, "The policy's further outputs, by name.")

    @property
    def next_observations(self) -> Batch:
        """The observation after each step, the last of which is the final observation."""
        window, stop = self._window, self._steps.stop
        if stop == window.contents.view.offsets[self.index + 1]:
            at = self.index - window.episodes.start
            last = map_leaves(
                lambda rows: rows[at : at + 1], window.twin[columns.FINAL_OBSERVATIONS]
            )
        else:
            following = Window(window.contents, window.episodes, range(stop, stop + 1))
            last = following[columns.OBSERVATIONS]
        # A read of their own, since the caller may have changed `observations` in place.
        observations = map_leaves(
            operator.itemgetter(self._rows), window.twin[columns.OBSERVATIONS]
        )
        return map_leaves(_shifted, observations, last) if len(self) else observations

    @property
    def final_observation(self) -> Value:
        """The observation after the last step. None if an import did not have it."""
        return self._episode_value(columns.FINAL_OBSERVATIONS)

    @property
    def final_value(self) -> float | None:
        """The policy's value of the final observation, if the episode was truncated."""
        value = self._episode_value(columns.FINAL_VALUES)
        return None if value is None else float(value)

    @property
    def reset_info(self) -> Info:
        """The info that `reset` returned."""
        return self._dict_at(columns.RESET_INFOS, self.index)

    @property
    def reset_options(self) -> Any:
        """The options that `reset` got for this episode alone, or None.

        The recipe has the others. After --start-from, they include the actions that lead to the
        episode's start.
        """
        stored, lead_in = map(self._json_at, (columns.RESET_OPTIONS, columns.LEAD_INS))
        try:
            options = from_plain(stored)
        except RlrecError:  # the options held a Python object, which is stored only as text
            return stored
        return (
            {**(options or {}), columns.LEAD_IN_OPTION: from_plain(lead_in)} if lead_in else options
        )

    @property
    def branch(self) -> tuple[int, int] | None:
        """After --start-from, the index of the stored episode and the step where this one began."""
        index, step = map(self._episode_value, (columns.BRANCH_EPISODES, columns.BRANCH_STEPS))
        return None if index is None else (int(index), int(step))

    @property
    def trimmed(self) -> tuple[int, int]:
        """How many steps of the recorded episode were cut off before this one's, and after."""
        start, end = map(self._episode_value, (columns.TRIMMED_AT_START, columns.TRIMMED_AT_END))
        return int(start or 0), int(end or 0)

    @property
    def seed(self) -> int | None:
        """The seed that `reset` was given, or None."""
        seed = self._episode_value(columns.SEEDS)
        return None if seed is None else int(seed)

    @property
    def number(self) -> int | None:
        """The episode's number among all that its run of `collect` attempted, or None."""
        number = self._episode_value(columns.NUMBERS)
        return None if number is None else int(number)

    @property
    def task(self) -> str | None:
        """The instruction of the episode's first step, if that has one."""
        return cast(str | None, self._episode_value(columns.TASKS))

    @property
    def tasks(self) -> np.ndarray:
        """The instruction of each step, which is empty text for a step without one."""
        return self._window.tasks[self._rows]

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the splits that the episode is in, such as `train`."""
        at = self.index - self._window.episodes.start
        return tuple(name for name, flags in self._window.splits.items() if flags[at])

    @property
    def total_reward(self) -> Any:
        """The undiscounted return."""
        return self._episode_value(columns.RETURNS)

    @property
    def unfinished(self) -> bool:
        """Whether the recording stopped before the episode had ended, as --steps can make it."""
        return bool(self._episode_value(columns.UNFINISHED))

    @property
    def source(self) -> int:
        """The index of the episode's environment and policy in the manifest's `sources`."""
        return int(self._episode_value(columns.SOURCES))

    def __len__(self) -> int:
        return int(self._rows.stop - self._rows.start)

    @overload
    def __getitem__(self, steps: int) -> Step: ...
    @overload
    def __getitem__(self, steps: slice) -> "Episode": ...
    def __getitem__(self, steps: int | slice) -> "Step | Episode":
        chosen = self._steps[steps]
        if isinstance(chosen, range):
            if chosen.step != 1:
                raise ValueError("A stretch of an episode cannot skip steps, as --every N does")
            return episode_at(self._window.contents, self.index, chosen)
        one = episode_at(self._window.contents, self.index, range(chosen, chosen + 1))
        first = functools.partial(self._row, index=0)
        trees = (one.observations, one.actions, one.rewards, one.next_observations)
        observation, action, reward, next_observation = map(first, trees)
        flags = bool(one.terminateds[0]), bool(one.truncateds[0])
        info = self._dict_at(columns.INFOS, chosen)
        return Step(observation, action, reward, next_observation, *flags, info)

    def __repr__(self) -> str:
        return f"<Episode {self.index}: {len(self)} steps>"

    @property
    def _steps(self) -> range:
        return self._window.steps[self._rows]

    def _episode_value(self, root: str) -> Any:
        """Returns this episode's row of the episode columns under `root`, or None."""
        tree = self._window[root]
        return None if tree is None else self._row(tree, self.index - self._window.episodes.start)

    def _row(self, tree: Tree, index: int) -> Tree:
        """Returns one row of a tree of arrays, with None for each agent that is absent from it."""
        agents = self._window.contents.agents
        if agents and type(tree) is dict and list(tree) == agents:
            return {agent: _row(part, index) for agent, part in tree.items()}
        if agents and type(tree) is dict:  # the agents lie one level down, beside the frames
            return {key: self._row(part, index) for key, part in tree.items()}
        return _row(tree, index)

    def _json_at(self, path: str) -> Any:
        """Returns this episode's row of a column of JSON, or None."""
        (present,) = present_rows(self._window.read(path, range(self.index, self.index + 1)), 1)
        return present.get(path)

    def _dict_at(self, root: str, row: int) -> Info:
        """Returns the info in one row of the columns under `root`."""
        (present,) = present_rows(self._window.read(root, range(row, row + 1)), 1)
        return cast(Info, nest(present, root))


def episode_at(contents: Contents, index: int, steps: range | None = None) -> Episode:
    if steps is None:
        steps = range(*contents.view.offsets[index : index + 2].tolist())
    return Episode(Window(contents, range(index, index + 1), steps), index, slice(0, len(steps)))


def _row(tree: Tree, index: int) -> Tree:
    """Returns one row of each array in a tree, or None if that row is absent."""
    arrays = flatten(tree, "").values()
    if any(np.ma.is_masked(each[index : index + 1]) for each in arrays):
        return None
    return map_leaves(lambda rows: np.ma.getdata(rows)[index], tree)


def _shifted(rows: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Returns the rows without the first, and with `last` appended."""
    if np.ma.is_masked(last) or np.ma.is_masked(rows):
        return np.ma.concatenate([rows[1:], last])  # type: ignore[no-any-return,no-untyped-call]
    return np.concatenate([rows[1:], np.asarray(last)])


def episodes_of(contents: Contents) -> Iterator[Episode]:
    """Yields all the episodes. Neighbours that fit in one block are read together."""
    for start, stop in contents.view.groups():
        yield from episodes_between(contents, start, stop)


def episodes_between(contents: Contents, start: int, stop: int) -> Iterator[Episode]:
    """Yields the episodes from `start` up to `stop`, which are all read together."""
    offsets = contents.view.offsets[start : stop + 1]
    window = Window(contents, range(start, stop), range(offsets[0], offsets[-1]))
    bounds = (offsets - offsets[0]).tolist()
    for index, rows in zip(window.episodes, map(slice, bounds, bounds[1:])):
        yield Episode(window, index, rows)


def steps_within(stretch: Episode, whole: Episode) -> range | None:
    """Returns which steps of an episode a stretch has, or None if it is of another episode."""
    if stretch._window.contents is not whole._window.contents or stretch.index != whole.index:
        return None
    first = stretch._steps.start - whole._steps.start
    return range(first, first + len(stretch))
