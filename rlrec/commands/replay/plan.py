"""How `replay` runs the stored episodes, checks each step, and stores the result."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import Notify, RlrecError, UnresumableError
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.journal.segment import Segment
from rlrec.datasets.manifest import HistoryEntry, Run, Source, recipe_of_source
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.provenance import transformed
from rlrec.datasets.trims import stored_cuts, trimmed
from rlrec.datasets.view import View
from rlrec.envs.rebuild import Trust, settings_of
from rlrec.options.recipe import NOT_RENDERED, REPLAY_CHANGES, EnvSettings, Recipe
from rlrec.options.run import CollectOptions, ShardNumber
from rlrec.options.stored import recipe_to_json
from rlrec.recording.reruns.comparison import Diverged
from rlrec.recording.reruns.loop import RerunLoop
from rlrec.recording.reruns.plan import RerunPlan
from rlrec.recording.reruns.stored_episode import StoredEpisode
from rlrec.recording.schedule import EpisodeQueue, Failure
from rlrec.values.columns import (
    ACTIONS,
    FINAL_VALUES,
    LENGTHS,
    LOG_PROBS,
    NUMBERS,
    OUTPUT_ROOTS,
    REWARDS,
    SOURCES,
    SPLITS,
    STEP_TASKS,
    TASKS,
    TRIMS,
    UNFINISHED,
    Block,
    Column,
    paths_under,
    rows_of,
    under_mask,
)
from rlrec.values.types import Env, ResetOptions, ResetResult, StepResult, Value, Wrapper
from rlrec.writing.filtering import shift_log_probs, with_labels_mapped
from rlrec.writing.segmenter import Labeller, Segmenter


class _CheckAgainstStored(Wrapper):
    """A wrapper that raises `Diverged` when the environment departs from the stored episode.

    It goes inside the wrappers that a replay adds, and so also sees the steps of a lead-in.
    """

    def __init__(self, plan: RerunPlan, env: Env) -> None:
        super().__init__(env)
        self._plan, self._step = plan, 0
        self._stored: StoredEpisode | None = None

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        observation, info = self.env.reset(seed=seed, options=options)
        plan, self._stored = self._plan, None
        # Other resets come from rlrec's own checks, or from a wrapper that renders a first frame.
        if (episode := plan.starting) is not None and seed == plan.seed_of(episode):
            source, self._step = plan.recorded[plan.setup_of(episode)], -plan.lead_in_steps
            self._stored = StoredEpisode(plan.contents, source, episode, plan.reading)
            if not self._step:
                self._stored.check_start(observation)
        return observation, info

    def step(self, action: Value) -> StepResult:
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        step, self._step = self._step, self._step + 1
        if self._stored and step == -1:
            self._stored.check_start(observation)
        elif self._stored and 0 <= step < self._stored.length:
            self._stored.check_step(step, result)
            truncated = self._stored.checked_truncation(step, truncated)
        return observation, reward, terminated, truncated, info


class Replayed(NamedTuple):
    """The dataset to replay, and all that the replay changes about it."""

    contents: Contents
    changes: EnvSettings
    """The settings to add.

    Their wrappers go around the recorded ones, and their rendering replaces the recorded one.
    """
    trust: Trust
    history: list[HistoryEntry]


class ReplayPlan(RerunPlan):
    """The plan of a run that records stored episodes again, in changed environments.

    A source is the manifest's entry for one environment and policy, and a setup is the environment
    that is rebuilt for it.
    """

    def __init__(self, replayed: Replayed, options: CollectOptions, notify: Notify) -> None:
        self._replayed, self.loop = replayed, functools.partial(RerunLoop, self)
        super().__init__(replayed.contents, replayed.trust, notify, options)

    def _set_up(self) -> None:
        super()._set_up()
        self._check_actions_restorable()

    def changed(self, recorded: EnvSettings) -> EnvSettings:
        """Returns an environment's recorded settings with the replay's changes applied."""
        changes = self._replayed.changes
        frames = {name: getattr(changes, name) for name in NOT_RENDERED}
        sim_state, wrappers = (
            recorded.sim_state or changes.sim_state,
            recorded.wrappers + changes.wrappers,
        )
        return replace(recorded, **frames, sim_state=sim_state, wrappers=wrappers)

    def settings_for(self, source: Source) -> EnvSettings:
        """Returns a source's settings for the replay, with a wrapper that checks each step.

        That wrapper goes inside the new ones. A batched simulator gets none, unless it is played
        one episode at a time, to be drawn.
        """
        settings, recorded = super().settings_for(source), recipe_of_source(source)
        if recorded.vector and not settings.renders:
            return settings
        recorded_count = len(recorded.wrappers)
        inner, outer = settings.wrappers[:recorded_count], settings.wrappers[recorded_count:]
        return replace(
            settings, wrappers=(*inner, functools.partial(_CheckAgainstStored, self), *outer)
        )

    def is_as_recorded(self, setup: int) -> bool:
        """Returns whether an environment is unchanged, which only a batched simulator must be.

        Its steps are then compared by the replay's loop, and not by `_CheckAgainstStored`.
        """
        return self.setups[setup].recipe.vector

    def _check_actions_restorable(self) -> None:
        """Raises if a filter changed the stored actions in a way that cannot be undone exactly."""
        for chain in map(self.recorded_chain, range(len(self.setups))):
            if not chain.actions_restore_exactly:
                specs = listed([link.spec for link in chain.changing(ACTIONS)])
                raise RlrecError(f"The filters {specs} cannot give back the actions for a replay.")

    def around(self, queue: EpisodeQueue) -> EpisodeQueue:
        """Wraps the queue of episodes so that the replay stops at the first one that fails."""
        return _StoppingAtAFailure(queue)

    def segmenter(self, scratch: str, emit: Callable[[Segment], None]) -> Segmenter:
        """Returns the stage that filters replayed steps and passes whole episodes to `emit`.

        It also copies in what a replay cannot produce: the stored policy outputs, tasks and splits.
        """
        return _WithStoredOutputs(self, scratch, emit, self._labels)

    def _labels(self, numbers: Sequence[int], episodes: Block) -> Block:
        """Returns the stored numbers, tasks, `unfinished` flags, splits and trims of episodes."""
        kept = paths_under(self.view.schema, NUMBERS, TASKS, UNFINISHED, SPLITS, TRIMS)
        unknown = Column(np.zeros(len(numbers), np.int64), np.zeros(len(numbers), bool))
        with self.reading:
            own = self.view.select(np.array(numbers)).read_episodes(0, len(numbers), kept)
        return {NUMBERS: unknown} | own

    def sources(self) -> list[Source]:
        """Returns the input's sources, updated for the replay's settings, filters and versions."""
        sources = []
        for number, source in enumerate(self._replayed.contents.manifest.sources):
            (built,) = self.setups[self._setup_of_source[number]].sources()
            settings = self.changed(settings_of(source["recipe"], self.trust))
            changed = recipe_to_json(Recipe(**vars(settings)))
            recipe = {
                k: v
                for k, v in source["recipe"].items()
                if k not in (*REPLAY_CHANGES, "filters", "infos")
            }
            recipe |= {name: changed[name] for name in REPLAY_CHANGES if name in changed}
            if self.chain.settings:
                recipe["filters"] = self.chain.settings
            new = source | {"recipe": recipe, "versions": source["versions"] | built["versions"]}
            new["env_hashes"], new["filter_hashes"] = (
                built["env_hashes"],
                self.chain.user_file_hashes,
            )
            if files := source.get("files", {}) | built.get("files", {}):
                new["files"] = files
            new.pop("minari_specs", None)
            new.pop("transformed", None)
            new.pop("later_filters", None)
            new.pop("fps", None)
            if "fps" in built:
                new["fps"] = built["fps"]
            sources.append(new)
        return sources

    def run(self, shard: ShardNumber | None = None) -> Run:
        """Describes the run with its input's digest and fingerprint, which a resume compares."""
        contents, _, _, history = self._replayed
        return super().run() | {"replays": contents.digest, "input": history[-1]["fingerprint"]}

    def finished(self, contents: Contents) -> Contents:
        """Returns the replayed dataset with its history, and with the input's tasks and trims."""
        manifest, view = (
            replace(contents.manifest, run=None, history=self._replayed.history),
            contents.view,
        )
        if STEP_TASKS in self.view.schema:
            stored = replace(self.view, lengths=view.lengths)  # a wrapper may end one early
            tasks = Added(
                stored.schema[STEP_TASKS],
                lambda start, stop: stored.read_steps(start, stop, [STEP_TASKS])[STEP_TASKS],
            )
            view = with_columns(view, {STEP_TASKS: tasks})
        contents = replace(contents, view=view, manifest=manifest)
        if (cuts := stored_cuts(self.stored.view)) is None:
            return contents
        if (is_short := view.lengths <= cuts.starts).any():
            raise UnresumableError(
                f"Episode {is_short.argmax()} now ends before the step at which it was trimmed to "
                "start. Leave out the wrapper that ends it."
            )
        return trimmed(contents, cuts.within(view.lengths))


class _WithStoredOutputs(Segmenter):
    """Passes replayed episodes on to be stored, with the input's policy outputs and sources.

    `numbers` are the episodes' indices in the input. A long episode comes in several calls, of
    which only the last has `episodes`, the episode columns.
    """

    def __init__(
        self, plan: ReplayPlan, scratch: str, emit: Callable[[Segment], None], label: Labeller
    ) -> None:
        super().__init__(plan.chain, plan.notify, scratch, emit, label)
        self._plan, self._earlier_steps = plan, Counter[int]()

    def add(self, numbers: Sequence[int], steps: Block, episodes: Block) -> None:
        """Passes replayed steps on, with the stored policy outputs in place of the replay's own."""
        setups = np.array(list(map(self._plan.setup_of, numbers)))
        if len(set(setups)) > 1:  # each environment has its own filters to undo
            for setup in np.unique(setups):
                is_of_setup = setups == setup
                own_steps = rows_of(steps, is_of_setup.repeat(episodes[LENGTHS].values))
                self.add(
                    np.compress(is_of_setup, numbers).tolist(),
                    own_steps,
                    rows_of(episodes, is_of_setup),
                )
            return
        stored = self._plan.view.select(np.array(numbers))
        earlier, rows = self._earlier_steps.pop(numbers[0], 0), len(steps[REWARDS].values)
        lengths = episodes[LENGTHS].values if episodes else np.array([earlier + rows])
        with self._plan.reading:
            paths = paths_under(stored.schema, *OUTPUT_ROOTS)
            outputs = replace(stored, lengths=lengths).read_steps(earlier, earlier + rows, paths)
            if episodes:
                episodes = self._with_stored_columns(episodes, stored)
        if not episodes:
            self._earlier_steps[numbers[0]] = earlier + rows
        replayed_outputs = paths_under(steps, *OUTPUT_ROOTS)
        steps = {
            path: each for path, each in steps.items() if path not in replayed_outputs
        } | outputs
        # Undo `scale-actions`, so that densities and labels are those of the environment's actions.
        chain = self._plan.recorded_chain(setups[0])
        if not transformed(self._plan.recorded[setups[0]], LOG_PROBS):
            shift_log_probs(steps, chain, sign=-1)
        if ACTIONS in chain.changes and not chain.agents:
            restore = chain.start().restore_actions
            steps = with_labels_mapped(steps, restore, chain.action_space, chain.given_spaces[1])
        super().add(numbers, steps, episodes)

    def _with_stored_columns(self, episodes: Block, stored: View) -> Block:
        """Adds the stored source and final value to the columns of replayed episodes."""
        own = stored.read_episodes(
            0, len(stored), paths_under(stored.schema, SOURCES, FINAL_VALUES)
        )
        if FINAL_VALUES in own:  # the value does not apply if a new wrapper ended the episode early
            is_whole = episodes[LENGTHS].values == stored.lengths
            own[FINAL_VALUES] = under_mask(own[FINAL_VALUES], is_whole)
        # A run treats an unfinished episode as cut by --steps. `_labels` restores the stored flag.
        return episodes | own | {UNFINISHED: Column(np.zeros(len(stored), bool))}

    def discard(self, number: int) -> None:
        self._earlier_steps.pop(number, None)
        super().discard(number)


class _StoppingAtAFailure:
    """An episode queue that raises at the first failure, since a replay must not skip any."""

    def __init__(self, inner: EpisodeQueue) -> None:
        self._inner, self.take, self.finished = inner, inner.take, inner.finished

    @property
    def done(self) -> bool:
        return self._inner.done

    def failed(self, failure: Failure) -> None:
        episode, cause = f"Episode {failure.episode} (seed {failure.seed})", failure.cause
        if not isinstance(cause, Diverged):
            raise RlrecError(f"{episode} cannot be replayed: {failure.error}.") from cause
        raise UnresumableError(
            f"{episode} diverges at step {failure.step}: {cause}. Leave out a wrapper that changes "
            "what happens, or use the package versions of the recording. If the policy changed the "
            "environment other than by its actions, as with env.set_goal(...), no replay can "
            "follow it."
        )
