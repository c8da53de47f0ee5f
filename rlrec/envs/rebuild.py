"""Making an environment again from a manifest, which is not trusted to name code."""

import contextlib
import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlrec.base.credentials import HIDDEN, without_credentials
from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.literals import split_settings
from rlrec.base.plain import from_plain, to_plain
from rlrec.base.private_paths import with_home
from rlrec.base.types import Json, JsonObject
from rlrec.base.wording import listed
from rlrec.envs import traits
from rlrec.envs.batched.making import as_single_env, names_a_functional_env
from rlrec.envs.filtered import FilteredEnv
from rlrec.envs.make import make_env
from rlrec.envs.seeding import seeded_as_recorded
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.filters.chain import runs_user_code
from rlrec.options.declare import options_of
from rlrec.options.recipe import NOT_RENDERED, EnvSettings
from rlrec.options.stored import StoredRecipe, recipe_from_json
from rlrec.values.types import Env, ResetOptions, ResetResult

# Some environments import, load or evaluate what an argument names. These words cannot do that.
_HARMLESS_TEXT = re.compile(r"[\w -]*")
_NEEDED = {each.name for each in options_of(EnvSettings)} | {"filters"}


class Trust(NamedTuple):
    """What the user allows and supplies, so that a dataset's environment can be made again."""

    code: bool = False
    """Whether the code that the dataset names may be loaded."""
    arguments: Mapping[str, Any] = {}
    """The values of the arguments that the dataset does not store, by their names."""


def code_named_by(recipe: JsonObject) -> list[str]:
    """Returns the names in stored settings that might load code when the environment is made."""
    typed = recipe_from_json(recipe)
    arguments = _texts([to_plain(typed.env_args), to_plain(typed.reset_options)])
    return [
        *([typed.env] if ":" in typed.env else []),
        *typed.wrappers,
        *(spec for spec in typed.filters if runs_user_code([spec])),
        *(text for text in arguments if not _HARMLESS_TEXT.fullmatch(text)),
    ]


def _texts(value: Json) -> list[str]:
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [text for member in members for text in _texts(member)]
    return [value] if isinstance(value, str) else []


def trusted_settings(recipe: JsonObject, trust: Trust) -> JsonObject:
    """Returns the stored settings that make an environment, with credentials filled in.

    It raises if they name code that is not trusted, or if the user has not given a credential.
    """
    needed = {key: recipe[key] for key in recipe if key in _NEEDED}
    given = {name: to_plain(value) for name, value in trust.arguments.items()}
    whole = _with_arguments(needed, given.get)
    refuse_hidden(whole)
    # What the user gives needs no trust.
    stored = _with_arguments(needed, lambda name, value: "" if name in trust.arguments else value)
    if not trust.code and code_named_by(stored):
        raise RlrecError(
            "Making this environment would load what the dataset names: "
            f"{', '.join(code_named_by(without_credentials(stored)))}. "
            "If you trust it, add --trust-code (in Python, trust_code=True)."
        )
    return dict(with_home(whole))


def private_arguments(recipe: JsonObject) -> JsonObject:
    """Returns the arguments in a recipe that hold a credential or `HIDDEN`, by their names."""
    found: JsonObject = {}
    _with_arguments(recipe, lambda name, value: found.setdefault(name, value))
    return found


def refuse_hidden(recipe: JsonObject) -> None:
    """Raises if a recipe has `HIDDEN` where a credential was taken out."""
    lacking = [name for name, value in private_arguments(recipe).items() if HIDDEN in str(value)]
    if lacking:
        flags = " ".join(f"--env-arg {name}=..." for name in lacking)
        raise RlrecError(
            f"The recipe lacks {listed(lacking)}, since rlrec stores nothing private. Give the "
            f"whole value again, as with {flags} (in Python, env_args=)."
        )


def _with_arguments(recipe: JsonObject, change: Callable[[str, Json], Json]) -> JsonObject:
    """Replaces each argument that holds a credential, in settings, by `change(name, value)`."""

    def is_private(name: str, value: Json) -> bool:
        return HIDDEN in json.dumps(without_credentials({name: value}))

    def in_spec(spec: str) -> str:
        start, bracket, inside = spec.partition("(")
        if not (bracket and is_private("", spec)):
            return spec
        settings = []
        for setting in split_settings(inside.rstrip().removesuffix(")")):
            name, _, text = (part.strip() for part in setting.partition("="))
            new = change(name, text) if is_private("", setting) else text
            settings.append(setting if new is text else f"{name}={new!r}")
        return f"{start}({', '.join(settings)})"

    changed = dict(recipe)
    for key in changed.keys() & {"env_args", "reset_options"}:
        if isinstance(changed[key], dict):
            changed[key] = {
                name: change(name, value) if is_private(name, value) else value
                for name, value in changed[key].items()
            }
    for key in changed.keys() & {"wrappers", "filters"}:
        changed[key] = list(map(in_spec, changed[key]))
    return changed


def settings_of(recipe: JsonObject, trust: Trust) -> EnvSettings:
    """Returns a stored recipe's environment settings. Raises if it names untrusted code."""
    if not recipe_from_json(recipe).env:
        raise RlrecError("The dataset does not say how to make its environment.")
    recipe = trusted_settings(recipe, trust)
    names = [each.name for each in options_of(EnvSettings) if each.name in recipe]
    return EnvSettings(**{name: from_plain(recipe[name]) for name in names})


def env_as_stored(recipe: JsonObject, trust: Trust) -> Env:
    """Returns a stored recipe's environment with its reset options and filters applied."""
    settings, stored = settings_of(recipe, trust), recipe_from_json(recipe)
    if stored.vector:
        settings = one_at_a_time(settings, stored)
    filters = recipe_from_json(trusted_settings(recipe, trust)).filters
    return make_as_stored(settings, stored.run_seed, filters)


def one_at_a_time(settings: EnvSettings, stored: StoredRecipe) -> EnvSettings:
    """Returns the settings of a single environment that gives a batched simulator's episodes.

    It raises unless the simulator is JAX's.
    """
    if not names_a_functional_env(settings.env):
        raise UsageError(
            "A batched simulator recorded this dataset, and it may differ from the single "
            f"environment of that name. Make {settings.env} yourself, or record without --vector."
        )
    return as_single_env(settings, stored.lanes, stored.replay_device)


def make_as_stored(settings: EnvSettings, run_seed: int | None, filters: Sequence[str]) -> Env:
    """Makes an environment from trusted settings, seeded as `collect` did if there is a seed."""
    env = make_env(settings) if run_seed is None else seeded_as_recorded(settings, run_seed)
    if settings.reset_options:
        env = DefaultResetOptions(env, dict(settings.reset_options))
    return FilteredEnv(env, filters) if filters else env


def frame_rate_from_env(recipe: JsonObject, trust: Trust) -> float | None:
    """Builds the environment of stored settings, and returns its frame rate, or None if unknown."""
    needed = {key: value for key, value in recipe.items() if key not in (*NOT_RENDERED, "filters")}
    with contextlib.closing(make_env(settings_of(needed, trust))) as env:
        return traits.frame_rate(env)


class DefaultResetOptions(RebuildableWrapper):
    """Adds `options` to those of every reset."""

    def __init__(self, env: Env, options: ResetOptions) -> None:
        super().__init__(env, options=options)
        self._options = options

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options) | (options or {}))
