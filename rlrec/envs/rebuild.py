"""Making an environment again from a manifest, which is not trusted to name code."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import gymnasium

from rlrec.base.checks import check_flags
from rlrec.base.errors import RlrecError
from rlrec.base.plain import from_plain
from rlrec.envs.filtered import FilteredEnv
from rlrec.envs.make import make_env
from rlrec.filters.chain import runs_user_code
from rlrec.options.declare import options_of
from rlrec.options.recipe import EnvSettings

# Some environments import, load or evaluate what an argument names. These words cannot do that.
_HARMLESS_TEXT = re.compile(r"[\w -]*")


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


def check_trusted(recipe: Mapping[str, Any], trust_code: bool) -> None:
    if not trust_code and (named := code_named_by(recipe)):
        raise RlrecError(
            f"Making this environment would load what the dataset names: {', '.join(named)}. "
            "If you trust it, add --trust-code (in Python, trust_code=True)."
        )


def settings_of(recipe: Mapping[str, Any], trust_code: bool) -> EnvSettings:
    """The environment of a source's recipe. The recipe's `filters` are safe to build after this."""
    check_flags(trust_code=trust_code)
    if not recipe.get("env"):
        raise RlrecError("The dataset does not say how to make its environment.")
    check_trusted(recipe, trust_code)
    names = [each.name for each in options_of(EnvSettings) if each.name in recipe]
    return EnvSettings(**{name: from_plain(recipe[name]) for name in names})


def env_as_stored(recipe: Mapping[str, Any], trust_code: bool) -> gymnasium.Env:
    """The environment with the recipe's reset options and filters, to evaluate a policy in."""
    settings = settings_of(recipe, trust_code)
    if recipe.get("vector"):
        raise RlrecError(
            "A batched simulator recorded this dataset, and it may differ from the single "
            f"environment of that name. Make {settings.env} yourself."
        )
    env = make_env(settings)
    if settings.reset_options:
        env = DefaultResetOptions(env, dict(settings.reset_options))
    return FilteredEnv(env, recipe["filters"]) if recipe.get("filters") else env


class DefaultResetOptions(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env: gymnasium.Env, options: dict[str, Any]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, options=options)
        gymnasium.Wrapper.__init__(self, env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options) | (options or {}))
