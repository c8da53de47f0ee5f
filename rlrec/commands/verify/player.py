"""Playing one stored episode again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rlrec.base.errors import DamagedError, describe_error
from rlrec.commands.verify.compare import Difference, differences
from rlrec.datasets.manifest import Source
from rlrec.datasets.view import View
from rlrec.filters.chain import EpisodeFilters
from rlrec.policies.policy import NO_OUTPUTS
from rlrec.recording.action_forms import ActionForm, action_forms, stored_actions
from rlrec.recording.rebuilt import own_reset_options
from rlrec.recording.scalar.buffer import EpisodeLog, raw_episodes
from rlrec.recording.setup import RunSetup
from rlrec.values import columns
from rlrec.values.columns import Block, paths_under, rewards_column, rows_of
from rlrec.values.schema import presence
from rlrec.values.snapshot import snapshot, snapshot_info
from rlrec.writing.encoder import Encoder, Start
from rlrec.writing.filtering import BlockFilter

_MAX_BLOCK_STEPS = 256
_FROM_STEP = (columns.REWARDS, columns.TERMINATEDS, columns.TRUNCATEDS, columns.AGENTS)
_FROM_EPISODE = (columns.FINAL_OBSERVATIONS, columns.RESET_INFOS)


class Mismatch(NamedTuple):
    step: int
    column: str | None
    """None if the environment raised."""
    text: str

    @classmethod
    def of(cls, found: Difference) -> "Mismatch":
        text = f"{found.path} holds {found.stored}, but the environment gave {found.replayed}"
        return cls(found.step, found.path, text)


class Player:
    """Takes an episode's stored actions, and encodes what comes back as the recording did."""

    def __init__(self, setup: RunSetup, view: View, source: Source, trust_code: bool) -> None:
        self._setup, self._view, self._env = setup, view, setup.new_env()
        self._trust_code = trust_code
        self._has_infos = source["recipe"].get("infos", True)
        # Only `collect` has a run's seed. Anyone else's loop may have cut an episode at any step.
        self._cut_anywhere = source.get("seed") is None
        self._cap = None if self._cut_anywhere else setup.cap
        self._encoder = Encoder(setup.chain.given_spaces, _ignore)
        self._filter = BlockFilter(setup.chain, _ignore)
        roots = (columns.OBSERVATIONS, columns.ACTIONS, *_FROM_STEP, columns.INFOS)
        self._paths = paths_under(view.schema, *roots)
        self._step = 0
        self._observation: Any = None
        self._start = Start()
        self._ending: Block = {}
        """The episode columns, as if the episode ended at the latest step."""
        self._restoring = setup.chain.start()
        self._block_steps = min(_MAX_BLOCK_STEPS, view.block_rows(self._paths))
        self._forms = action_forms(setup.chain.action_space, view.schema)

    def play(self, episode: int) -> tuple[Mismatch | None, list[Mismatch]]:
        """The first mismatch in the transitions, and the first in each column of the infos."""
        furthest, row = None, self._view.read_episodes(episode, episode + 1)
        options = own_reset_options(row, self._trust_code)
        for form in self._forms:
            mismatch, infos = self._attempt(self._compare(episode, row, options, form))
            if mismatch is None:
                self._forms.sort(key=lambda each: each is not form)
                return None, infos
            if furthest is None or mismatch.step > furthest.step:
                furthest = mismatch
        return furthest, []

    def _attempt(
        self, comparison: Iterator[list[Difference]]
    ) -> tuple[Mismatch | None, list[Mismatch]]:
        self._step = 0
        infos: dict[str, Mismatch] = {}
        try:
            for found in comparison:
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

    def _compare(
        self, episode: int, row: Block, options: Any, form: ActionForm
    ) -> Iterator[list[Difference]]:
        """The differences in each block of steps, and last those in the episode's columns."""
        view = self._view
        start, length = int(view.offsets[episode]), int(view.lengths[episode])
        # Two, since a filter's state must not see each action twice.
        filters, self._restoring = self._setup.chain.start(), self._setup.chain.start()
        observation, info = self._env.reset(int(row[columns.SEEDS].values[0]), options)
        self._observation, self._start = (
            snapshot(observation),
            Start(reset_info=snapshot_info(info)),
        )

        if not self._setup.chain.actions_restore_exactly:
            first = self._encoder.space_columns(columns.FINAL_OBSERVATIONS, [self._observation])
            seen = self._filter.ends(first, filters)
            stored = view.read_steps(
                start, start + 1, paths_under(view.schema, columns.OBSERVATIONS)
            )
            yield list(differences(stored, {p: seen[columns.final_path(p)] for p in stored}, 1, 0))
            return

        cut_at = length if row[columns.UNFINISHED].values[0] else self._cap
        while (first_step := self._step) < length:
            stop = min(first_step + self._block_steps, length)
            stored = view.read_steps(start + first_step, start + stop, self._paths)
            replayed = self._take(episode, stored, form, filters, cut_at)
            count = self._step - first_step
            stored = rows_of(self._comparable(stored, columns.ACTIONS), slice(count))
            replayed[columns.REWARDS] = rewards_column(
                replayed[columns.REWARDS].values, stored[columns.REWARDS].mask
            )
            yield list(differences(stored, replayed, count, first_step))

        replayed, stored = (
            self._comparable(
                {path: block[path] for path in paths_under(block, *_FROM_EPISODE)},
                columns.MINARI_OPTIONS,
            )
            for block in (self._filter.ends(self._ending, filters), row)
        )
        for path in paths_under(stored, columns.FINAL_OBSERVATIONS):
            if not presence(stored[path])[0]:
                del stored[path], replayed[path]
        yield [
            each._replace(step=0) if each.path.startswith(columns.RESET_INFOS) else each
            for each in differences(stored, replayed, 1, length - 1)
        ]

    def _take(
        self,
        episode: int,
        stored: Block,
        form: ActionForm,
        filters: EpisodeFilters,
        cut_at: int | None,
    ) -> Block:
        """Take the stored actions, or those before the environment ends the episode."""
        space, earlier_steps = self._setup.chain.action_space, self._step
        actions = stored_actions(space, stored)
        steps: list[Any] = []
        for row in range(len(stored[columns.REWARDS].values)):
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
        log = EpisodeLog(episode, self._start, steps, earlier_steps, self._observation, *ends)
        block, self._ending = self._encoder.encode(raw_episodes([log], ended=True))
        return self._comparable(self._filter.steps(block, filters), columns.ACTIONS)

    def _comparable(self, block: Block, *left_out: str) -> Block:
        roots = left_out if self._has_infos else (*left_out, *columns.FREE_ROOTS)
        dropped = paths_under(block, *roots)
        return {path: column for path, column in block.items() if path not in dropped}


def _ignore(topic: str, message: str) -> None:
    """The recording gave these warnings already."""
