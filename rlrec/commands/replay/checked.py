"""Checking each step of a replay inside the wrappers and the frames that the replay adds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlrec.base.tree import flatten
from rlrec.datasets.manifest import recipe_of_source
from rlrec.datasets.provenance import changes_to, filters_changing
from rlrec.recording.reruns.comparison import Diverged
from rlrec.recording.reruns.plan import RerunPlan
from rlrec.values import columns
from rlrec.values.columns import Block, final_path, paths_under
from rlrec.values.numbers import show
from rlrec.values.schema import presence
from rlrec.values.spaces import ARRAY_SPACES, leaves
from rlrec.values.types import Env, Wrapper

_SIGNALS = (columns.REWARDS, columns.TERMINATEDS, columns.TRUNCATEDS)


class Checked(Wrapper):
    """Lies just around the recorded environment, and raises where it leaves the stored episode.

    What a filter or a transform changed is not compared.
    """

    def __init__(self, plan: RerunPlan, env: Env) -> None:
        super().__init__(env)
        self._plan, self._view = plan, plan.view
        self._step = self._length = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._step = self._length = 0
        # Any other reset is that of a check, or of a wrapper that looks at a first frame.
        if (episode := self._plan.starting) is not None and seed == self._plan.seed_of(episode):
            self._follow(episode)
            self._check_observation(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._step >= self._length:
            return observation, reward, terminated, truncated, info
        block, row = self._row()
        rewards, ended, cut = (block[path] for path in _SIGNALS)
        if self._checks_rewards and presence(rewards)[row]:
            _compare(columns.REWARDS, rewards.values[row], reward)
        _compare(columns.TERMINATEDS, ended.values[row], bool(terminated))
        if truncated:
            _compare(columns.TRUNCATEDS, cut.values[row], True)
        self._step += 1
        self._check_observation(observation)
        return observation, reward, terminated, bool(cut.values[row]), info  # whatever cut it

    def _follow(self, episode: int) -> None:
        source = self._plan.recorded[self._plan.setup_of(episode)]
        self._episode, self._length, self._first = episode, self._view.lengths.item(episode), -1
        renders = recipe_of_source(source).renders
        self._root = f"{columns.OBSERVATIONS}/state" if renders else columns.OBSERVATIONS
        own = [] if filters_changing(source, "observations") else [self._root]
        spaces = leaves(self._plan.contents.observation_space, columns.OBSERVATIONS)
        changed = paths_under(spaces, *source.get("transformed", []))
        arrays = [p for p in paths_under(spaces, *own) if isinstance(spaces[p], ARRAY_SPACES)]
        self._seen = [path for path in arrays if path not in changed]
        self._checks_rewards = not changes_to([source], columns.REWARDS)
        self._paths = [*self._seen, *_SIGNALS]
        self._block_rows = self._view.block_rows(self._paths)

    def _row(self) -> tuple[Block, int]:
        """The block of steps that holds the present one, and its row there."""
        first = self._step - self._step % self._block_rows
        if first != self._first:
            start, stop = self._view.offsets[self._episode : self._episode + 2].tolist()
            rows = start + first, min(start + first + self._block_rows, stop)
            with self._plan.reading:
                self._first, self._block = first, self._view.read_steps(*rows, self._paths)
        return self._block, self._step - first

    def _check_observation(self, observation: Any) -> None:
        if self._step < self._length:
            (block, row), stored_paths = self._row(), self._seen
        else:
            row, stored_paths = 0, list(map(final_path, self._seen))
            with self._plan.reading:
                block = self._view.read_episodes(self._episode, self._episode + 1, stored_paths)
        given = flatten(_as_tree(observation), self._root)
        for path, stored_path in zip(self._seen, stored_paths):
            if presence(column := block[stored_path])[row]:
                _compare(path, column.values[row], given.get(path))


def _as_tree(value: Any) -> Any:
    """With plain dicts, where an environment gives another mapping."""
    return (
        {key: _as_tree(each) for key, each in value.items()}
        if isinstance(value, Mapping)
        else value
    )


def _compare(path: str, stored: Any, given: Any) -> None:
    if given is None or np.shape(given) != np.shape(stored):
        raise Diverged(
            f"{path} holds {show(stored.tolist())}, but the environment gave {show(given)}", path
        )
    given = np.asarray(given)
    if (differs := (stored != given) & ((stored == stored) | (given == given))).any():
        index = tuple(np.argwhere(differs)[0].tolist())
        at = str(list(index)) if index else ""
        raise Diverged(
            f"{path}{at} holds {stored[index]}, but the environment gave {given[index]}", path
        )
