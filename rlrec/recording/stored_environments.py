"""Giving a run with --start-from a source for each environment that the stored episodes ran in."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.types import JsonObject, Keywords
from rlrec.base.wording import counted
from rlrec.datasets.identity import environment_identity, recipe_changes
from rlrec.envs.rebuild import Trust, settings_of
from rlrec.options.declare import options_of
from rlrec.options.recipe import DYNAMICS, STORED_ENV, Recipe, SourceSettings
from rlrec.options.run import CollectOptions
from rlrec.options.sources import PlannedSource
from rlrec.options.stored import recipe_to_json
from rlrec.policies.mixture import whole_shares
from rlrec.recording.branches import StartingPoints, starting_points
from rlrec.writing.output import Output


def with_stored_environments(options: CollectOptions) -> CollectOptions:
    """Returns the options with the stored settings of the environment filled in.

    A source that fits several stored environments becomes one for each, in proportion to their
    episodes. One that fits none is dropped, as when a task had no failure to start from.
    """
    if not (all_points := starting_points(options)):
        return options
    planned: list[PlannedSource] = []
    is_taken = {key: np.zeros(len(each.steps), bool) for key, each in all_points.items()}
    for source in options.planned_sources:
        key = source.recipe.start_from, source.recipe.start_step
        if (points := all_points.get(key)) is None:
            planned.append(source)
            continue
        recipes = list(_completed(source.recipe, points))
        episodes = list(map(points.episodes_for, recipes))
        counts = [len(points.usable(each)) for each in episodes]
        for recipe, own, count in zip(recipes, episodes, counts):
            is_taken[key][own] = True
            if count:
                weight = source.weight * count / sum(counts)
                planned.append(PlannedSource(recipe, weight, source.episodes))
    for key, points in all_points.items():
        Output(options.output, inputs=[points.contents])  # which refuses to replace the input
        _check_all_taken(points, is_taken[key], options.planned_sources[0].recipe)
    return _with_sources(options, planned)


def _completed(recipe: Recipe, points: StartingPoints) -> Iterator[Recipe]:
    """Yields the recipe for each stored environment that agrees with all that it sets."""
    given, limits = _given_identity(recipe), dict[str, int | None]()
    exact = points.sources[points.episodes_for(recipe)]
    for index in np.unique(exact if len(exact) else points.sources).tolist():
        stored = points.contents.manifest.sources[index]["recipe"]
        identity = environment_identity(stored)
        if not len(exact) and _overlaid(identity, given) != identity:
            continue
        names = [name for name in DYNAMICS if name not in given or type(given[name]) is dict]
        names = [] if len(exact) else names
        names += [
            name for name in ("max_episode_steps", "cost_key") if getattr(recipe, name) is None
        ]
        limit = stored.get("max_episode_steps") if "max_episode_steps" in names else None
        if (environment := points.environments[index]) in limits:
            if limits[environment] != limit:
                raise UsageError(
                    f"The episodes of {points.contents.place} have several time limits in one "
                    "environment. Choose one with --max-episode-steps."
                )
            continue
        limits[environment] = limit
        # What the user gives needs no trust, and can be a credential that was not stored.
        lacking = {"env": "given"} | {name: stored[name] for name in names if name in stored}
        settings = settings_of(lacking, Trust(points.trust.code, recipe.env_args))
        inherited = {name: getattr(settings, name) for name in names}
        inherited["env_args"] = settings.env_args | recipe.env_args
        yield replace(recipe, **inherited)


def _given_identity(recipe: Recipe) -> JsonObject:
    given = environment_identity(recipe_to_json(recipe))
    return {name: value for name, value in given.items() if value != STORED_ENV}


def _overlaid(stored: JsonObject, given: JsonObject) -> JsonObject:
    """Returns stored settings with the given ones in their place, key by key for tables."""
    return stored | {
        name: stored.get(name, {}) | value if type(value) is dict else value
        for name, value in given.items()
    }


def _check_all_taken(points: StartingPoints, is_taken: np.ndarray, first: Recipe) -> None:
    """Raises if a stored episode fits no source, or if all are skipped."""
    contents = points.contents
    if not is_taken.all():
        index = int(is_taken.argmin())
        stored = environment_identity(contents.manifest.sources[points.sources[index]]["recipe"])
        given = _given_identity(first)
        found = recipe_changes(stored, _overlaid(stored, given)) or recipe_changes(stored, given)
        changes = [*found.values(), "its task differs"]
        raise UsageError(
            f"Episode {index} of {contents.place} fits no environment of this run: {changes[0]}. "
            "Leave out ENV and its options to take the stored ones, or `rlrec select` the others."
        )
    if not len(points.usable(np.flatnonzero(is_taken))):
        longest = counted(int(contents.view.lengths.max()), "step")
        is_number = type(first.start_step) is int
        why = f"whose longest has {longest}" if is_number else "by returning None or no step of it"
        raise UsageError(f"--start-step skips every episode of {contents.place}, {why}.")


def _with_sources(options: CollectOptions, planned: list[PlannedSource]) -> CollectOptions:
    """Returns the options with these sources in place of their own."""
    sources: list[Keywords] = [
        {each.name: getattr(source.recipe, each.name) for each in options_of(SourceSettings)}
        for source in planned
    ]
    # As a source of its own, each policy of a mixture goes through all the starts.
    is_one = len(planned) == len(planned[0].recipe.mixture()) == 1
    if is_one and not (options.sources or options.sweep or options.quotas):
        return replace(options, **sources[0])
    for source, own, share in zip(planned, sources, whole_shares([s.weight for s in planned])):
        own |= {"episodes": source.episodes} if source.episodes else {"weight": share}
    return replace(options, sources=tuple(sources), sweep={}, episodes_per_source=None)
