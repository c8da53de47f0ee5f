"""Making an environment again from a manifest, which is not trusted to name code."""

import re
from collections.abc import Mapping
from typing import Any

from rlrec.base.errors import RlrecError
from rlrec.base.plain import from_plain
from rlrec.envs.settings import EnvSettings
from rlrec.filters.chain import runs_user_code

# Some environments import, load or evaluate what an argument names. These words cannot do that.
_HARMLESS_TEXT = re.compile(r"[\w -]*")


def code_named_by(recipe: Mapping[str, Any]) -> list[str]:
    """What in a recipe would be imported, or might be, if its environment were rebuilt."""
    arguments = [recipe.get("env_args", {}), recipe.get("reset_options", {})]
    return [
        *([recipe["env"]] if ":" in recipe["env"] else []),
        *recipe.get("wrappers", []),
        *(spec for spec in recipe.get("filters", []) if runs_user_code([spec])),
        *(text for text in _texts(arguments) if not _HARMLESS_TEXT.fullmatch(text)),
    ]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [text for member in members for text in _texts(member)]
    return [value] if isinstance(value, str) else []


def settings_of(recipe: Mapping[str, Any], trust_code: bool) -> EnvSettings:
    """The environment of a source's recipe. The recipe's `filters` are safe to build after this."""
    if not recipe.get("env"):
        raise RlrecError("The dataset does not say how to make its environment.")
    if not trust_code and (named := code_named_by(recipe)):
        raise RlrecError(
            f"Making this environment would load what the dataset names: {', '.join(named)}. "
            "If you trust it, add --trust-code (in Python, trust_code=True)."
        )
    return EnvSettings.from_recipe({name: from_plain(value) for name, value in recipe.items()})
