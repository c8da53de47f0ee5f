"""What a sample can hold of a dataset's steps: observations, actions, infos and the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrec.base.checks import check_flag, whole_number
from rlrec.base.errors import UsageError, suggest
from rlrec.base.keys import escape
from rlrec.base.tree import Tree, map_leaves
from rlrec.datasets.contents import Contents
from rlrec.datasets.costs import COSTS, with_costs
from rlrec.datasets.labels import with_every_task
from rlrec.datasets.sampling.columns import Cut, Rows, SampledColumn, presence_of
from rlrec.filters.shapes import MAX_STACK
from rlrec.values import columns
from rlrec.values.columns import EXTRAS, INFOS, LOG_PROBS, VALUES, final_path, paths_under
from rlrec.values.spaces import map_space

END_FLAGS = (columns.TERMINATEDS, columns.TRUNCATEDS)
ACTED = "acted"


@dataclass(frozen=True)
class Wanted:
    """What every kind of sample can be asked for besides its own columns."""

    stack: int | None
    log_probs: bool
    values: bool
    extras: Sequence[str]
    infos: Sequence[str]
    cost_key: str | None

    def __post_init__(self) -> None:
        check_flag(LOG_PROBS, self.log_probs)
        check_flag(VALUES, self.values)
        if self.stack is not None:
            whole_number(self.stack, "stack", 1, MAX_STACK)


def rows_of_all(
    tree: Tree,
    indices: np.ndarray,
    is_real: np.ndarray | None = None,
    reduce: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Tree:
    """Returns the same `Rows` of every column in a tree."""
    return map_leaves(lambda column: Rows(column, indices, is_real, reduce), tree)


class Steps:
    """The columns of a dataset that a sampler needs, and their rows for given episodes and steps.

    The step after an episode's last one stands for its final observation and that one's info.
    """

    def __init__(self, contents: Contents, wanted: Wanted) -> None:
        if wanted.stack and contents.agents:
            raise UsageError(
                "stack takes one agent's observations, since others may join late. Make that "
                "agent's dataset with `rlrec select --agent`."
            )
        self._contents, self._stack = contents, wanted.stack
        self.view = view = contents.view
        self._observations = map_space(
            lambda path, space: SampledColumn(view, path, final_path(path), space=space),
            contents.observation_space,
            columns.OBSERVATIONS,
        )
        self.actions = map_space(
            lambda path, space: SampledColumn(view, path, space=space),
            contents.action_space,
            columns.ACTIONS,
        )
        self.rewards = {columns.REWARDS: SampledColumn(view, columns.REWARDS)}
        if (costs := with_costs(contents.with_cost_key(wanted.cost_key))) is not None:
            self.rewards[COSTS] = SampledColumn(costs, COSTS)
        self.flags = {path: SampledColumn(view, path) for path in END_FLAGS}
        self.agents = {agent: self._of_agent(escape(agent)) for agent in contents.agents}
        """Each agent's rewards and end flags, and as `acted` the steps in which it acted."""
        self.outputs: dict[str, Any] = {}
        """The policy's outputs that are wanted, with the flags of their present rows."""
        self._infos: dict[str, Any] = {}
        for root in (LOG_PROBS, VALUES):
            self.outputs |= self._optional(root, root) if getattr(wanted, root) else {}
        for key in wanted.extras:
            for name, column in self._optional(EXTRAS, f"{EXTRAS}/{key}").items():
                self.outputs.setdefault(name, {})[key] = column
        for key in wanted.infos:
            paths = f"{INFOS}/{key}", f"{columns.RESET_INFOS}/{key}"
            for name, column in self._optional(INFOS, *paths).items():
                self._infos.setdefault(name, {})[key] = column
        self._tasks = None
        if columns.STEP_TASKS in view.schema:
            self._tasks = SampledColumn(with_every_task(view), columns.STEP_TASKS)
        elif columns.TASKS in view.schema:
            self._tasks = SampledColumn(view, columns.TASKS)

    def _of_agent(self, name: str) -> dict[str, SampledColumn]:
        action = paths_under(self.view.schema, f"{columns.ACTIONS}/{name}")[0]
        return {
            key: SampledColumn(self.view, f"{columns.AGENTS}/{name}/{key}")
            for key in (columns.REWARDS, *END_FLAGS)
        } | {ACTED: SampledColumn(self.view, action, is_presence=True)}

    def _optional(self, root: str, *paths: str) -> dict[str, SampledColumn]:
        """Returns a column under its name in a minibatch, with its flags if it has absent rows."""
        if paths[0] not in self.view.schema:
            keys = [each.partition("/")[2] for each in paths_under(self.view.schema, root)]
            _, is_nested, key = paths[0].partition("/")
            what = f"{root[:-1]} {key!r}" if is_nested else root
            hint = f" It has {', '.join(keys[:20])}." if keys else ""
            raise UsageError(f"{self._contents.place} has no {what}.{suggest(key, keys) or hint}")
        flags = presence_of(self.view, *paths)
        return {root: SampledColumn(self.view, *paths)} | ({f"has_{root}": flags} if flags else {})

    def rows(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Returns the rows of steps. The first axis of `steps` is that of `episodes`."""
        return np.asarray(_along(self.view.offsets.take(episodes), steps) + steps)

    def observations(
        self, episodes: np.ndarray, steps: np.ndarray, is_real: np.ndarray | None = None
    ) -> Tree:
        """Returns the observations at these steps, stacked as the filter `stack` would."""
        single = self._observation_rows(episodes, steps)
        if not self._stack:
            return rows_of_all(self._observations, single, is_real)
        earlier = np.maximum(steps[..., None] + np.arange(1 - self._stack, 1), 0)
        stacked = self._observation_rows(episodes, earlier)
        return map_leaves(
            lambda column: Rows(column, single if column.kind.is_text else stacked, is_real),
            self._observations,
        )

    def _observation_rows(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        is_final = steps == _along(self.view.lengths.take(episodes), steps)
        finals = _along(self.view.steps + episodes, steps)
        return np.where(is_final, finals, self.rows(episodes, steps))

    def infos(
        self,
        episodes: np.ndarray,
        steps: np.ndarray,
        is_real: np.ndarray | None = None,
        name: str = INFOS,
    ) -> Cut:
        """Returns under `name` the infos that came with the observations at these steps."""
        if not self._infos:
            return {}
        of_resets = _along(self.view.steps + episodes, steps)
        rows = np.where(steps > 0, self.rows(episodes, steps) - 1, of_resets)
        named = {key.replace(INFOS, name): each for key, each in self._infos.items()}
        return dict(rows_of_all(named, rows, is_real))

    def task(self, episodes: np.ndarray, steps: np.ndarray) -> Cut:
        """Returns the task of these steps, or nothing if the dataset has no tasks."""
        if not self._tasks:
            return {}
        is_of_episodes = self._tasks.paths == (columns.TASKS,)
        return {
            "task": Rows(self._tasks, episodes if is_of_episodes else self.rows(episodes, steps))
        }


def _along(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Returns a value for each sample in a shape that broadcasts with `steps`."""
    return values.reshape(-1, *[1] * (steps.ndim - 1))
