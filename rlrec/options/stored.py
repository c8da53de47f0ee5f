"""A recipe as JSON in a manifest, and back. Unlike the other options, this imports NumPy."""

from dataclasses import dataclass

from rlrec.base.devices import AUTO, CPU, CUDA
from rlrec.base.loading import name_of
from rlrec.base.plain import from_plain, to_plain
from rlrec.base.types import JsonObject
from rlrec.options.declare import options_of
from rlrec.options.recipe import Recipe

_KEPT_AT_THEIR_DEFAULT = ("env", "policy", "seed")
_DEFAULTS = {each.name: getattr(Recipe(), each.name) for each in options_of(Recipe)}


@dataclass(frozen=True)
class StoredRecipe(Recipe):
    """A run's settings as read from a manifest. Options that it lacks are at their defaults.

    They are not checked, since an import knows only some of them. Nor are they trusted to name
    code: only `settings_of` in `envs/rebuild.py` gives settings to make an environment from.
    """

    env: str = ""
    """The id or spec of the environment, or empty text if that is not known."""
    run_seed: int | None = None
    """The value of --seed, or None if `collect` did not record the episodes."""
    lanes: int = 0
    """How many environments the batched simulator stepped at once, or 0 without `vector`."""

    def __post_init__(self) -> None:
        pass

    @property
    def replay_device(self) -> str:
        """The --device with which a simulator gives the recorded bits, where that can be had."""
        return AUTO if self.device == CUDA else CPU


def recipe_to_json(recipe: Recipe) -> JsonObject:
    """Returns the options by name, without defaults, so that a new option changes no manifest."""
    settings = {}
    for option in options_of(Recipe):
        value = getattr(recipe, option.name)
        if option.name in _KEPT_AT_THEIR_DEFAULT or value != _DEFAULTS[option.name]:
            convert = name_of if option.kind.is_path and type(value) is not int else to_plain
            settings[option.name] = (
                list(map(convert, value)) if type(value) is tuple else convert(value)
            )
    return settings


def recipe_from_json(stored: JsonObject) -> StoredRecipe:
    """Returns the recipe of a manifest. A Python object in it is an `Unrebuildable`."""
    settings = dict(_DEFAULTS)
    for name in stored.keys() & settings.keys():
        value = from_plain(stored[name], allow_objects=True)
        settings[name] = tuple(value) if type(value) is list else value
    lanes = settings["vector"]  # a manifest has the number of lanes in place of true
    settings.update(env=settings["env"] or "", vector=bool(lanes))
    return StoredRecipe(**settings, run_seed=stored.get("seed"), lanes=lanes or 0)
