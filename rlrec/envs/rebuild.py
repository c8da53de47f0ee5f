"""Making an environment again from a manifest, which is not trusted to name code."""

import contextlib
import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium

from rlrec.base.credentials import HIDDEN, without_credentials
from rlrec.base.errors import RlrecError
from rlrec.base.literals import split_settings
from rlrec.base.plain import from_plain, to_plain
from rlrec.base.private_paths import with_home
from rlrec.base.wording import listed
from rlrec.envs import traits
from rlrec.envs.filtered import FilteredEnv
from rlrec.envs.make import make_env
from rlrec.envs.seeding import seeded_as_recorded
from rlrec.filters.chain import runs_user_code
from rlrec.options.declare import options_of
from rlrec.options.recipe import NOT_RENDERED, EnvSettings
from rlrec.values.types import Env, Wrapper

# Some environments import, load or evaluate what an argument names. These words cannot do that.
_HARMLESS_TEXT = re.compile(r"[\w -]*")
_NEEDED = {each.name for each in options_of(EnvSettings)} | {"filters"}


class Trust(NamedTuple):
    """What the user gives, beyond the dataset, to have its environment made."""

    code: bool = False
    """Whether the code that the dataset names may be loaded."""
    arguments: Mapping[str, Any] = {}
    """By their names, values for the arguments that the dataset does not store."""


def code_named_by(recipe: Mapping[str, Any]) -> list[str]:
    """What in a recipe would be imported, or might be, if its environment were rebuilt."""
    arguments = [recipe.get("env_args", {}), recipe.get("reset_options", {})]
    return [
        *([recipe["env"]] if ":" in recipe.get("env", "") else []),
        *recipe.get("wrappers", []),
        *(spec for spec in recipe.get("filters", []) if runs_user_code([spec])),
        *(text for text in _texts(arguments) if not _HARMLESS_TEXT.fullmatch(text)),
    ]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [text for member in members for text in _texts(member)]
    return [value] if isinstance(value, str) else []


def usable(recipe: Mapping[str, Any], trust: Trust) -> dict[str, Any]:
    """The parts of a recipe that make an environment, with the arguments that it left out.

    It raises if they name code that is not trusted, or if such an argument is not given.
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
    return with_home(whole)


def private_arguments(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in a recipe that hold a credential or `HIDDEN`, by their names."""
    found: dict[str, Any] = {}
    _with_arguments(recipe, lambda name, value: found.setdefault(name, value))
    return found


def refuse_hidden(recipe: Mapping[str, Any]) -> None:
    lacking = [name for name, value in private_arguments(recipe).items() if HIDDEN in str(value)]
    if lacking:
        flags = " ".join(f"--env-arg {name}=..." for name in lacking)
        raise RlrecError(
            f"The recipe lacks {listed(lacking)}, since rlrec stores nothing private. Give the "
            f"whole value again, as with {flags} (in Python, env_args=)."
        )


def _with_arguments(recipe: Mapping[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """The recipe with `change` applied to the name and the value of each private argument."""

    def is_private(name: str, value: Any) -> bool:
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


def settings_of(recipe: Mapping[str, Any], trust: Trust) -> EnvSettings:
    """The environment of a source's recipe. The recipe's `filters` are safe to build after this."""
    if not recipe.get("env"):
        raise RlrecError("The dataset does not say how to make its environment.")
    recipe = usable(recipe, trust)
    names = [each.name for each in options_of(EnvSettings) if each.name in recipe]
    return EnvSettings(**{name: from_plain(recipe[name]) for name in names})


def env_as_stored(recipe: Mapping[str, Any], trust: Trust) -> Env:
    """The environment with the recipe's reset options and filters, to evaluate a policy in."""
    settings = settings_of(recipe, trust)
    if recipe.get("vector"):
        raise RlrecError(
            "A batched simulator recorded this dataset, and it may differ from the single "
            f"environment of that name. Make {settings.env} yourself."
        )
    return make_as_stored(settings, recipe.get("seed"), usable(recipe, trust).get("filters", []))


def make_as_stored(settings: EnvSettings, run_seed: int | None, filters: Sequence[str]) -> Env:
    """`run_seed` is None if `collect` did not record the episodes. The arguments are trusted."""
    env = make_env(settings) if run_seed is None else seeded_as_recorded(settings, run_seed)
    if settings.reset_options:
        env = DefaultResetOptions(env, dict(settings.reset_options))
    return FilteredEnv(env, filters) if filters else env


def asked_frame_rate(recipe: Mapping[str, Any], trust: Trust) -> float | None:
    """The steps in a second that the recipe's environment has when it is built now."""
    needed = {key: value for key, value in recipe.items() if key not in (*NOT_RENDERED, "filters")}
    with contextlib.closing(make_env(settings_of(needed, trust))) as env:
        return traits.frame_rate(env)


class DefaultResetOptions(Wrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env: Env, options: dict[str, Any]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, options=options)
        gymnasium.Wrapper.__init__(self, env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options) | (options or {}))
