"""The spec from which Minari's `recover_environment` makes a dataset's environment."""

import sys
from dataclasses import fields, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlrec.base.errors import RlrecError, describe_error, warn
from rlrec.base.loading import split_arguments
from rlrec.datasets.provenance import distinct, warn_of_transforms
from rlrec.envs.make import make_env
from rlrec.envs.rebuild import code_named_by, settings_of
from rlrec.formats.exporting.job import Job
from rlrec.formats.minari.metadata import SPECS
from rlrec.options.recipe import EnvSettings

# Gymnasium's wrappers that only compute. Others write files, open windows or import frameworks.
_HARMLESS_MODULES = {
    f"gymnasium.wrappers.{name}"
    for name in (
        "atari_preprocessing",
        "common",
        "stateful_action",
        "stateful_observation",
        "stateful_reward",
        "transform_action",
        "transform_observation",
        "transform_reward",
    )
}


def env_specs(job: Job) -> dict[str, str]:
    """For Minari's metadata. Empty, with a warning, if Minari could not make the environment."""
    sources = job.contents.manifest.sources
    recipes = [source["recipe"] for source in sources]
    warn_of_transforms(sources, "the environment that Minari recovers")
    imported, *others = distinct(source.get("minari_specs", {}) for source in sources)
    if imported and not others:  # handed on as they came, so nothing need be installed or run
        _warn_of_filters(recipes, "values or spaces")
        return {key: imported[key] for key in SPECS if key in imported}
    try:
        settings = _settings(recipes, job.trust_code)
        with make_env(settings) as env:
            text = _portable(env.spec)
        with gymnasium.make(EnvSpec.from_json(text)) as recovered:
            spaces = recovered.observation_space, recovered.action_space
    except Exception as error:  # the environment's own code may raise anything
        reason = describe_error(error).rstrip(".")
        warn(f"Minari will load the data, but cannot recover its environment. {reason}.")
        return {}
    same = spaces == (job.contents.observation_space, job.contents.action_space)
    _warn_of_filters(recipes, "values" if same else "spaces")
    if any(recipe.get("vector") for recipe in recipes):
        warn(
            "A batched simulator (--vector) recorded episodes, and may differ from the single "
            "environment that Minari recovers."
        )
    if settings.reset_options:
        job.notes.append(f"Reset the recovered environment with options={settings.reset_options}.")
    return {"env_spec": text}


def _warn_of_filters(recipes: list[dict[str, Any]], what: str) -> None:
    if filters := dict.fromkeys(each for recipe in recipes for each in recipe.get("filters", [])):
        warn(
            f"The environment that Minari recovers lacks the filters {', '.join(filters)}, so its "
            f"{what} may differ from the dataset's."
        )


def _settings(recipes: list[dict[str, Any]], trust_code: bool) -> EnvSettings:
    names = [each.name for each in fields(EnvSettings)]
    recipe, *others = ({name: each[name] for name in names if name in each} for each in recipes)
    if any(other != recipe for other in others):
        raise RlrecError("The episodes come from several environments.")
    wrappers = recipe.get("wrappers", [])
    doubtful = [wrapper for wrapper in wrappers if not _is_harmless(wrapper)]
    settings = settings_of(recipe | {"wrappers": doubtful}, trust_code)
    return replace(settings, wrappers=tuple(wrappers))


def _is_harmless(wrapper: str) -> bool:
    spec, arguments = split_arguments(wrapper)
    module, _, name = spec.rpartition(":")
    found = vars(gymnasium.wrappers).get(name)
    return (
        isinstance(found, type)
        and found.__module__ in _HARMLESS_MODULES
        and module in ("gymnasium.wrappers", found.__module__)
        and not code_named_by({"env": "", "env_args": arguments})
    )


def _portable(spec: EnvSpec | None) -> str:
    """The spec as JSON, if another process could make the environment from that."""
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
