"""The plan of a run: its built sources, and which source, seed and options each episode gets."""

import bisect
import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from rlrec.base.devices import CPU
from rlrec.base.errors import Notify, RlrecError, suggest
from rlrec.base.generators import seed_globals
from rlrec.base.loading import load_function, name_of
from rlrec.base.plain import to_plain
from rlrec.base.private_paths import as_stored
from rlrec.base.types import Spec
from rlrec.datasets.contents import Contents
from rlrec.datasets.journal.segment import Segment
from rlrec.datasets.journal.series import first_of_search
from rlrec.datasets.manifest import Manifest, Run, Shard, Source, Spaces, stored_spaces
from rlrec.envs.batched.making import default_num_envs, names_a_functional_env
from rlrec.envs.batched.named import family_of
from rlrec.envs.batched.simulator import ROUNDS_IN_A_ROW
from rlrec.envs.functional.interface import IsFunctional
from rlrec.envs.rebuild import refuse_hidden
from rlrec.envs.traits import running_statistics
from rlrec.filters.chain import FilterChain
from rlrec.options.recipe import Recipe
from rlrec.options.run import CollectOptions, ShardNumber
from rlrec.options.stored import recipe_to_json
from rlrec.policies.mixture import MixturePolicy, WeightedMixture, whole_shares
from rlrec.policies.policy import Policy
from rlrec.recording.branches import Branches, StartingPoints, starting_points
from rlrec.recording.loop import Loop
from rlrec.recording.schedule import EpisodeQueue, LaterInUnit
from rlrec.recording.seeds import Seeds
from rlrec.recording.setup import RunSetup
from rlrec.recording.starts import NO_OPTIONS, EpisodeOptions, storable_options
from rlrec.recording.units import Dealing, Units
from rlrec.values.columns import NUMBERS, SOURCES, Block, Column
from rlrec.values.numbers import show
from rlrec.values.space_difference import pair_difference, with_widest_bounds
from rlrec.values.types import ResetOptions, Space
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter

_OFFERED = ("number", "rng")


class RunPlan:
    """The built environments and policies of a run, and what each episode number runs with.

    A source is an environment with a policy, as the manifest lists it. Each of `setups` holds a
    built environment and its policy. The plan gives each episode number a setup, a seed and reset
    options, and a subclass can choose those another way. It closes the environments on exit.
    """

    policy: Policy
    setup_class = RunSetup
    can_be_tried = True
    """Whether a `Trial` or a `RepeatProbe` may run episodes that are not recorded."""
    loop: Callable[[Encoder, Segmenter], Loop] | None = None
    """A function that makes the plan's step loop, or None to let the driver choose one."""

    def __init__(self, options: CollectOptions, notify: Notify) -> None:
        self.options, self.notify = options, notify
        self.report_steps: Callable[[int], None] = lambda steps: None
        """Called now and then with the number of steps that the episodes under way have taken."""
        self.tally: Callable[[], tuple[int, int]] = lambda: (0, 0)
        """Returns how many episodes, or with --steps how many steps, the run has and needs."""
        self.commit: Callable[[], None] = lambda: None
        """Returns once the episodes that the loop has flushed would survive a kill."""
        self._seeds = Seeds(options.seed)
        self.first_source = 0
        """The manifest's index of the plan's first source. It is above 0 after --allow-changes."""

        self.setups: list[RunSetup] = []
        self._starts: dict[tuple[Spec, Spec], StartingPoints] = {}
        self.idle: dict[int, list[Any]] = defaultdict(list)
        """For each setup, the slots or the lanes of the step loop that are between episodes.

        They outlast a loop, so that a run records in the very environments that it has tried.
        """
        try:
            try:
                self._set_up()
            except IsFunctional:  # the user's own JAX simulator needs no --vector
                self.close()
                self.options, self.setups = replace(options, vector=True), []
                self._set_up()
            spaces = self._shared_spaces()
            first = self.setups[0]
            self.chain = (
                FilterChain(options.filters, *spaces) if len(self.setups) > 1 else first.chain
            )
            scripts = (each.recipe.reset_options_from for each in self.setups)
            self._option_scripts = [each and _options_script(each) for each in scripts]
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.idle.clear()
        for setup in self.setups:
            setup.close()
        for points in self._starts.values():
            points.contents.view.release()

    def _set_up(self) -> None:
        """Builds each source's setup, and decides how the episodes are shared among them."""
        planned, self._starts = self.options.planned_sources, starting_points(self.options)
        for number, source in enumerate(planned):
            try:
                self.setups.append(self._build(source.recipe))
            except RlrecError as error:
                if len(planned) > 1:
                    error.add_note(f"(Source {number}.)")
                raise
        takes_turns = bool(self.options.quotas)
        shares = whole_shares([1 if takes_turns else each.weight for each in planned])
        if isinstance(mixture := self.setups[0].policy, WeightedMixture) and (
            apart := self.setups[0].for_each_policy()
        ):
            self.setups, shares = apart, mixture.shares
        self._dealing = Dealing(shares, takes_turns)
        policies = [setup.policy for setup in self.setups]
        self.policy = MixturePolicy(policies, self.setup_of) if len(policies) > 1 else policies[0]

    def _build(self, recipe: Recipe) -> RunSetup:
        """Builds a recipe's setup. Vector environments must all have the first one's size."""
        refuse_hidden(recipe_to_json(recipe))  # as in the recipe that a dataset gives
        models = self.setups[0].task.models if self.setups else None
        if not recipe.vector:
            points = self._starts.get((recipe.start_from, recipe.start_step))
            branches = Branches(points, recipe) if points else None
            return self.setup_class(recipe, self.notify, models, branches)
        from rlrec.recording.vector.setup import VectorSetup

        recipes = (self._on_its_device(each.recipe) for each in self.options.planned_sources)
        defaults = (default_num_envs(each.env, each.device) for each in recipes)
        lanes = self.options.num_envs or min(defaults)
        if self.setups:
            lanes = self.setups[0].batch_size(None)
        setup = VectorSetup(self._on_its_device(recipe), lanes, self.notify, models)
        if self.setups and setup.lanes != lanes:
            setup.close()
            raise RlrecError(
                f"{setup.task.name} has {setup.lanes:,} environments, and source 0 has {lanes:,}. "
                "Let each factory make as many as its argument num_envs says."
            )
        return setup

    def _on_its_device(self, recipe: Recipe) -> Recipe:
        """Returns a recipe whose simulator does not take a GPU that Ray's workers would lack."""
        if self.options.ray and (family_of(recipe.env) or names_a_functional_env(recipe.env)):
            return replace(recipe, device=CPU)
        return recipe

    def _shared_spaces(self) -> tuple[Space, Space]:
        """Returns spaces that contain every source's. Raises unless only the bounds differ."""
        first, *others = ((each.observation_space, each.action_space) for each in self.setups)
        shared = first
        for number, other in enumerate(others, 1):
            if found := pair_difference(first, other, bounds=False):
                what, there, here = found
                raise RlrecError(
                    f"The spaces differ: {what} is {there} in source 0, but {here} in source "
                    f"{number}. A dataset has one set of spaces: record them apart, or make them "
                    "alike with wrappers."
                )
            shared = (
                with_widest_bounds(shared[0], other[0]),
                with_widest_bounds(shared[1], other[1]),
            )
        return shared

    def setup_of(self, number: int) -> int:
        """Returns the index in `setups` of the setup that runs episode `number`."""
        return self._dealing.place_of(number)[0]

    def name_of(self, source: int) -> str:
        """Returns how a message names a source at the start of a sentence."""
        if len(self.setups) > 1:
            return f"Source {source}, {self.setups[source - self.first_source].task.name},"
        return self.setups[0].task.name

    def seed_of(self, number: int) -> int:
        """Returns the seed with which the environment is reset for episode `number`."""
        if not (self.options.vector or self._starts):
            return self._seeds.for_reset(number)
        setup, place = self._dealing.place_of(number)
        if self.options.vector:
            return self._seeds.for_lane(setup, place, self._dealing.shares, self.batch_size)
        branches = self.setups[setup].branches
        return branches.seed_of(place) if branches else self._seeds.for_reset(number)

    def options_of(self, number: int, setup: int) -> EpisodeOptions:
        """Returns the reset options that --reset-options-from or --start-from gives an episode."""
        if branches := (own := self.setups[setup]).branches:
            place, rng = self._dealing.place_of(number)[1], self._seeds.for_options(number)
            spaces = own.task.observation_space, own.action_space
            ways = branches.options_of(place, rng, spaces, own.policy.runs_user_code)
            return next(ways)._replace(alternatives=ways)
        if (script := self._option_scripts[setup]) is None:
            return NO_OPTIONS
        rng = self._seeds.for_options(number)
        seed_globals(int(rng.integers(2**31)))
        options = dict(self.setups[setup].recipe.reset_options) | script(number=number, rng=rng)
        return EpisodeOptions(options, storable_options(options, self.notify))

    def around(self, queue: EpisodeQueue) -> EpisodeQueue:
        """Returns the queue that the step loop should use. A subclass can wrap it."""
        return queue

    def encoder(self) -> Encoder:
        return Encoder(self.chain.given_spaces, self.notify, self.options.strict)

    def segmenter(self, scratch: str, emit: Callable[[Segment], None]) -> Segmenter:
        """Returns a segmenter, which filters steps and hands whole episodes to `emit`."""
        return Segmenter(self.chain, self.notify, scratch, emit, self._labels)

    def _labels(self, numbers: Sequence[int], episodes: Block) -> Block:
        """Returns a column of the episodes' numbers, to store with them.

        After --allow-changes it also returns their source indices, offset by `first_source`.
        """
        labels = {NUMBERS: Column(np.array(numbers, np.int64))}
        if self.first_source:
            labels[SOURCES] = Column(episodes[SOURCES].values + np.int32(self.first_source))
        return labels

    def manifest(self) -> Manifest:
        """Returns the manifest of the dataset to record, without private settings."""
        meta, compression = to_plain(self.options.meta), self.options.compression
        run = self.run()
        manifest = Manifest(self.spaces(), self.sources(), meta, run, compression=compression)
        return manifest.with_settings(as_stored)

    def spaces(self) -> Spaces:
        return stored_spaces(self.chain.observation_space, self.chain.action_space)

    def sources(self) -> list[Source]:
        """Returns the manifest's source entries, with the batch size if actions depend on it."""
        sources = [source for setup in self.setups for source in setup.sources()]
        if self.depends_on_batch and not self.options.vector:
            for source in sources:
                source["recipe"]["num_envs"] = self.batch_size
        return sources

    @functools.cached_property
    def batch_size(self) -> int:
        """How many episodes a process runs at once."""
        asked = 1 if self.options.episode_timeout else self.options.num_envs
        return min(setup.batch_size(asked) for setup in self.setups)

    @property
    def episodes_at_once(self) -> int:
        """How many episodes a worker needs at a time to keep all its environments busy."""
        is_compiled = any(setup.traced_policy for setup in self.setups)
        return self.batch_size * (ROUNDS_IN_A_ROW * len(self.setups) if is_compiled else 1)

    @functools.cached_property
    def units(self) -> Units | None:
        """The groups of episodes that must run together, or None if each can run alone."""
        if not (self.options.vector or (self.depends_on_batch and self.batch_size > 1)):
            return None
        return Units(self._dealing, self.batch_size, [each.rounds for each in self.setups])

    @property
    def later_in_unit(self) -> LaterInUnit | None:
        """A function that lists the later episodes that must run with a given one, or None."""
        return self.units.later_in_unit if self.units else None

    @functools.cached_property
    def depends_on_batch(self) -> bool:
        """Whether a policy is a user's script that acts on a whole batch of episodes at once."""
        return any(each.policy.is_batched for each in self.setups)

    @property
    def can_skip_frames(self) -> bool:
        """Whether episodes have frames, and come out the same if those are not rendered."""
        return all(each.recipe.renders and not each.policy.sees_frames for each in self.setups)

    @property
    def carried_statistics(self) -> str | None:
        """The name of a wrapper whose running statistics would start afresh in another process."""
        return next(filter(None, (running_statistics(setup.env) for setup in self.setups)), None)

    @property
    def why_not_splittable(self) -> str | None:
        """A message if workers, shards or a resume would repeat episodes, or else None."""
        return next(filter(None, (setup.why_not_splittable for setup in self.setups)), None)

    def run(self, shard: ShardNumber | None = None) -> Run:
        """Returns the manifest's `run` entry, which says which episodes are to be recorded.

        It describes `shard` if that is given, and else the shard in the options, if there is one.
        """
        options, shard = self.options, shard or self.options.shard
        counts = options.quotas or [options.episodes or 0]
        run = Run(first=0, episodes=sum(counts) or None, steps=options.steps)
        if shard:
            index, count = shard
            run["shard"] = Shard(index=index, count=count, episodes=sum(counts))
            if options.quotas:
                run["shard"]["quotas"] = counts
            divide = _share_of_search if options.has_conditions else _share_of_numbers
            run["first"], counts = divide(counts, index, count)
            run["episodes"] = sum(counts)
        if options.quotas:
            run["quotas"] = counts
        elif len(options.planned_sources) > 1:
            shares = self._dealing.shares
            run["weights"] = [share // math.gcd(*shares) for share in shares]
        if options.has_conditions:
            run["searches"] = True
        return run

    def change_in_replay(self, sample: Contents) -> str | None:
        """Returns how the episodes of `sample` differ when replayed, or None if none is seen to.

        A resume asks this where the policy cannot make them again, as when a person played them.
        Only such a plan's subclass replays anything.
        """
        return None

    def finished(self, contents: Contents) -> Contents:
        """Returns what to publish, given the recorded episodes. A subclass can change them."""
        return contents


MakePlan = Callable[[CollectOptions, Notify], RunPlan]
"""The function with which each process of a run builds its own plan."""


def _share_of_search(counts: list[int], shard: int, shards: int) -> tuple[int, list[int]]:
    """Returns a shard's first episode number and its part of each source's episode count.

    It is for a run that keeps only the episodes that meet conditions, so each shard gets a wide
    range of numbers to try.
    """
    shard_counts = [count * (shard + 1) // shards - count * shard // shards for count in counts]
    return first_of_search(shard, shards), shard_counts


def _share_of_numbers(counts: list[int], shard: int, shards: int) -> tuple[int, list[int]]:
    """Returns a shard's first episode number and its part of each source's episode count.

    It is for a run that keeps every episode. The sources take turns over the episode numbers.
    """

    def below(number: int) -> list[int]:
        """Returns how many episodes of each source have a number below `number`."""
        turns = (-((source - number) // len(counts)) for source in range(len(counts)))
        return list(map(min, counts, turns))

    numbers = range(max(counts) * len(counts) + 1)
    first, stop = (
        bisect.bisect_left(numbers, sum(counts) * each // shards, key=lambda n: sum(below(n)))
        for each in (shard, shard + 1)
    )
    return first, [after - before for before, after in zip(below(first), below(stop))]


def _options_script(spec: Spec) -> Callable[..., ResetOptions]:
    """Loads the function of --reset-options-from, and adapts it to take `number` and `rng`."""
    function, name = load_function(spec), name_of(spec)
    parameters = inspect.signature(function).parameters.values()
    for each in parameters:
        is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.name not in _OFFERED and each.default is each.empty and not is_variadic:
            raise RlrecError(
                f"{name} asks for {each.name!r}. It can ask for number and rng."
                f"{suggest(each.name, _OFFERED)}"
            )

    def script(**offered: object) -> ResetOptions:
        options = function(**{p.name: offered[p.name] for p in parameters if p.name in offered})
        if not (options is None or isinstance(options, Mapping)):
            raise RlrecError(f"{name} gave {show(options)}, and not a dict of reset options")
        return dict(options or {})

    return script
