"""The plan of `replay`: stored episodes, recorded again with other settings."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import Notify, RlrecError, UnresumableError
from rlrec.base.wording import listed
from rlrec.commands.replay.checked import Checked
from rlrec.datasets.contents import Contents
from rlrec.datasets.journal.segment import Segment
from rlrec.datasets.manifest import HistoryEntry, Run, Source
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.provenance import transformed
from rlrec.datasets.view import View
from rlrec.envs.rebuild import Trust, settings_of
from rlrec.options.recipe import NOT_RENDERED, REPLAY_CHANGES, EnvSettings, Recipe
from rlrec.options.run import CollectOptions, ShardNumber
from rlrec.options.stored import recipe_to_json
from rlrec.recording.reruns.comparison import Diverged
from rlrec.recording.reruns.loop import RerunLoop
from rlrec.recording.reruns.plan import RerunPlan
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
    UNFINISHED,
    Block,
    Column,
    paths_under,
    rows_of,
    under_mask,
)
from rlrec.writing.filtering import shift_log_probs
from rlrec.writing.segmenter import Labeller, Segmenter


class Replayed(NamedTuple):
    contents: Contents
    changes: EnvSettings
    """Its wrappers go around the recorded ones, and its frames take the place of theirs."""
    trust: Trust
    history: list[HistoryEntry]


class ReplayPlan(RerunPlan):
    """Runs the stored episodes in environments with the changes, and keeps them."""

    def __init__(self, replayed: Replayed, options: CollectOptions, notify: Notify) -> None:
        self._replayed, self.loop = replayed, functools.partial(RerunLoop, self)
        super().__init__(replayed.contents, replayed.trust, notify, options)

    def _set_up(self) -> None:
        super()._set_up()
        self._check_actions_come_back()

    def _changed_settings(self, source: Source) -> EnvSettings:
        own, changes = settings_of(source["recipe"], self.trust), self._replayed.changes
        frames = {name: getattr(changes, name) for name in NOT_RENDERED}
        sim_state, wrappers = own.sim_state or changes.sim_state, own.wrappers + changes.wrappers
        return replace(own, **frames, sim_state=sim_state, wrappers=wrappers)

    def settings_for(self, source: Source) -> EnvSettings:
        settings, own = self._changed_settings(source), len(source["recipe"].get("wrappers", ()))
        if source["recipe"].get("vector"):
            return settings
        inner, outer = settings.wrappers[:own], settings.wrappers[own:]
        return replace(settings, wrappers=(*inner, functools.partial(Checked, self), *outer))

    def is_as_recorded(self, setup: int) -> bool:
        return self.setups[setup].recipe.vector

    def _check_actions_come_back(self) -> None:
        for chain in map(self.recorded_chain, range(len(self.setups))):
            if not chain.actions_restore_exactly:
                specs = listed([link.spec for link in chain.changing(ACTIONS)])
                raise RlrecError(f"The filters {specs} cannot give back the actions for a replay.")

    def around(self, queue: EpisodeQueue) -> EpisodeQueue:
        return _StoppingAtAFailure(queue)

    def segmenter(self, scratch: str, emit: Callable[[Segment], None]) -> Segmenter:
        return _WithStoredOutputs(self, scratch, emit, self._labels)

    def _labels(self, numbers: Sequence[int], episodes: Block) -> Block:
        kept = paths_under(self.view.schema, NUMBERS, TASKS, UNFINISHED, SPLITS)
        unknown = Column(np.zeros(len(numbers), np.int64), np.zeros(len(numbers), bool))
        with self.reading:
            own = self.view.select(np.array(numbers)).read_episodes(0, len(numbers), kept)
        return {NUMBERS: unknown} | own

    def sources(self) -> list[Source]:
        sources = []
        for number, source in enumerate(self._replayed.contents.manifest.sources):
            (built,) = self.setups[self._setup_of_source[number]].sources()
            changed = recipe_to_json(Recipe(**vars(self._changed_settings(source))))
            recipe = {
                k: v
                for k, v in source["recipe"].items()
                if k not in (*REPLAY_CHANGES, "filters", "infos")
            }
            recipe |= {name: changed[name] for name in REPLAY_CHANGES if name in changed}
            recipe |= {"filters": self.chain.settings} if self.chain.settings else {}
            new = source | {"recipe": recipe, "versions": source["versions"] | built["versions"]}
            new["env_hashes"], new["filter_hashes"] = built["env_hashes"], self.chain.hashes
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
        contents, _, _, history = self._replayed
        return super().run() | {"replays": contents.digest, "input": history[-1]["fingerprint"]}

    def finished(self, contents: Contents) -> Contents:
        manifest = replace(contents.manifest, run=None, history=self._replayed.history)
        if STEP_TASKS not in self.view.schema:
            return replace(contents, manifest=manifest)
        stored = replace(self.view, lengths=contents.view.lengths)  # a wrapper may end one early
        tasks = Added(
            stored.schema[STEP_TASKS],
            lambda start, stop: stored.read_steps(start, stop, [STEP_TASKS])[STEP_TASKS],
        )
        view = with_columns(contents.view, {STEP_TASKS: tasks})
        return replace(contents, view=view, manifest=manifest)


class _WithStoredOutputs(Segmenter):
    """Gives the steps of a replay the source and the policy's outputs that were stored for them."""

    def __init__(
        self, plan: ReplayPlan, scratch: str, emit: Callable[[Segment], None], label: Labeller
    ) -> None:
        super().__init__(plan.chain, plan.notify, scratch, emit, label)
        self._plan, self._earlier_steps = plan, Counter[int]()

    def add(self, numbers: Sequence[int], steps: Block, episodes: Block) -> None:
        setups = np.array(list(map(self._plan.setup_of, numbers)))
        if len(alike := np.unique(setups)) > 1:  # each has its own filters to undo
            for own in (setups == each for each in alike):
                own_steps = rows_of(steps, own.repeat(episodes[LENGTHS].values))
                self.add(np.compress(own, numbers).tolist(), own_steps, rows_of(episodes, own))
            return
        stored = self._plan.view.select(np.array(numbers))
        earlier, rows = self._earlier_steps.pop(numbers[0], 0), len(steps[REWARDS].values)
        lengths = episodes[LENGTHS].values if episodes else np.array([earlier + rows])
        with self._plan.reading:
            paths = paths_under(stored.schema, *OUTPUT_ROOTS)
            outputs = replace(stored, lengths=lengths).read_steps(earlier, earlier + rows, paths)
            if episodes:
                episodes = self._with_stored_ends(episodes, stored)
        if not episodes:
            self._earlier_steps[numbers[0]] = earlier + rows
        own_outputs = paths_under(steps, *OUTPUT_ROOTS)
        steps = {path: each for path, each in steps.items() if path not in own_outputs} | outputs
        if not transformed(self._plan.recorded[setups[0]], LOG_PROBS):
            # The density is to be that of the action that the environment takes.
            shift_log_probs(steps, self._plan.recorded_chain(setups[0]), sign=-1)
        super().add(numbers, steps, episodes)

    def _with_stored_ends(self, episodes: Block, stored: View) -> Block:
        own = stored.read_episodes(
            0, len(stored), paths_under(stored.schema, SOURCES, FINAL_VALUES)
        )
        if FINAL_VALUES in own:  # unless a wrapper has ended the episode early
            is_whole = episodes[LENGTHS].values == stored.lengths
            own[FINAL_VALUES] = under_mask(own[FINAL_VALUES], is_whole)
        # The run must not take the stored length for a budget. A label brings the stored flag back.
        return episodes | own | {UNFINISHED: Column(np.zeros(len(stored), bool))}

    def discard(self, number: int) -> None:
        self._earlier_steps.pop(number, None)
        super().discard(number)


class _StoppingAtAFailure:
    """A queue for a replay, which cannot skip an episode."""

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
