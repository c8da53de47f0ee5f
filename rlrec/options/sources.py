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
from rlrec.options.declare import PAIRS, Kind, options_of
from rlrec.options.recipe import Recipe, SourceSettings, as_written

MAX_SOURCES = 1000
SHARE_KEYS = ("weight", "episodes")
_OVERRIDES = {each.name: each for each in options_of(SourceSettings)}
_SWEPT_OPTIONS = ("epsilon", "action_noise")
# A source that sets the first replaces the others too, which belong to it.
_GO_TOGETHER = {
    "policy": ("weights", "vecnormalize"),
    "task": ("task_from",),
    "task_from": ("task",),
}


class PlannedSource(NamedTuple):
    recipe: Recipe
    weight: Fraction = Fraction(1)
    episodes: int | None = None
    """Its own count, in place of a weight."""


def _check_sources(sources: Any, flag: str) -> tuple[dict[str, Any], ...]:
    for source in (sources := as_tuple(sources)):
        if not isinstance(source, Mapping):
            raise UsageError(f"Each source is a table of options, not {source!r}.")
        if unknown := [key for key in source if key not in {*_OVERRIDES, *SHARE_KEYS}]:
            raise UsageError(
                f"A source cannot set {unknown[0]!r}.{suggest(str(unknown[0]), _OVERRIDES)} It can "
                "set the environment, the policy, the noise, the task, and a weight or episodes."
            )
        if source.keys() >= set(SHARE_KEYS):
            raise UsageError("A source has both a weight and its own episodes. Keep one.")
    return tuple(map(dict, sources))


def _parse_sweep(texts: Iterable[str], flag: str) -> dict[str, list[Any]]:
    sweep = {}
    for key, equals, values in (text.partition("=") for text in texts):
        if not equals or (key := key.strip()) in sweep:
            raise UsageError(
                f"{flag} takes KEY=V1,V2, once for each KEY, not {key + equals + values!r}."
            )
        sweep[key] = list(map(parse_value, split_settings(values)))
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
    base: Recipe, sources: tuple[dict[str, Any], ...], sweep: Mapping[str, Any], each: int | None
) -> list[PlannedSource]:
    """`each` is the count of a source that gives none.

    Without sources or a sweep, a mixture stays one recipe, whose policies share an environment.
    """
    settings = {option.name: getattr(base, option.name) for option in options_of(Recipe)}
    if not (sources or sweep or each):
        return [PlannedSource(_recipe(settings))]
    if max(1, len(sources)) * math.prod(map(len, sweep.values())) > MAX_SOURCES:
        raise UsageError(f"A run can have {MAX_SOURCES:,} sources. Split it into several.")
    planned = []
    for source in sources or ({},):
        weight = as_written(real_number(source.get("weight", 1), "A source's weight", 0, 1e12))
        if (count := source.get("episodes", each)) is not None:
            count = whole_number(count, "A source's episodes", 1, 2**31)
        for values in itertools.product(*sweep.values()):
            own = _swept(_overridden(settings, source), dict(zip(sweep, values)))
            planned += [PlannedSource(r, weight * share, count) for r, share in _by_policy(own)]
    counted = [source.episodes is not None for source in planned]
    if any(counted) and (not all(counted) or any("weight" in source for source in sources)):
        raise UsageError("Give every source its own episodes, or none of them.")
    if len(planned) > MAX_SOURCES or not any(source.weight for source in planned):
        raise UsageError(f"A run needs from 1 to {MAX_SOURCES:,} sources with a weight above 0.")
    return planned


def _recipe(settings: dict[str, Any]) -> Recipe:
    if settings["env"] is None:
        raise UsageError("Give an environment, as in CartPole-v1, or one for every source.")
    return Recipe(**settings)


def _overridden(settings: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """A source's option replaces the run's, and one of K=V pairs its own keys."""
    own = {name: None for key in source for name in _GO_TOGETHER.get(key, ())}
    for name in source.keys() & _OVERRIDES.keys():
        is_pairs = _OVERRIDES[name].kind is PAIRS
        own[name] = settings[name] | dict(source[name]) if is_pairs else source[name]
    return settings | own


def _swept(settings: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        if (name := key.replace("-", "_")) in _SWEPT_OPTIONS:
            settings = settings | {name: value}
        else:
            settings = settings | {"env_args": settings["env_args"] | {key: value}}
    return settings


def _by_policy(settings: dict[str, Any]) -> Iterator[tuple[Recipe, Fraction]]:
    """A recipe for each policy of a mixture, with its share."""
    recipe = _recipe(settings)
    if len(recipe.policy) > 1 and len(recipe.vecnormalize) > 1:
        raise UsageError(
            "Among several sources, give each checkpoint a source with its statistics."
        )
    mixture, of_agents = recipe.mixture(), recipe.policies_by_agent()[1]
    for _, policy, share in mixture:
        own = replace(recipe, policy=(policy, *of_agents), weights=None) if mixture[1:] else recipe
        yield own, share
