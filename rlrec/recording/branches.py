"""The starts of --start-from: which stored episode each new one branches off, and at which step."""

import contextlib
import operator
from collections.abc import Callable, Iterator

import numpy as np

from rlrec.base.errors import USERS_ERRORS, RlrecError, UsageError, describe_error
from rlrec.base.generators import globals_restored, seed_globals
from rlrec.base.keys import escape
from rlrec.base.loading import load_function, name_of
from rlrec.base.plain import to_plain
from rlrec.base.types import Spec
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import input_contents
from rlrec.datasets.episode import Episode, episodes_of
from rlrec.datasets.identity import environment_identity
from rlrec.datasets.labels import step_tasks
from rlrec.datasets.manifest import Source, Starts, build_seed_of, recipe_of_source
from rlrec.datasets.provenance import canonical, specs_changing, why_not_rebuilt
from rlrec.datasets.trims import trimmed_steps, untrimmed
from rlrec.envs.lead_in import Leg, WatchedLegs
from rlrec.envs.rebuild import Trust, trusted_settings
from rlrec.filters.chain import FilterChain
from rlrec.options.recipe import RANDOM_STEP, Recipe
from rlrec.options.run import CollectOptions
from rlrec.options.stored import recipe_from_json, recipe_to_json
from rlrec.recording.reruns.actions import action_forms, stored_actions
from rlrec.recording.reruns.comparison import Diverged
from rlrec.recording.reruns.options import StoredOptions
from rlrec.recording.reruns.stored_episode import StoredEpisode
from rlrec.recording.starts import EpisodeOptions
from rlrec.values.columns import (
    ACTIONS,
    LEAD_IN_OPTION,
    OBSERVATIONS,
    SEEDS,
    SOURCES,
    TASKS,
    paths_under,
)
from rlrec.values.schema import presence
from rlrec.values.types import Space, StepResult, Value
from rlrec.writing.encoder import Branch

_SKIP = -1


class StartingPoints:
    """The dataset of --start-from, and the step at which each of its episodes is left."""

    def __init__(self, path: Spec, start_step: Spec, trust: Trust, seed: int) -> None:
        self.contents, self.trust = input_contents(path), trust
        view, sources = self.contents.view, self.contents.manifest.sources
        self.sources, self.seeds = (view.column(each).values for each in (SOURCES, SEEDS))
        _check_replayable(self.contents, np.unique(self.sources).tolist())
        self.options = StoredOptions(view, trust)
        self.untrimmed, self.trimmed_steps = untrimmed(self.contents), trimmed_steps(view)[0]
        self.environments = [canonical(environment_identity(s["recipe"])) for s in sources]
        """For each of the dataset's sources, text that is equal for equal environments."""
        self.is_random = start_step == RANDOM_STEP
        self.steps = _steps_of(self.contents, 0 if self.is_random else start_step or 0, seed)
        """Each episode's step to start from, or `_SKIP`. With `is_random` it is yet to be drawn."""

    def episodes_for(self, recipe: Recipe) -> np.ndarray:
        """Returns the episodes of a recipe's environment. If some have its task, only those."""
        own = canonical(environment_identity(recipe_to_json(recipe)))
        fits = np.array([each == own for each in self.environments])[self.sources]
        if recipe.task and TASKS in (view := self.contents.view).schema:
            has_task = fits & (view.column(TASKS).values == recipe.task)
            fits = has_task if has_task.any() else fits
        return np.flatnonzero(fits)

    def usable(self, episodes: np.ndarray) -> np.ndarray:
        return np.asarray(episodes[self.steps[episodes] != _SKIP])


def starting_points(options: CollectOptions) -> dict[tuple[Spec, Spec], StartingPoints]:
    """Opens the datasets that a run's sources start from, by `start_from` and `start_step`."""
    recipes = [source.recipe for source in options.planned_sources if source.recipe.start_from]
    trust = Trust(options.trust_code, options.env_args)
    keys = dict.fromkeys((recipe.start_from, recipe.start_step) for recipe in recipes)
    return {key: StartingPoints(*key, trust, options.seed) for key in keys}


def _check_replayable(contents: Contents, used_sources: list[int]) -> None:
    sources = [contents.manifest.sources[index] for index in used_sources]
    reasons = list(filter(None, map(why_not_rebuilt, sources)))
    if any(recipe_of_source(source).vector for source in sources):
        reasons.append("a batched simulator recorded it, which cannot replay one episode alone")
    if not presence(contents.view.column(SEEDS)).all():
        reasons.append("some episodes have no seed")
    if reasons:
        raise UsageError(
            f"--start-from gets to its start by replay, and {contents.place} cannot be replayed: "
            f"{reasons[0]}. Start from a recording of single environments."
        )


def _steps_of(contents: Contents, start_step: Spec, seed: int) -> np.ndarray:
    """Returns the step that --start-step gives in each episode, or `_SKIP` if there is none."""
    lengths = contents.view.lengths
    if isinstance(start_step, int):
        asked = np.full(len(lengths), start_step)
    else:
        function, name = load_function(start_step), name_of(start_step)
        with globals_restored():
            seed_globals(seed)  # so that each worker gets the same steps from one that draws
            asked = np.array([_ask(function, name, each) for each in episodes_of(contents)])
    steps = np.where(asked < 0, asked + lengths, asked)
    return np.where((steps >= 0) & (steps < lengths), steps, _SKIP)


def _ask(function: Callable[[Episode], int | None], name: str, episode: Episode) -> int:
    """Returns the step that the user's function gives, or one past the end to skip the episode."""
    where = f"--start-step {name}, on episode {episode.index},"
    try:
        answer = function(episode)
    except USERS_ERRORS as error:
        raise RlrecError(f"{where} raised {describe_error(error)}.") from error
    if answer is None:
        return len(episode)
    if isinstance(answer, bool) or not isinstance(answer, int | np.integer):
        raise RlrecError(f"{where} gave {answer!r:.60}. Return a whole number, or None to skip it.")
    return max(-len(episode) - 1, min(operator.index(answer), len(episode)))


class Branches:
    """The starts of one environment's episodes, which take its stored episodes in turn."""

    def __init__(self, points: StartingPoints, recipe: Recipe) -> None:
        self._points, self._contents, self._recipe = points, points.untrimmed, recipe
        self._episodes = points.usable(points.episodes_for(recipe))
        count = len(points.usable(np.arange(total := len(points.steps))))
        first = points.contents.manifest.sources[points.sources[self._episodes[0]]]
        digest, seed = points.contents.digest, build_seed_of(first) or 0
        self.entry = Starts(digest=digest, episodes=count, skipped=total - count, seed=seed)
        self.has_tasks = TASKS in points.contents.view.schema

    def seed_of(self, place: int) -> int:
        """Returns the reset's seed for the episode that follows `place` others of this source."""
        return int(self._points.seeds[self._episodes[place % len(self._episodes)]])

    def options_of(
        self, place: int, rng: np.random.Generator, spaces: tuple[Space, Space], reseeds: bool
    ) -> Iterator[EpisodeOptions]:
        """Yields an episode's reset options, once for each dtype that the actions may have had.

        `spaces` are the environment's own. With `reseeds`, each branch gets a seed for the global
        generators, so that a policy which draws from them acts differently in each.
        """
        points, view = self._points, self._points.contents.view
        index = int(self._episodes[place % len(self._episodes)])
        step = int(rng.integers(view.lengths[index]) if points.is_random else points.steps[index])
        leg: Leg = {"actions": []}
        if reseeds:
            leg["seed"] = int(rng.integers(2**31))
        own, earlier = points.options.of(index), points.options.branch_of(index)
        row = view.offsets.item(index) + step
        task = step_tasks(view, row, row + 1)[0] or None
        source = self._contents.manifest.sources[points.sources[index]]
        chain = _recorded_filters(source, spaces, points.trust)
        for actions in self._actions(index, points.trimmed_steps.item(index) + step, chain):
            legs = WatchedLegs([*(earlier.lead_in if earlier else ()), leg | {"actions": actions}])
            legs.watcher = _Arrival(self._contents, source, index, chain)
            given = dict(own or self._recipe.reset_options) | {LEAD_IN_OPTION: legs}
            yield EpisodeOptions(given, own and to_plain(own), Branch(index, step, [*legs]), task)

    def _actions(self, index: int, steps: int, chain: FilterChain) -> Iterator[list[Value]]:
        """Yields an episode's first actions as the environment took them, in each likely dtype."""
        contents, space, view = self._contents, self._contents.action_space, self._contents.view
        first = view.offsets.item(index)
        block = view.read_steps(first, first + steps, paths_under(view.schema, ACTIONS))
        batch = stored_actions(space, block)
        has_acted = {
            agent: presence(block[paths_under(block, f"{ACTIONS}/{escape(agent)}")[0]])
            for agent in contents.agents
        }
        for form in action_forms(space, view.schema):
            actions = [form(space, batch, row) for row in range(steps)]
            for agent, flags in has_acted.items():
                for row in np.flatnonzero(~flags):
                    actions[row][agent] = None
            yield list(map(chain.start().restore_action, actions))


def _recorded_filters(source: Source, spaces: tuple[Space, Space], trust: Trust) -> FilterChain:
    """Returns a source's filters, or only those of actions if the others needed its frames."""
    recipe = recipe_of_source(source)
    specs = specs_changing(recipe.filters, ACTIONS) if recipe.renders else list(recipe.filters)
    return FilterChain(
        recipe_from_json(trusted_settings({"filters": specs}, trust)).filters, *spaces
    )


class _Arrival:
    """Checks the steps that lead to a branch, and says in its errors which episode they are of."""

    def __init__(self, contents: Contents, source: Source, index: int, chain: FilterChain) -> None:
        self._contents, self._index = contents, index
        filters = chain if OBSERVATIONS in chain.changes and not contents.agents else None
        self._stored = StoredEpisode(contents, source, index, contextlib.nullcontext(), filters)

    def check_start(self, observation: Value) -> None:
        with self._located(0):
            self._stored.check_start(observation)

    def check_step(self, step: int, result: StepResult) -> None:
        with self._located(step):
            self._stored.check_step(step, result)

    @contextlib.contextmanager
    def _located(self, step: int) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            raise Diverged(
                f"episode {self._index} of {self._contents.place} does not come out as stored, so "
                f"its start cannot be reached. At step {step}, {error}. `rlrec verify --replay` "
                "says more. If the environment draws random numbers when it is built, start from "
                "one run at a time",
                error.column,
            ) from None
