"""The plan of a run whose episodes are those of a dataset."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import Notify, RlrecError, UnresumableError
from rlrec.base.plain import to_plain
from rlrec.commands.replay.stored import Checked, Diverged, StoredEpisodes
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import HistoryEntry, Run, Source
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.provenance import canonical
from rlrec.envs.rebuild import Trust, settings_of
from rlrec.options.recipe import NOT_RENDERED, REPLAY_CHANGES, EnvSettings, Recipe
from rlrec.options.run import CollectOptions, ShardNumber
from rlrec.recording.plan import RunPlan
from rlrec.recording.rebuilt import own_reset_options, rebuild
from rlrec.recording.recipe import recipe_to_json
from rlrec.recording.schedule import Assignment, EpisodeQueue, Failure
from rlrec.values.columns import (
    MINARI_OPTIONS,
    NUMBERS,
    RESET_OPTIONS,
    SEEDS,
    SOURCES,
    SPLITS,
    STEP_TASKS,
    TASKS,
    UNFINISHED,
    Block,
    Column,
    paths_under,
)


class Replayed(NamedTuple):
    contents: Contents
    changes: EnvSettings
    """Its wrappers go around the recorded ones, and its frames take the place of theirs."""
    trust: Trust
    history: list[HistoryEntry]


class ReplayPlan(RunPlan):
    """An episode's number in the run is its index in the dataset."""

    policy: StoredEpisodes
    can_be_tried = False  # each of its steps is checked against the dataset

    def __init__(self, replayed: Replayed, options: CollectOptions, notify: Notify) -> None:
        self._replayed, self._view = replayed, replayed.contents.view
        self._stored_seeds, self._sources = (self._view.column(p).values for p in (SEEDS, SOURCES))
        super().__init__(options, notify)

    def _set_up(self) -> None:
        contents, changes, trust, _ = self._replayed
        self.policy, built = StoredEpisodes(contents), dict[str, int]()
        self._setup_of_source, self._recipes = [], []
        for source in contents.manifest.sources:
            own = settings_of(source["recipe"], trust)
            frames = {name: getattr(changes, name) for name in NOT_RENDERED}
            settings = replace(own, **frames, sim_state=own.sim_state or changes.sim_state)
            self._recipes.append(replace(settings, wrappers=(*own.wrappers, *changes.wrappers)))
            key = canonical([to_plain(vars(own)), source["seed"]])
            if key not in built:
                built[key] = len(self.setups)
                checked = (
                    *own.wrappers,
                    functools.partial(Checked, self.policy),
                    *changes.wrappers,
                )
                setup = rebuild(
                    source, replace(settings, wrappers=checked), self.options.filters, self.notify
                )
                setup.is_probed = False  # each step is checked against the dataset
                self.setups.append(setup)
            self._setup_of_source.append(built[key])

    def setup_of(self, number: int) -> int:
        return self._setup_of_source[self._sources[number]]

    def seed_of(self, number: int) -> int:
        return int(self._stored_seeds[number])

    def options_of(self, number: int, setup: int) -> tuple[Any, Any]:
        self.policy.follow(number, self.seed_of(number))
        row = self._view.read_episodes(
            number, number + 1, paths_under(self._view.schema, RESET_OPTIONS, MINARI_OPTIONS)
        )
        options = own_reset_options(row, self._replayed.trust)
        return options, options and to_plain(options)

    def around(self, queue: EpisodeQueue) -> EpisodeQueue:
        return _TryingEachForm(queue, self.policy)

    def _labels(self, numbers: Sequence[int], episodes: Block) -> Block:
        kept = paths_under(self._view.schema, NUMBERS, TASKS, UNFINISHED, SPLITS)
        unknown = Column(np.zeros(len(numbers), np.int64), np.zeros(len(numbers), bool))
        own = self._view.select(np.array(numbers)).read_episodes(0, len(numbers), kept)
        return {NUMBERS: unknown} | own

    def sources(self) -> list[Source]:
        sources = []
        for number, source in enumerate(self._replayed.contents.manifest.sources):
            (built,) = self.setups[self._setup_of_source[number]].sources()
            changed = recipe_to_json(Recipe(**vars(self._recipes[number])))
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
        if STEP_TASKS not in self._view.schema:
            return replace(contents, manifest=manifest)
        stored = replace(self._view, lengths=contents.view.lengths)  # a wrapper may end one early
        tasks = Added(
            stored.schema[STEP_TASKS],
            lambda start, stop: stored.read_steps(start, stop, [STEP_TASKS])[STEP_TASKS],
        )
        view = with_columns(contents.view, {STEP_TASKS: tasks})
        return replace(contents, view=view, manifest=manifest)


class _TryingEachForm:
    """Runs an episode that diverges again, in each other dtype that its actions may have had."""

    def __init__(self, inner: EpisodeQueue, stored: StoredEpisodes) -> None:
        self._inner, self._stored = inner, stored
        self._assignment: Assignment | None = None
        self._failures: list[Failure] = []

    @property
    def done(self) -> bool:
        return self._inner.done

    def take(self) -> Assignment | None:
        if not self._failures:
            self._assignment = self._inner.take()
        return self._assignment

    def finished(self, number: int, steps: int, unfinished: bool) -> None:
        self._failures = []
        self._inner.finished(number, steps, unfinished)

    def failed(self, failure: Failure) -> None:
        forms = self._stored.forms
        self._stored.is_following = False
        self._failures.append(failure)
        if isinstance(failure.cause, Diverged) and len(self._failures) < len(forms):
            forms.append(forms.pop(0))
            return
        episode, seed, step, error, cause, _ = max(self._failures, key=lambda each: each.step)
        if not isinstance(cause, Diverged):
            raise RlrecError(
                f"Episode {episode} (seed {seed}) cannot be replayed: {error}."
            ) from cause
        raise UnresumableError(
            f"Episode {episode} (seed {seed}) diverges at step {step}: {cause}. Leave out a "
            "wrapper that changes what happens, or use the package versions of the recording. If "
            "the policy changed the environment other than by its actions, as with "
            "env.set_goal(...), no replay can follow it."
        )
