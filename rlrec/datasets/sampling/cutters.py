"""The kinds of sample: transitions, and windows of steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrec.base.checks import check_flag, real_number, whole_number
from rlrec.base.errors import UsageError, suggest
from rlrec.base.keys import escape
from rlrec.base.tree import Tree, map_leaves
from rlrec.datasets.contents import Contents
from rlrec.datasets.labels import step_tasks
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.sampling.arrays import ColumnArrays, take
from rlrec.values import columns
from rlrec.values.columns import (
    EXTRAS,
    INFOS,
    LOG_PROBS,
    RESET_INFOS,
    VALUES,
    final_path,
    paths_under,
)
from rlrec.values.returns import sums_to_go
from rlrec.values.spaces import map_space

Minibatch = dict[str, Tree]
BatchAt = Callable[[int], Minibatch]
"""A function that builds one of several minibatches whose samples are drawn already."""
Locate = Callable[[np.ndarray, np.ndarray], BatchAt]
"""A function of the drawn episodes and steps, with a row for each minibatch."""
Paths = tuple[str, ...]
_REWARDS_AND_FLAGS = (columns.REWARDS, columns.TERMINATEDS, columns.TRUNCATEDS)


@dataclass(frozen=True)
class OptionalColumns:
    """The columns that a sample has only if they are asked for: infos and the policy's outputs."""

    log_probs: bool
    values: bool
    extras: Sequence[str]
    infos: Sequence[str]

    def __post_init__(self) -> None:
        check_flag(LOG_PROBS, self.log_probs)
        check_flag(VALUES, self.values)

    def _wanted(self) -> dict[tuple[str, str | None], Paths]:
        """Returns the columns to load, by their name in the minibatch and their key under it."""
        roots = [root for root in (LOG_PROBS, VALUES) if getattr(self, root)]
        return {
            **{(root, None): (root,) for root in roots},
            **{(EXTRAS, key): (f"{EXTRAS}/{key}",) for key in self.extras},
            **{(INFOS, key): (f"{INFOS}/{key}", f"{RESET_INFOS}/{key}") for key in self.infos},
        }

    def columns(self, contents: Contents) -> list[Paths]:
        """Returns the paths of the columns asked for. Raises if the dataset lacks one."""
        schema = contents.view.schema
        for (root, key), (path, *_) in self._wanted().items():
            if path not in schema:
                keys = [each.partition("/")[2] for each in paths_under(schema, root)]
                what = root if key is None else f"{root[:-1]} {key!r}"
                hint = f" It has {', '.join(keys[:20])}." if keys else ""
                raise UsageError(
                    f"{contents.place} has no {what}.{suggest(str(key), keys) or hint}"
                )
        return list(self._wanted().values())

    def prepare(
        self, arrays: ColumnArrays
    ) -> Callable[[np.ndarray, np.ndarray, np.ndarray], Minibatch] | None:
        """Loads the columns, or returns None if none is wanted.

        The result is a function of the samples' episodes, first rows and last rows.
        """
        view, outputs, infos = arrays.view, dict[str, Any](), dict[str, Any]()
        for (root, key), paths in self._wanted().items():
            loaded = {root: arrays.load(*paths), f"has_{root}": arrays.presence(*paths)}
            for name, rows in loaded.items():
                if rows is not None:
                    group = infos if root == INFOS else outputs
                    group[name] = rows if key is None else group.get(name, {}) | {key: rows}

        def optional_at(episodes: np.ndarray, rows: np.ndarray, lasts: np.ndarray) -> Minibatch:
            # An observation's info came with the step before, or with the reset.
            before = np.where(rows > view.offsets[episodes], rows - 1, view.steps + episodes)
            following = {name.replace(INFOS, "next_infos"): each for name, each in infos.items()}
            return {**take(outputs, rows), **take(infos, before), **take(following, lasts)}

        return optional_at if outputs or infos else None


@dataclass(frozen=True)
class Cutter(ABC):
    """A kind of sample, such as a transition or a window, and how to cut it from the columns."""

    span: int
    """The most steps in a sample: a transition's `n_step`, or a window's `length`."""
    discount: float
    optional: OptionalColumns

    def columns(self, contents: Contents) -> list[Paths]:
        """Returns the arguments of each `ColumnArrays.load` that `prepare` will make."""
        schema = contents.view.schema
        observed = [(path, final_path(path)) for path in paths_under(schema, columns.OBSERVATIONS)]
        others = [
            (path,)
            for path in paths_under(schema, columns.ACTIONS, columns.AGENTS, *_REWARDS_AND_FLAGS)
        ]
        return [*observed, *others, *self.optional.columns(contents)]

    @abstractmethod
    def starts(self, contents: Contents) -> np.ndarray:
        """Returns for each episode how many of its first steps can begin a sample."""

    @abstractmethod
    def prepare(self, arrays: ColumnArrays) -> Locate:
        """Loads the columns, and returns the function that cuts minibatches from them."""


def _load_steps(arrays: ColumnArrays) -> tuple[Tree, ...]:
    """Returns the observations, actions, rewards, terminateds and truncateds.

    The final observation of each episode follows the observations of all the steps.
    """
    contents, load = arrays.contents, arrays.load
    return (
        map_space(
            lambda p, _: load(p, final_path(p)), contents.observation_space, columns.OBSERVATIONS
        ),
        map_space(lambda p, _: load(p), contents.action_space, columns.ACTIONS),
        *map(load, _REWARDS_AND_FLAGS),
    )


def _load_agents(arrays: ColumnArrays) -> dict[Any, dict[str, np.ndarray]]:
    """Returns each agent's rewards and end flags, and as `acted` the steps in which it acted."""
    schema, agents = arrays.view.schema, {}
    for agent in arrays.contents.agents:
        name = escape(agent)
        own = agents[agent] = {
            key: arrays.load(f"{columns.AGENTS}/{name}/{key}") for key in _REWARDS_AND_FLAGS
        }
        acted = arrays.presence(paths_under(schema, f"{columns.ACTIONS}/{name}")[0])
        own["acted"] = np.ones(arrays.view.steps, bool) if acted is None else acted
    return agents


def _load_tasks(arrays: ColumnArrays) -> Callable[[np.ndarray, np.ndarray], Minibatch]:
    """Returns a function of the drawn episodes and rows that gives a minibatch's `task`, if any."""
    view = arrays.view
    if columns.STEP_TASKS in view.schema:
        of_steps = step_tasks(view, 0, view.steps)
        return lambda episodes, rows: {"task": of_steps.take(rows)}
    own = {"task": arrays.load(columns.TASKS)} if columns.TASKS in view.schema else {}
    return lambda episodes, rows: {name: tasks.take(episodes) for name, tasks in own.items()}


def _zeroed(tree: Tree, keep: np.ndarray) -> Tree:
    """Blanks in place the rows of a tree's arrays where `keep` is false, and returns the tree."""

    def zero(values: np.ndarray) -> np.ndarray:
        values[~keep] = None if values.dtype == object else 0
        return values

    return map_leaves(zero, tree)


@dataclass(frozen=True)
class Transitions(Cutter):
    """Cuts transitions of up to `span` steps (the `n_step`) from a dataset's columns."""

    next_actions: bool

    def __post_init__(self) -> None:
        whole_number(self.span, "n_step", 1, 100_000)
        real_number(self.discount, "discount", 0, 1)

    def starts(self, contents: Contents) -> np.ndarray:
        """Returns for each episode how many of its steps can begin a transition.

        That is all of them, but for a truncated last step without a final observation, which some
        imports have.
        """
        view = contents.view
        finals = paths_under(view.schema, columns.FINAL_OBSERVATIONS)[:1]
        known = None if contents.agents else ColumnArrays(contents, None).presence(*finals)
        if known is None:
            return view.lengths
        return np.asarray(view.lengths - (~known & ~Outcomes.of(view).terminated))

    def prepare(self, arrays: ColumnArrays) -> Locate:
        """Loads the columns, and returns the function that cuts minibatches of transitions."""
        view, usable_steps = arrays.view, self.starts(arrays.contents)
        observations, actions, rewards, terminateds, truncateds = _load_steps(arrays)
        agents, tasks_at = _load_agents(arrays), _load_tasks(arrays)
        optional_at = self.optional.prepare(arrays)

        def locate(episodes: np.ndarray, steps: np.ndarray) -> BatchAt:
            rows = view.offsets.take(episodes) + steps
            spans: Any = 1
            if self.span > 1:
                spans = np.minimum(usable_steps.take(episodes) - steps, self.span)
            last_rows = rows + (spans - 1)
            goes_on = last_rows + 1 < view.offsets.take(episodes + 1)
            next_rows = np.where(goes_on, last_rows + 1, view.steps + episodes)

            def batch_at(index: int) -> Minibatch:
                row, last = rows[index], last_rows[index]
                batch = {
                    "observations": take(observations, row),
                    "actions": take(actions, row),
                    "rewards": rewards.take(row, 0),
                    "next_observations": take(observations, next_rows[index]),
                    "terminateds": terminateds.take(last),
                    "truncateds": truncateds.take(last),
                }
                batch |= tasks_at(episodes[index], row)
                if agents:
                    batch["agents"] = _of_agents(
                        agents, row, spans[index] if self.span > 1 else 1, self.discount
                    )
                if self.span > 1:
                    for ahead in range(1, int(spans[index].max())):
                        more = spans[index] > ahead
                        batch["rewards"][more] += self.discount**ahead * rewards[row[more] + ahead]
                    batch["discounts"] = float(self.discount) ** spans[index]
                if self.next_actions:
                    has = batch["has_next_action"] = goes_on[index]
                    batch["next_actions"] = _zeroed(take(actions, last + has), has)
                if optional_at:
                    batch |= optional_at(episodes[index], row, last)
                return batch

            return batch_at

        return locate


def _of_agents(agents: dict[Any, Any], rows: np.ndarray, spans: Any, discount: float) -> Minibatch:
    """Returns each agent's discounted reward and end flags over `spans` steps from `rows`."""
    found: Minibatch = take(agents, rows)
    for ahead in range(1, int(np.max(spans))):
        more = spans > ahead
        for agent, later in take(agents, rows[more] + ahead).items():
            found[agent][columns.REWARDS][more] += discount**ahead * later[columns.REWARDS]
            for flag in (columns.TERMINATEDS, columns.TRUNCATEDS):
                found[agent][flag][more] |= later[flag]
    return found


@dataclass(frozen=True)
class Windows(Cutter):
    """Cuts windows of `span` consecutive steps of one episode from a dataset's columns."""

    pad: bool

    def __post_init__(self) -> None:
        whole_number(self.span, "length", 1, 1 << 24)
        real_number(self.discount, "discount", 0, 1)

    def starts(self, contents: Contents) -> np.ndarray:
        """Returns for each episode how many of its first steps can begin a window."""
        lengths = contents.view.lengths
        return lengths if self.pad else np.maximum(lengths - self.span + 1, 0)

    def prepare(self, arrays: ColumnArrays) -> Locate:
        """Loads the columns and returns-to-go, and returns the function that cuts windows."""
        view, names = arrays.view, (columns.OBSERVATIONS, columns.ACTIONS, *_REWARDS_AND_FLAGS)
        stored = dict(zip(names, _load_steps(arrays)))
        terms, is_last = stored[columns.REWARDS].copy(), np.zeros(view.steps, bool)
        is_last[view.offsets[1:] - 1] = True
        if arrays.returns_after:
            terms[is_last] += self.discount * arrays.returns_after(self.discount)
        stored["returns_to_go"] = sums_to_go(terms, self.discount, is_last, 0.0)
        if agents := _load_agents(arrays):
            stored["agents"] = agents
        tasks_at, optional_at = _load_tasks(arrays), self.optional.prepare(arrays)

        def locate(episodes: np.ndarray, steps: np.ndarray) -> BatchAt:
            def batch_at(index: int) -> Minibatch:
                timesteps = steps[index, :, None] + np.arange(self.span)
                mask = timesteps < view.lengths[episodes[index], None]
                rows = view.offsets[episodes[index], None] + timesteps * mask
                batch: Minibatch = take(stored, rows)
                if optional_at:
                    batch |= optional_at(episodes[index, :, None], rows, rows)
                batch["timesteps"] = timesteps + arrays.earlier_steps[episodes[index], None]
                batch = _zeroed(batch, mask) if self.pad else batch
                return batch | {"mask": mask} | tasks_at(episodes[index], rows[:, 0])

            return batch_at

        return locate
