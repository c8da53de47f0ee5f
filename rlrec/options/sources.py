"""A run as a list of sources, from a recipe's [[sources]] and from --sweep."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from rlrec.base.checks import as_tuple, real_number, whole_number
from rlrec.base.errors import UsageError, suggest
from rlrec.base.literals import parse_value, split_settings
from rlrec.base.types import Keywords
from rlrec.options.declare import PAIRS, Kind, options_of
from rlrec.options.recipe import STORED_ENV, Recipe, SourceSettings, as_written

MAX_SOURCES = 1000
SHARE_KEYS = ("weight", "episodes")
_OVERRIDES = {option.name: option for option in options_of(SourceSettings)}
_SWEPT_OPTIONS = ("epsilon", "action_noise")
# A source that sets one of these keys also drops the run's values of the options beside it.
_GO_TOGETHER = {
    "policy": ("weights", "vecnormalize"),
    "task": ("task_from",),
    "task_from": ("task",),
}


class PlannedSource(NamedTuple):
    """One environment and policy of a run, with its share of the episodes."""

    recipe: Recipe
    weight: Fraction = Fraction(1)
    episodes: int | None = None
    """The source's own number of episodes, which it has in place of a weight."""


def _check_sources(sources: object, flag: str) -> tuple[Keywords, ...]:
    for source in as_tuple(sources):
        if not isinstance(source, Mapping):
            raise UsageError(f"Each source is a table of options, not {source!r}.")
        if unknown := [key for key in source if key not in {*_OVERRIDES, *SHARE_KEYS}]:
            raise UsageError(
                f"A source cannot set {unknown[0]!r}.{suggest(str(unknown[0]), _OVERRIDES)} It can "
                "set the environment, the policy, the noise, the task, and a weight or episodes."
            )
        if source.keys() >= set(SHARE_KEYS):
            raise UsageError("A source has both a weight and its own episodes. Keep one.")
    return tuple(map(dict, as_tuple(sources)))


def _parse_sweep(texts: Iterable[str], flag: str) -> dict[str, list[Any]]:
    sweep = {}
    for key, equals, values in (text.partition("=") for text in texts):
        if not equals or key.strip() in sweep:
            raise UsageError(
                f"{flag} takes KEY=V1,V2, once for each KEY, not {key + equals + values!r}."
            )
        sweep[key.strip()] = list(map(parse_value, split_settings(values)))
    return sweep


def _check_sweep(sweep: Any, flag: str) -> dict[str, list[Any]]:
    sweep = sweep if isinstance(sweep, Mapping) else _parse_sweep(as_tuple(sweep), flag)
    for key, values in sweep.items():
        if not key or not isinstance(values, list | tuple | range) or not values:
            raise UsageError(f"{flag} needs a list of values for {key!r}, not {values!r}.")
    return dict(sweep)


SOURCES = Kind("", _check_sources, toml_types=(list,), repeatable=True)
SWEEP = Kind("K=V1,V2", _check_sweep, _parse_sweep, toml_types=(dict, list), repeatable=True)


def plan_sources(
    base: Recipe,
    sources: tuple[Keywords, ...],
    sweep: Mapping[str, Any],
    episodes_per_source: int | None,
) -> list[PlannedSource]:
    """Returns the environment and policy pairs (sources) of a run, each with its share.

    There is one for each listed source, swept value and policy. Without `sources`, a `sweep` or
    `episodes_per_source`, the run has one source even if it has several policies, so that they
    share an environment.
    """
    settings = {option.name: getattr(base, option.name) for option in options_of(Recipe)}
    if not (sources or sweep or episodes_per_source):
        return [PlannedSource(_recipe(settings))]
    if max(1, len(sources)) * math.prod(map(len, sweep.values())) > MAX_SOURCES:
        raise UsageError(f"A run can have {MAX_SOURCES:,} sources. Split it into several.")
    planned = []
    for source in sources or ({},):
        weight = as_written(real_number(source.get("weight", 1), "A source's weight", 0, 1e12))
        if (count := source.get("episodes", episodes_per_source)) is not None:
            count = whole_number(count, "A source's episodes", 1, 2**31)
        for values in itertools.product(*sweep.values()):
            source_settings = _swept(_overridden(settings, source), dict(zip(sweep, values)))
            planned += [
                PlannedSource(r, weight * share, count) for r, share in _by_policy(source_settings)
            ]
    has_count = [source.episodes is not None for source in planned]
    if any(has_count) and (not all(has_count) or any("weight" in source for source in sources)):
        raise UsageError("Give every source its own episodes, or none of them.")
    if len(planned) > MAX_SOURCES or not any(source.weight for source in planned):
        raise UsageError(f"A run needs from 1 to {MAX_SOURCES:,} sources with a weight above 0.")
    return planned


def _recipe(settings: Keywords) -> Recipe:
    if settings["start_step"] is not None and not settings["start_from"]:
        raise UsageError("--start-step is a step of a stored episode. Add --start-from DATASET.")
    if settings["env"] is None and settings["start_from"]:
        settings = settings | {"env": STORED_ENV}
    if settings["env"] is None:
        raise UsageError("Give an environment, as in CartPole-v1, or one for every source.")
    return Recipe(**settings)


def _overridden(settings: Keywords, source: Keywords) -> Keywords:
    """Returns the run's settings with those that one source sets in their place.

    Options of KEY=VALUE pairs are merged by key.
    """
    own = {name: None for key in source for name in _GO_TOGETHER.get(key, ())}
    for name in source.keys() & _OVERRIDES.keys():
        is_pairs = _OVERRIDES[name].kind is PAIRS
        own[name] = settings[name] | dict(source[name]) if is_pairs else source[name]
    return settings | own


def _swept(settings: Keywords, values: Keywords) -> Keywords:
    """Returns the settings with one value of each sweep, as noise or as an environment argument."""
    for key, value in values.items():
        if (name := key.replace("-", "_")) in _SWEPT_OPTIONS:
            settings = settings | {name: value}
        else:
            settings = settings | {"env_args": settings["env_args"] | {key: value}}
    return settings


def _by_policy(settings: Keywords) -> Iterator[tuple[Recipe, Fraction]]:
    """Yields the settings as one recipe for each policy, with that policy's share of episodes."""
    recipe = _recipe(settings)
    if len(recipe.policy) > 1 and len(recipe.vecnormalize) > 1:
        raise UsageError(
            "Among several sources, give each checkpoint a source with its statistics."
        )
    mixture, of_agents = recipe.mixture(), recipe.policies_by_agent()[1]
    if len(mixture) == 1:
        yield recipe, Fraction(1)
        return
    for _, policy, share in mixture:
        yield replace(recipe, policy=(policy, *of_agents), weights=None), share
