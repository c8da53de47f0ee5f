"""The spec from which Minari's `recover_environment` makes a dataset's environment."""

import json
import re
import sys
from dataclasses import fields, replace

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlrec.base.errors import RlrecError, describe_error, warn
from rlrec.base.loading import file_of, split_arguments
from rlrec.base.private_paths import as_published
from rlrec.base.types import JsonObject
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.provenance import distinct, filters_changing, what_was_transformed
from rlrec.envs.batched.making import is_gymnasiums
from rlrec.envs.filtered import FilteredEnv
from rlrec.envs.lookup import find_env
from rlrec.envs.rebuild import (
    Trust,
    code_named_by,
    make_as_stored,
    settings_of,
    trusted_settings,
)
from rlrec.formats.exporting.job import Job
from rlrec.formats.minari.metadata import SPECS
from rlrec.options.recipe import EnvSettings
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, TRANSITION_ROOTS
from rlrec.values.space_difference import pair_difference

# Gymnasium's wrappers that only compute. Others write files, open windows or import frameworks.
_HARMLESS_MODULES = re.compile(
    r"gymnasium\.wrappers\."
    r"(atari_preprocessing|common|(stateful|transform)_(action|observation|reward))"
)


def env_specs(job: Job) -> dict[str, str]:
    """Returns Minari's specs of an environment that shows and takes values as they are stored.

    If none can be made, it warns and returns none, so that `recover_environment` raises an error.
    """
    try:
        return dict(as_published(_specs(job)))
    except Exception as error:  # the environment's own code may raise anything
        reason = describe_error(error).rstrip(".")
        warn(f"Minari will load the data, but cannot recover its environment. {reason}.")
        return {}


def _specs(job: Job) -> dict[str, str]:
    """Returns the specs as JSON by Minari's names for them, or raises why there can be none."""
    sources = job.sources
    if changes := what_was_transformed(sources, *TRANSITION_ROOTS):
        raise RlrecError(f"{changes}.")
    filters, *others = distinct(map(_filters, sources))
    if others:
        raise RlrecError("The episodes went through different filters.")
    imported, *differing = distinct(source.get("minari_specs", {}) for source in sources)
    if imported and not differing:  # handed on as they came, so nothing need be installed or run
        trusted_settings({"filters": filters}, job.trust)
        return {key: _with_filters(imported[key], filters) for key in SPECS if key in imported}

    recipes = list(map(recipe_of_source, sources))
    settings = _settings([source["recipe"] for source in sources], filters, job.trust)
    is_batched = any(recipe.vector for recipe in recipes)
    if is_batched and (settings.wrappers or not is_gymnasiums(find_env(settings.env))):
        raise RlrecError("A batched simulator recorded it, which may differ from the single one.")
    with make_as_stored(settings, recipes[0].run_seed, filters) as env:
        text = _portable(env.spec)
    with gymnasium.make(EnvSpec.from_json(text)) as recovered:
        made = recovered.observation_space, recovered.action_space
    stored = job.contents.observation_space, job.contents.action_space
    if found := pair_difference(stored, made, bounds=False):
        raise RlrecError("{} is {} in the dataset, but {} in the environment.".format(*found))
    return {"env_spec": text}


def _filters(source: Source) -> list[str]:
    """Returns a source's filters that change its observations, actions or rewards."""
    changing = {
        spec for root in (OBSERVATIONS, ACTIONS, REWARDS) for spec in filters_changing(source, root)
    }
    filters = [spec for spec in recipe_of_source(source).filters if spec in changing]
    if scripts := list(filter(file_of, filters)):
        raise RlrecError(f"{scripts[0]} comes from a script. Move it to an importable module.")
    return filters


def _with_filters(spec: str, filters: list[str]) -> str:
    """Returns a JSON environment spec with one more wrapper, which applies rlrec's `filters`."""
    if not filters:
        return spec
    described, name = json.loads(spec), FilteredEnv.__name__
    entry_point = f"{FilteredEnv.__module__}:{name}"
    wrapper = {"name": name, "entry_point": entry_point, "kwargs": {"chain": filters}}
    described["additional_wrappers"] = [*(described.get("additional_wrappers") or ()), wrapper]
    return json.dumps(described)


def _settings(recipes: list[JsonObject], filters: list[str], trust: Trust) -> EnvSettings:
    """Returns the environment settings that all recipes share, if their code is trusted."""
    names = [each.name for each in fields(EnvSettings) if each.name != "start_from"]
    recipe, *others = ({name: each[name] for name in names if name in each} for each in recipes)
    if any(other != recipe for other in others):
        raise RlrecError("The episodes come from several environments.")
    wrappers = recipe.get("wrappers", [])
    doubtful = [wrapper for wrapper in wrappers if not _is_harmless(wrapper)]
    settings = settings_of(recipe | {"wrappers": doubtful, "filters": filters}, trust)
    return replace(settings, wrappers=tuple(wrappers))


def _is_harmless(wrapper: str) -> bool:
    """Returns whether a wrapper is one of Gymnasium's that only compute, and names no code."""
    spec, arguments = split_arguments(wrapper)
    module, _, name = spec.rpartition(":")
    found = vars(gymnasium.wrappers).get(name)
    return (
        isinstance(found, type)
        and bool(_HARMLESS_MODULES.fullmatch(found.__module__))
        and module in ("gymnasium.wrappers", found.__module__)
        and not code_named_by({"env": "", "env_args": arguments})
    )


def _portable(spec: EnvSpec | None) -> str:
    """Returns a spec as JSON, and raises if another process could not make it from that."""
    if spec is None or not isinstance(spec.entry_point, str):
        raise RlrecError("It is not registered with an entry point of the form module:name.")
    for wrapper in spec.additional_wrappers:
        if wrapper.kwargs is None:
            raise RlrecError(
                f"The wrapper {wrapper.name} does not record its arguments. "
                "Make it inherit from gymnasium.utils.RecordConstructorArgs."
            )
    for entry_point in [spec.entry_point, *(each.entry_point for each in spec.additional_wrappers)]:
        module, _, name = entry_point.partition(":")
        if module == "__main__" or getattr(sys.modules.get(module), "__spec__", None) is None:
            raise RlrecError(f"{name} comes from a script. Move it to a module that is importable.")
    return spec.to_json()
