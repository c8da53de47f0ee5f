"""The plan of a run whose episodes are those of a dataset."""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from rlrec.base.errors import Notify
from rlrec.base.plain import to_plain
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import Source, build_seed_of, recipe_of_source
from rlrec.datasets.provenance import canonical, specs_changing
from rlrec.datasets.trims import untrimmed
from rlrec.envs.rebuild import Trust, one_at_a_time, settings_of, trusted_settings
from rlrec.filters.chain import FilterChain
from rlrec.options.recipe import EnvSettings, Recipe
from rlrec.options.run import CollectOptions
from rlrec.options.stored import recipe_from_json
from rlrec.recording.plan import RunPlan
from rlrec.recording.reruns.actions import StoredActions
from rlrec.recording.reruns.options import StoredOptions
from rlrec.recording.schedule import NO_LIMIT, Assignment, LaterInUnit
from rlrec.recording.setup import RunSetup
from rlrec.recording.starts import EpisodeOptions
from rlrec.values.columns import (
    ACTIONS,
    LEAD_IN_OPTION,
    SEEDS,
    SOURCES,
)
from rlrec.values.types import Value

_STEPS_AT_ONCE = 4096


def environment_of(source: Source) -> str:
    """Returns a key that is equal for sources whose episodes ran in the same environment."""
    return canonical(
        list(map(source.get, ("recipe", "seed", "transformed", "starts_together", "starts")))
    )


class RerunPlan(RunPlan):
    """The plan for running a dataset's episodes again, with their stored seeds and reset options.

    An episode's number is its index in the dataset. A source is an environment with a policy, as
    the manifest lists it, and each of `setups` is one distinct environment, built again. They are
    built by the code that records, so seeding and time limits work as they did in the recording.
    """

    policy: StoredActions
    can_be_tried = False  # each of its steps is checked against the dataset
    batch_size = 1
    units = None

    def __init__(
        self,
        contents: Contents,
        trust: Trust,
        notify: Notify,
        options: CollectOptions | None = None,
    ) -> None:
        self.stored, self.contents = contents, untrimmed(contents)
        """The episodes as they are stored, and as they must be run: each from its reset on."""
        self.trust, self.view = trust, self.contents.view
        self.reading = threading.RLock()
        """A lock on the view, which the step loop and the packing thread both read."""
        self.seeds, self._sources = (self.view.column(path).values for path in (SEEDS, SOURCES))
        self._options = StoredOptions(self.view, trust)
        self.starting: int | None = None
        """The number of the episode that was reset last, or is about to be."""
        self.lead_in_steps = 0
        """How many steps that episode's reset takes, to get to a start in the middle of another."""
        env = recipe_of_source(contents.manifest.sources[self._sources[0]]).env
        super().__init__(options or CollectOptions(env=env, episodes=len(self.view)), notify)

    def _set_up(self) -> None:
        """Builds one setup for each distinct environment among the dataset's sources."""
        self._chains: dict[int, FilterChain] = {}
        self.policy = StoredActions(
            self.contents, self.reading, lambda number: self.recorded_chain(self.setup_of(number))
        )
        built: dict[str, int] = {}
        self._setup_of_source: dict[int, int] = {}
        self.recorded: list[Source] = []
        """For each setup, a source that ran in it."""
        for number in np.unique(self._sources).tolist():
            source = self.contents.manifest.sources[number]
            if (key := environment_of(source)) not in built:
                built[key] = len(self.setups)
                self.recorded.append(source)
                self.setups.append(self._rebuild_setup(source))
            self._setup_of_source[number] = built[key]

    def _rebuild_setup(self, source: Source) -> RunSetup:
        """Builds a source's environment again, with a stand-in policy that never acts."""
        stored = recipe_of_source(source)
        settings = self.settings_for(source)
        recipe = Recipe(
            **vars(settings),
            policy=(_never_acts,),
            filters=self.options.filters,
            seed=build_seed_of(source) or 0,
            vector=(is_batched := stored.vector and not settings.renders),
            autoreset_mode=stored.autoreset_mode if is_batched else None,
            device=stored.replay_device,
        )
        if recipe.vector:
            from rlrec.recording.vector.setup import VectorSetup

            setup: RunSetup = VectorSetup(recipe, stored.lanes, self.notify)
        else:
            setup = RunSetup(recipe, self.notify)
        setup.has_cap = source.get("seed") is not None  # only `collect` adds a step limit
        setup.starts_together = source.get("starts_together", False)
        return setup

    def settings_for(self, source: Source) -> EnvSettings:
        """Returns the settings that make a source's environment, with any frames to draw."""
        settings = self.changed(settings_of(source["recipe"], self.trust))
        stored = recipe_of_source(source)
        return one_at_a_time(settings, stored) if stored.vector and settings.renders else settings

    def changed(self, recorded: EnvSettings) -> EnvSettings:
        """Returns an environment's recorded settings. A subclass can add to them."""
        return recorded

    def recorded_filters(self, setup: int) -> list[str]:
        """Returns the filters that a setup was recorded with. Raises if one is not trusted."""
        return list(
            recipe_from_json(trusted_settings(self.recorded[setup]["recipe"], self.trust)).filters
        )

    def recorded_chain(self, setup: int) -> FilterChain:
        """Returns a setup's recorded filters: only those on actions if its environment changed."""
        if setup not in self._chains:
            specs = self.recorded_filters(setup)
            if not self.is_as_recorded(setup):
                specs = specs_changing(specs, ACTIONS)
            self._chains[setup] = FilterChain(specs, *self.setups[setup].chain.given_spaces)
        return self._chains[setup]

    def is_as_recorded(self, setup: int) -> bool:
        """Returns whether a setup's environment gives what it gave when it was recorded."""
        return True

    def setup_of(self, number: int) -> int:
        return self._setup_of_source[self._sources.item(number)]

    def seed_of(self, number: int) -> int:
        return int(self.seeds.item(number))

    def has_own_options(self, episodes: np.ndarray) -> bool:
        """Returns whether any of these episodes has stored reset options."""
        return any(self._options.texts[episodes])

    def options_of(self, number: int, setup: int) -> EpisodeOptions:
        """Returns an episode's stored reset options, and notes that it is about to start."""
        with self.reading:
            options, branch = self._options.of(number), self._options.branch_of(number)
        stored, legs = options and to_plain(options), branch.lead_in if branch else ()
        self.starting, self.lead_in_steps = number, sum(len(leg["actions"]) for leg in legs)
        if branch:
            options = dict(options or self.setups[setup].recipe.reset_options)
            options[LEAD_IN_OPTION] = legs
        return EpisodeOptions(options, stored, branch)

    @functools.cached_property
    def _units(self) -> dict[int, list[int]]:
        """For each episode of a vector environment, the stored episodes that ran in its block."""
        units, seen = defaultdict(list), Counter[tuple[int, int]]()
        batched = [
            s for s, setup in self._setup_of_source.items() if self.setups[setup].recipe.vector
        ]
        sizes = {
            setup: self.setups[setup].rounds * self.setups[setup].batch_size(None)
            for setup in map(self._setup_of_source.__getitem__, batched)
        }
        for number in np.flatnonzero(np.isin(self._sources, batched)).tolist():
            setup, seed = self.setup_of(number), self.seed_of(number)
            seen[setup, seed] += 1  # a dataset can hold an episode twice
            units[setup, seed // sizes[setup], seen[setup, seed]].append(number)
        return {number: unit for unit in units.values() for number in unit}

    @property
    def later_in_unit(self) -> LaterInUnit:
        """A function that lists the later stored episodes that must run with a given one."""
        return lambda number, until: [n for n in self._units.get(number, ()) if n > number]

    def backwards(self) -> Iterator[Assignment]:
        """Yields all episodes in groups from last to first, so each has another predecessor."""
        if self._units:
            units = {unit[0]: unit for unit in self._units.values()}
            yield from (Assignment(0, NO_LIMIT).only(unit) for unit in reversed(units.values()))
            return
        # The first group is one episode, which finds out the dtype of the actions.
        stop, count = len(self.view), 1
        while stop:
            first, *others = reversed(range(max(0, stop - count), stop))
            yield Assignment(first, NO_LIMIT, others=others)
            stop -= 1 + len(others)
            earliest = self.view.offsets.searchsorted(self.view.offsets[stop] - _STEPS_AT_ONCE)
            count = max(1, stop - int(earliest))


def _never_acts(observation: Value) -> None:
    """A policy for the recipe of a rerun. It is never called, since the actions are stored.

    Because it counts as the user's code, the global generators are seeded for each episode.
    """
