"""Playing one stored episode again."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import DamagedError, describe_error
from rlrec.base.tree import map_leaves
from rlrec.commands.verify.compare import Difference, differences
from rlrec.datasets.view import View
from rlrec.filters.chain import EpisodeFilters
from rlrec.filters.rows import row_of
from rlrec.recording.setup import RunSetup
from rlrec.values import columns
from rlrec.values.columns import Block, Column, paths_under, rows_of
from rlrec.values.infos import pack_dicts
from rlrec.values.numbers import stack
from rlrec.values.packing import pack_rows, unpack_batch
from rlrec.values.schema import presence
from rlrec.values.snapshot import snapshot, snapshot_info
from rlrec.values.spaces import leaves
from rlrec.writing.filtering import BlockFilter

_MAX_STRETCH = 256
_FROM_STEP = (columns.REWARDS, columns.TERMINATEDS, columns.TRUNCATEDS)


class Mismatch(NamedTuple):
    step: int
    column: str | None
    """None if the environment raised."""
    text: str

    @classmethod
    def of(cls, found: Difference) -> "Mismatch":
        text = f"{found.path} holds {found.stored}, but the environment gave {found.replayed}"
        return cls(found.step, found.path, text)


ActionForm = Callable[[Any, Any, int], Any]
"""Takes a space, a batch of stored actions and a row, and gives that action."""


def _as_stored(space: Any, batch: Any, row: int, floats: Any = None) -> Any:
    def pick(leaf: np.ndarray, member: Any) -> Any:
        if not isinstance(member, spaces.Box):
            return row_of(member, leaf, row)
        return np.array(leaf[row], floats if leaf.dtype.kind == "f" else None)

    return map_leaves(pick, batch, space)


def _as_float64(space: Any, batch: Any, row: int) -> Any:
    return _as_stored(space, batch, row, np.float64)


class Player:
    def __init__(self, setup: RunSetup, view: View, source: dict[str, Any]) -> None:
        self._setup, self._view, self._env = setup, view, setup.new_env()
        self._has_infos = source["recipe"].get("infos", True)
        # Only `collect` has a run's seed. Anyone else's loop may have cut an episode at any step.
        self._cut_anywhere = source.get("seed") is None
        self._cap = None if self._cut_anywhere else setup.cap
        self._filter = BlockFilter(
            setup.chain, setup.observation_space, setup.action_space, _ignore
        )
        roots = (columns.OBSERVATIONS, columns.ACTIONS, *_FROM_STEP, columns.INFOS)
        self._paths = paths_under(view.schema, *roots)
        self._step = 0
        self._observation: Any = None
        self._restoring = setup.chain.start()
        self._stretch = min(_MAX_STRETCH, view.block_rows(self._paths))
        # Storage keeps an action's value but not its dtype, which an environment's rounding
        # follows. So each dtype that the policy may have used gets a try.
        self._forms: list[ActionForm] = [_as_stored]
        for path, leaf in leaves(setup.chain.action_space, columns.ACTIONS).items():
            if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
                widened = view.schema[path].dtype != leaf.dtype.name
                if widened or leaf.dtype != np.float64:
                    self._forms.append(row_of if widened else _as_float64)
        self._forms = list(dict.fromkeys(self._forms))

    def play(self, episode: int) -> tuple[Mismatch | None, list[Mismatch]]:
        """The first mismatch in the transitions, and the first in each column of the infos."""
        furthest = None
        for form in self._forms:
            mismatch, infos = self._attempt(episode, form)
            if mismatch is None:
                self._forms.sort(key=lambda each: each is not form)
                return None, infos
            if furthest is None or mismatch.step > furthest.step:
                furthest = mismatch
        return furthest, []

    def _attempt(self, episode: int, form: ActionForm) -> tuple[Mismatch | None, list[Mismatch]]:
        self._step = 0
        infos: dict[str, Mismatch] = {}
        try:
            for found in self._compare(episode, form):
                found.sort(key=lambda each: each.step)
                for each in found:
                    if not paths_under([each.path], *columns.FREE_ROOTS):
                        return Mismatch.of(each), []
                    infos.setdefault(each.path, Mismatch.of(each))
        except DamagedError:
            raise
        except Exception as error:
            return Mismatch(self._step, None, f"the replay raised {describe_error(error)}"), []
        finally:
            self._env.end_episode()
        return None, list(infos.values())

    def _compare(self, episode: int, form: ActionForm) -> Iterator[list[Difference]]:
        """The differences in each stretch of steps, and last those in the episode's columns."""
        view, space = self._view, self._setup.observation_space
        row = view.read_episodes(episode, episode + 1)
        start, length = int(view.offsets[episode]), int(view.lengths[episode])
        # Two, since a filter's state must not see each action twice.
        filters, self._restoring = self._setup.chain.start(), self._setup.chain.start()
        observation, info = self._env.reset(int(row[columns.SEEDS].values[0]))
        self._observation, reset_info = snapshot(observation), snapshot_info(info)

        if not self._setup.chain.actions_restore_exactly:
            first = pack_rows(space, [self._observation], columns.FINAL_OBSERVATIONS, _ignore)
            seen = self._filter.ends(first, filters)
            stored = view.read_steps(
                start, start + 1, paths_under(view.schema, columns.OBSERVATIONS)
            )
            yield list(differences(stored, {p: seen[columns.final_path(p)] for p in stored}, 1, 0))
            return

        cut_at = length if row[columns.UNFINISHED].values[0] else self._cap
        while (first_step := self._step) < length:
            stop = min(first_step + self._stretch, length)
            stored = view.read_steps(start + first_step, start + stop, self._paths)
            replayed = self._take(stored, form, filters, cut_at)
            count = self._step - first_step
            stored = rows_of(self._comparable(stored, columns.ACTIONS), slice(count))
            yield list(differences(stored, replayed, count, first_step))

        replayed = pack_rows(space, [self._observation], columns.FINAL_OBSERVATIONS, _ignore)
        replayed |= pack_dicts([reset_info], columns.RESET_INFOS, _ignore)
        replayed = self._comparable(self._filter.ends(replayed, filters))
        kept = paths_under(row, columns.FINAL_OBSERVATIONS, columns.RESET_INFOS)
        stored = self._comparable({path: row[path] for path in kept})
        for path in paths_under(stored, columns.FINAL_OBSERVATIONS):
            if not presence(stored[path])[0]:
                del stored[path], replayed[path]
        yield [
            each._replace(step=0) if each.path.startswith(columns.RESET_INFOS) else each
            for each in differences(stored, replayed, 1, length - 1)
        ]

    def _take(
        self, stored: Block, form: ActionForm, filters: EpisodeFilters, cut_at: int | None
    ) -> Block:
        """Take the stored actions, or those before the environment ends the episode."""
        setup, steps, taken = self._setup, [], []
        actions = unpack_batch(setup.chain.action_space, stored, columns.ACTIONS)
        for row in range(len(stored[columns.REWARDS].values)):
            action = self._restoring.restore_action(form(setup.chain.action_space, actions, row))
            taken.append(snapshot(action))
            observation, reward, terminated, truncated, info = self._env.step(action)
            self._step += 1
            cut = self._cut_anywhere and stored[columns.TRUNCATEDS].values[row]
            ends = bool(terminated), bool(truncated or cut or self._step == cut_at)
            steps.append((self._observation, snapshot(reward), *ends, snapshot_info(info)))
            self._observation = snapshot(observation)
            if any(ends):
                break
        observations, rewards, terminateds, truncateds, infos = map(list, zip(*steps))
        reward_shape = self._view.schema[columns.REWARDS].shape
        if columns.REWARDS in setup.chain.changes:  # it may have made a number of a vector
            reward_shape = np.shape(rewards[0])
        block = pack_rows(setup.observation_space, observations, columns.OBSERVATIONS, _ignore)
        block[columns.REWARDS] = Column(stack(rewards, reward_shape, np.dtype(float), "the reward"))
        block[columns.TERMINATEDS] = Column(np.array(terminateds))
        block[columns.TRUNCATEDS] = Column(np.array(truncateds))
        block |= pack_dicts(infos, columns.INFOS, _ignore) if self._has_infos else {}
        block |= pack_rows(setup.action_space, taken, columns.ACTIONS, _ignore)
        return self._comparable(self._filter.steps(block, filters), columns.ACTIONS)

    def _comparable(self, block: Block, *left_out: str) -> Block:
        roots = left_out if self._has_infos else (*left_out, *columns.FREE_ROOTS)
        dropped = paths_under(block, *roots)
        return {path: column for path, column in block.items() if path not in dropped}


def _ignore(topic: str, message: str) -> None:
    """The recording gave these warnings already."""
