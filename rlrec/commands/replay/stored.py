"""A stored episode, followed step by step: its actions, and what they must lead to."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.tree import flatten, nest
from rlrec.datasets.contents import Contents
from rlrec.datasets.provenance import changes_to, filters_changing, transformed
from rlrec.filters.chain import FilterChain
from rlrec.options.recipe import has_frames
from rlrec.policies.policy import Outputs, Policy, Turn
from rlrec.recording.action_forms import ActionForm, action_forms, stored_actions
from rlrec.values import columns
from rlrec.values.columns import OUTPUT_ROOTS, Block, final_path, paths_under, rows_of
from rlrec.values.numbers import show
from rlrec.values.schema import presence, present_rows
from rlrec.values.spaces import ARRAY_SPACES, leaves

_SIGNALS = (columns.REWARDS, columns.TERMINATEDS, columns.TRUNCATEDS)


class Diverged(RlrecError):
    """The message goes on a sentence."""


class StoredEpisodes(Policy):
    """Takes the stored actions of one episode at a time, and gives the stored outputs with them."""

    # So that the global generators are seeded for each episode, as they may have been at first.
    runs_user_code = True

    def __init__(self, contents: Contents) -> None:
        self._contents, self._view = contents, contents.view
        self.forms: list[ActionForm] = action_forms(contents.action_space, self._view.schema)
        self._sources = self._view.column(columns.SOURCES).values
        self.is_following = False
        """Only then are resets and steps those of the stored episode, and not of a check."""

    def follow(self, episode: int, seed: int) -> None:
        self.seed = seed
        self._episode, self._step, self.is_following = episode, 0, True
        self._source = source = self._contents.manifest.sources[self._sources[episode]]
        self._length, self._first = int(self._view.lengths[episode]), -1
        self._root = columns.OBSERVATIONS + "/state" * has_frames(source["recipe"])
        # What a filter or a transform changed is not compared.
        own = [] if filters_changing(source, "observations") else [self._root]
        spaces = leaves(self._contents.observation_space, columns.OBSERVATIONS)
        changed = paths_under(spaces, *source.get("transformed", []))
        arrays = [p for p in paths_under(spaces, *own) if isinstance(spaces[p], ARRAY_SPACES)]
        self._seen = [path for path in arrays if path not in changed]
        self._checks_rewards = not changes_to([source], columns.REWARDS)
        self._paths = self._seen + paths_under(
            self._view.schema, columns.ACTIONS, *_SIGNALS, *OUTPUT_ROOTS
        )
        self._block_rows = self._view.block_rows(self._paths)

    def _row(self) -> tuple[Block, int]:
        """The block of steps that holds the present one, and its row there."""
        first = self._step - self._step % self._block_rows
        if first != self._first:
            start, stop = self._view.offsets[self._episode : self._episode + 2].tolist()
            rows = start + first, min(start + first + self._block_rows, stop)
            self._first, self._block = first, self._view.read_steps(*rows, self._paths)
            self._actions = stored_actions(self._contents.action_space, self._block)
        return self._block, self._step - first

    def start(self, turn: Turn) -> None:
        turn.source = int(self._sources[self._episode])
        env = turn.own_environment("A replay")
        specs = filters_changing(self._source, columns.ACTIONS)
        chain = FilterChain(specs, env.observation_space, env.action_space)
        if not chain.actions_restore_exactly:
            raise RlrecError(f"the filters {', '.join(specs)} cannot give back the actions")
        turn.state = chain.start().restore_action
        is_as_given = not transformed(self._source, columns.LOG_PROBS)
        self._log_prob_shift = np.float32(chain.log_prob_shift if is_as_given else 0)

    def act(self, turns: Sequence[Turn]) -> Sequence[tuple[Any, Outputs]]:
        (turn,), (block, row) = turns, self._row()
        action = turn.state(self.forms[0](self._contents.action_space, self._actions, row))
        if agents := self._contents.agents:
            acting = turn.own_environment("A replay").get_wrapper_attr("agents")
            action = {agent: action[agent] if agent in acting else None for agent in agents}
        own = {path: block[path] for path in paths_under(block, *OUTPUT_ROOTS)}
        (found,) = present_rows(rows_of(own, slice(row, row + 1)), 1)
        outputs = {root: nest(found, root) for root in OUTPUT_ROOTS if paths_under(found, root)}
        if columns.LOG_PROBS in outputs:  # the density of the action that the environment takes
            outputs[columns.LOG_PROBS] -= self._log_prob_shift
        return [(action, outputs)]

    def final_value(self, turn: Turn) -> float | None:
        paths = paths_under(self._view.schema, columns.FINAL_VALUES)
        (found,) = present_rows(
            self._view.read_episodes(self._episode, self._episode + 1, paths), 1
        )
        return found.get(columns.FINAL_VALUES)

    def describe(self) -> list[dict[str, Any]]:
        return [dict(source["policy"]) for source in self._contents.manifest.sources]

    def check_observation(self, observation: Any) -> None:
        if self._step < self._length:
            (block, row), name = self._row(), str
        else:
            finals = list(map(final_path, self._seen))
            block = self._view.read_episodes(self._episode, self._episode + 1, finals)
            row, name = 0, final_path  # type: ignore[assignment]
        given = flatten(_as_tree(observation), self._root)
        for path in self._seen:
            column = block[name(path)]
            if presence(column)[row]:
                _compare(path, column.values[row], given.get(path))

    def check_step(self, observation: Any, reward: Any, terminated: Any, truncated: Any) -> bool:
        """Returns whether the stored episode was truncated here, whatever cut it."""
        block, row = self._row()
        rewards, ended, cut = (block[path] for path in _SIGNALS)
        if self._checks_rewards and presence(rewards)[row]:
            _compare(columns.REWARDS, rewards.values[row], reward)
        _compare(columns.TERMINATEDS, ended.values[row], bool(terminated))
        if truncated:
            _compare(columns.TRUNCATEDS, cut.values[row], True)
        self._step += 1
        self.check_observation(observation)
        self.is_following = self._step < self._length
        return bool(cut.values[row])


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
            f"{path} holds {show(stored.tolist())}, but the environment gave {show(given)}"
        )
    given = np.asarray(given)
    if (differs := (stored != given) & ((stored == stored) | (given == given))).any():
        index = tuple(np.argwhere(differs)[0].tolist())
        at = str(list(index)) if index else ""
        raise Diverged(f"{path}{at} holds {stored[index]}, but the environment gave {given[index]}")


class Checked(gymnasium.Wrapper):
    """Lies just around the recorded environment, inside the wrappers that a replay adds."""

    def __init__(self, stored: StoredEpisodes, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._stored = stored

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if self._stored.is_following and seed == self._stored.seed:
            self._stored.check_observation(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._stored.is_following:
            truncated = self._stored.check_step(observation, reward, terminated, truncated)
        return observation, reward, terminated, truncated, info
