"""A recipe with --vector, built."""

from typing import Any

from rlrec.base.errors import Notify, UsageError
from rlrec.base.generators import seed_globals
from rlrec.base.loading import name_of
from rlrec.envs.vector import (
    autoreset_mode,
    default_num_envs,
    lanes_and_spaces,
    make_vector_env,
    own_setting,
    vector_cap,
)
from rlrec.options.recipe import Recipe
from rlrec.policies.policy import Task
from rlrec.recording.seeds import Seeds
from rlrec.recording.setup import SAFETY_CAP, RunSetup


class VectorSetup(RunSetup):
    """Its `env` is a batched simulator."""

    def __init__(self, recipe: Recipe, num_envs: int | None, notify: Notify) -> None:
        self._num_envs = num_envs or default_num_envs(recipe.env)
        super().__init__(recipe, notify)

    def _recipe_json(self) -> dict[str, Any]:
        return super()._recipe_json() | {"vector": self._num_envs}

    def _make_env(self, recipe: Recipe | None = None) -> Any:
        # Simulators seed their lanes with this plus 0, 1, 2 and so on, and want 31 bits.
        self.simulator_seed = Seeds(self.recipe.seed).for_reset(0) // 2
        seed_globals(self.recipe.seed)
        return make_vector_env(self.recipe, self._num_envs, self.simulator_seed)

    def _look_at(self, env: Any) -> tuple[Any, Any, Task]:
        self.lanes, observation_space, action_space = lanes_and_spaces(env)
        if (own_setting(env, "batch_size") or self.lanes) != self.lanes:
            raise UsageError("--vector steps all environments together. Leave batch_size unset.")
        self.mode = autoreset_mode(env, self.recipe.autoreset_mode)
        settings, spec = self.recipe, getattr(env, "spec", None)
        cap = vector_cap(settings, getattr(spec, "max_episode_steps", None))
        name = getattr(spec, "id", name_of(settings.env))
        return (
            observation_space,
            action_space,
            Task(name, observation_space, action_space, cap),
        )

    @property
    def cap(self) -> int | None:
        lifted = self.recipe.max_episode_steps == 0
        return None if lifted else self.task.max_episode_steps or SAFETY_CAP
