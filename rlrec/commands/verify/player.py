"""Playing one stored episode again."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import USERS_ERRORS, DamagedError, describe_error, ignore
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import transformed
from rlrec.datasets.view import View
from rlrec.envs.rebuild import Trust
from rlrec.policies.policy import NO_OUTPUTS
from rlrec.recording.action_forms import ActionForm, action_forms, stored_actions
from rlrec.recording.rebuilt import own_reset_options
from rlrec.recording.scalar.buffer import EpisodeLog, raw_episodes
from rlrec.recording.setup import RunSetup
from rlrec.values import columns
from rlrec.values.agents import STATE_INFO
from rlrec.values.columns import Block, paths_under, rewards_column, rows_of
from rlrec.values.differences import Difference, differences
from rlrec.values.schema import presence
from rlrec.values.snapshot import snapshot, snapshot_info
from rlrec.writing.encoder import Encoder, Start
from rlrec.writing.filtering import BlockFilter

_MAX_BLOCK_STEPS = 1024
_FROM_STEP = (columns.REWARDS, columns.TERMINATEDS, columns.TRUNCATEDS, columns.AGENTS)
_FROM_EPISODE = (columns.FINAL_OBSERVATIONS, columns.RESET_INFOS)
_GAME_STATES = [f"{root}/{STATE_INFO}" for root in (columns.INFOS, columns.RESET_INFOS)]


class Mismatch(NamedTuple):
    step: int
    column: str | None
    """None if the environment raised."""
    text: str

    @classmethod
    def of(cls, found: Difference) -> "Mismatch":
        text = f"{found.path} holds {found.first}, but the environment gave {found.second}"
        return cls(int(found.rows[0]), found.path, text)


class Played(NamedTuple):
    """Some more episodes and steps, and what differs in the last of them."""

    episodes: int
    steps: int
    episode: int = -1
    mismatch: Mismatch | None = None
    """The first in the transitions."""
    infos: Sequence[Mismatch] = ()
    """The first in each column of the infos."""


class Player:
    """Takes an episode's stored actions, and encodes what comes back as the recording did."""

    def __init__(
        self, setup: RunSetup, view: View, source: Source, trust: Trust, tolerance: float
    ) -> None:
        self._setup, self._view, self._env = setup, view, setup.new_env()
        self._trust, self._tolerance = trust, tolerance
        finals = map(columns.final_path, transformed(source, columns.OBSERVATIONS))
        self._unchecked = [*source.get("transformed", []), *finals]
        self._has_agents = bool(paths_under(view.schema, columns.AGENTS))
        self._has_infos = source["recipe"].get("infos", True)
        if not self._has_infos:
            self._unchecked += columns.FREE_ROOTS
        # Only `collect` has a run's seed. Anyone else's loop may have cut an episode at any step.
        self._cut_anywhere = source.get("seed") is None
        self._cap = None if self._cut_anywhere else setup.cap
        self._encoder = Encoder(setup.chain.given_spaces, ignore)
        self._filter = BlockFilter(setup.chain, ignore)
        roots = (columns.OBSERVATIONS, columns.ACTIONS, *_FROM_STEP, columns.INFOS)
        self._paths = paths_under(view.schema, *roots)
        self._step = 0
        self._observation: Any = None
        self._start = Start()
        self._restoring = setup.chain.start()
        self._block_steps = min(_MAX_BLOCK_STEPS, view.block_rows(self._paths))
        self._forms = action_forms(setup.chain.action_space, view.schema)
        self._plays_together = not source["recipe"].get("filters")

    def play(self, episodes: np.ndarray) -> Generator[Played, None, None]:
        """In the order given."""
        ends = np.cumsum(lengths := self._view.lengths[episodes])
        start = 0
        while start < len(episodes):
            most = ends[start] - lengths[start] + self._block_steps
            stop = min(max(start + 1, int(ends.searchsorted(most, "right"))), len(episodes))
            group = episodes[start:stop]
            if start and len(group) > 1 and self._plays_together and self._all_agree(group):
                yield Played(len(group), int(lengths[start:stop].sum()))
            else:
                for episode in group[: None if start else 1].tolist():
                    yield from self._play_alone(episode)
            # The first plays alone, which finds the form of the actions.
            start = stop if start else 1

    def _all_agree(self, episodes: np.ndarray) -> bool:
        """Short episodes, compared in one go. If anything differs, each is then played alone."""
        view = self._view.select(episodes)
        rows, stored = view.read_episodes(0, len(view)), view.read_steps(0, view.steps, self._paths)
        actions, logs = stored_actions(self._setup.chain.action_space, stored), []
        with_options = {
            path: rows[path]
            for path in paths_under(rows, columns.RESET_OPTIONS, columns.MINARI_OPTIONS)
        }
        try:
            for index, (first, stop) in enumerate(itertools.pairwise(view.offsets.tolist())):
                own = rows_of(with_options, slice(index, index + 1))
                options = own_reset_options(own, self._trust) if own else None
                self._reset(int(rows[columns.SEEDS].values[index]), options)
                cut_at = stop - first if rows[columns.UNFINISHED].values[index] else self._cap
                logs.append(self._take(stored, actions, range(first, stop), self._forms[0], cut_at))
            steps, ends = self._encoder.encode(raw_episodes(logs, ended=True))
            self._plays_together = (
                np.array_equal(ends[columns.LENGTHS].values, view.lengths)
                and not self._step_differences(stored, steps, 0)
                and not self._end_differences(rows, ends, 0)
            )
        except USERS_ERRORS:
            self._plays_together = False
        finally:
            self._env.end_episode()
        return self._plays_together

    def _play_alone(self, episode: int) -> Iterator[Played]:
        furthest, row = None, self._view.read_episodes(episode, episode + 1)
        options = own_reset_options(row, self._trust)
        for form in self._forms:
            mismatch, infos = yield from self._attempt(self._compare(episode, row, options, form))
            if mismatch is None:
                self._forms.sort(key=lambda each: each is not form)
                yield Played(1, 0, episode, None, infos)
                return
            if furthest is None or mismatch.step > furthest.step:
                furthest = mismatch
        yield Played(1, 0, episode, furthest)

    def _attempt(
        self, comparison: Iterator[list[Difference]]
    ) -> Generator[Played, None, tuple[Mismatch | None, list[Mismatch]]]:
        self._step = reported = 0
        infos: dict[str, Mismatch] = {}
        try:
            for found in comparison:
                found.sort(key=lambda each: each.rows[0])
                for each in found:
                    if not paths_under([each.path], *columns.FREE_ROOTS):
                        return Mismatch.of(each), []
                    infos.setdefault(each.path, Mismatch.of(each))
                yield Played(0, self._step - reported)
                reported = self._step
        except DamagedError:
            raise
        except USERS_ERRORS as error:
            return Mismatch(self._step, None, f"the replay raised {describe_error(error)}"), []
        finally:
            self._env.end_episode()
        return None, list(infos.values())

    def _reset(self, seed: int, options: Any) -> None:
        observation, info = self._env.reset(seed, options)
        self._step, self._observation = 0, snapshot(observation)
        self._start = Start(reset_info=snapshot_info(info))

    def _compare(
        self, episode: int, row: Block, options: Any, form: ActionForm
    ) -> Iterator[list[Difference]]:
        """The differences in each block of steps, and last those in the episode's columns."""
        view = self._view
        start, length = int(view.offsets[episode]), int(view.lengths[episode])
        # Two, since a filter's state must not see each action twice.
        filters, self._restoring = self._setup.chain.start(), self._setup.chain.start()
        self._reset(int(row[columns.SEEDS].values[0]), options)

        cut_at = length if row[columns.UNFINISHED].values[0] else self._cap
        while (first_step := self._step) < length:
            stop = min(first_step + self._block_steps, length)
            stored = view.read_steps(start + first_step, start + stop, self._paths)
            actions = stored_actions(self._setup.chain.action_space, stored)
            log = self._take(stored, actions, range(stop - first_step), form, cut_at)
            block, ending = self._encoder.encode(raw_episodes([log], ended=True))
            taken = rows_of(stored, slice(self._step - first_step))
            yield self._step_differences(taken, self._filter.steps(block, filters), first_step)
        yield [
            each._replace(rows=0 * each.rows) if each.path.startswith(columns.RESET_INFOS) else each
            for each in self._end_differences(row, self._filter.ends(ending, filters), length - 1)
        ]

    def _step_differences(self, stored: Block, replayed: Block, first: int) -> list[Difference]:
        count = len(stored[columns.TERMINATEDS].values)
        stored, replayed = (self._comparable(each, columns.ACTIONS) for each in (stored, replayed))
        if rewards := stored.get(columns.REWARDS):
            given = replayed[columns.REWARDS].values
            replayed[columns.REWARDS] = rewards_column(given, rewards.mask)
        return self._differences(stored, replayed, count, first)

    def _end_differences(self, stored: Block, replayed: Block, step: int) -> list[Difference]:
        count = len(stored[columns.LENGTHS].values)
        stored, replayed = (
            self._comparable(
                {path: block[path] for path in paths_under(block, *_FROM_EPISODE)},
                columns.MINARI_OPTIONS,
            )
            for block in (stored, replayed)
        )
        for path in paths_under(stored, columns.FINAL_OBSERVATIONS):
            if not presence(stored[path]).any():
                del stored[path], replayed[path]
        return self._differences(stored, replayed, count, step)

    def _differences(
        self, stored: Block, replayed: Block, count: int, step: int
    ) -> list[Difference]:
        if self._has_agents:  # rlrec 0.2 did not record a game's state
            own = paths_under(stored, *_GAME_STATES)
            if not any(presence(stored[path]).any() for path in own):
                stored, replayed = (self._comparable(b, *_GAME_STATES) for b in (stored, replayed))
        return list(differences(stored, replayed, count, step, self._tolerance))

    def _take(
        self, stored: Block, actions: Any, rows: range, form: ActionForm, cut_at: int | None
    ) -> EpisodeLog:
        """Take the stored actions, or those before the environment ends the episode."""
        space, earlier_steps = self._setup.chain.action_space, self._step
        steps: list[Any] = []
        for row in rows:
            action = self._restoring.restore_action(form(space, actions, row))
            taken = snapshot(action)
            observation, reward, terminated, truncated, info = self._env.step(action)
            self._step += 1
            cut = self._cut_anywhere and stored[columns.TRUNCATEDS].values[row]
            ends = bool(terminated), bool(truncated or cut or self._step == cut_at)
            info = snapshot_info(info) if self._has_infos else {}
            steps += self._observation, taken, snapshot(reward), info, NO_OUTPUTS
            self._observation = snapshot(observation)
            if any(ends):
                break
        return EpisodeLog(0, self._start, steps, earlier_steps, self._observation, *ends)

    def _comparable(self, block: Block, *left_out: str) -> Block:
        dropped = paths_under(block, *left_out, *self._unchecked)
        return {path: column for path, column in block.items() if path not in dropped}
