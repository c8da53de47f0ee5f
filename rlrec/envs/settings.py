"""The environment's share of a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from rlrec.base.checks import check_flag, whole_number
from rlrec.base.errors import UsageError, suggest
from rlrec.envs.atari import AtariPreset
from rlrec.filters.resample import parse_size

PRESETS = {"atari": AtariPreset}
MAX_ACTION_REPEAT = 10_000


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

    def __post_init__(self) -> None:
        if self.max_episode_steps is not None:
            whole_number(self.max_episode_steps, "--max-episode-steps", 0, 10**15)
        whole_number(self.action_repeat, "--action-repeat", 1, MAX_ACTION_REPEAT)
        check_flag("--pixels", self.pixels)
        check_flag("--sim-state", self.sim_state)
        if self.pixel_size is not None:
            if not self.pixels:
                raise UsageError("--pixel-size is the size of rendered frames. Add --pixels.")
            # One spelling, so that a resume takes 64 and 64x64 for the same recipe.
            object.__setattr__(self, "pixel_size", str(parse_size(self.pixel_size)))
        self.make_preset()

    def make_preset(self) -> AtariPreset | None:
        if self.preset is None:
            if self.preset_args:
                raise UsageError("--preset-arg changes a preset. Add --preset atari.")
            return None
        if self.preset not in PRESETS:
            raise UsageError(
                f"There is no preset {self.preset!r}.{suggest(str(self.preset), PRESETS)} "
                f"The presets are: {', '.join(PRESETS)}."
            )
        return PRESETS[self.preset].from_arguments(self.preset_args)

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any]) -> "EnvSettings":
        """The settings in a manifest's recipe, which leaves out those at their default."""
        return cls(**{each.name: recipe[each.name] for each in fields(cls) if each.name in recipe})
