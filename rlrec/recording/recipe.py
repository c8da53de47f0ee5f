"""A recipe as the manifest keeps it."""

from typing import Any

from rlrec.base.loading import name_of
from rlrec.base.plain import to_plain
from rlrec.options.declare import options_of
from rlrec.options.recipe import Recipe

_KEPT_AT_THEIR_DEFAULT = ("env", "policy", "seed")


def recipe_to_json(recipe: Recipe) -> dict[str, Any]:
    """By the options' names. Defaults are left out, so that a new option changes no manifest."""
    settings, defaults = {}, Recipe()
    for option in options_of(Recipe):
        value = getattr(recipe, option.name)
        if option.name in _KEPT_AT_THEIR_DEFAULT or value != getattr(defaults, option.name):
            convert = name_of if option.kind.is_path else to_plain
            settings[option.name] = (
                list(map(convert, value)) if type(value) is tuple else convert(value)
            )
    return settings
