"""The environment's share of a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class EnvSettings:
    env: Any
    """An id, `module:id`, `file.py:name`, or a class or factory."""
    env_args: Mapping[str, Any] = field(default_factory=dict)
    reset_options: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[Any, ...] = ()
    max_episode_steps: int | None = None
    action_repeat: int = 1
    preset: str | None = None
    preset_args: Mapping[str, Any] = field(default_factory=dict)
    pixels: bool = False
    pixel_size: str | None = None
    sim_state: bool = False

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any]) -> "EnvSettings":
        """The settings in a manifest's recipe, which leaves out those at their default."""
        return cls(**{each.name: recipe[each.name] for each in fields(cls) if each.name in recipe})
