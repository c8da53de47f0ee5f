"""ALOHA's simulated tasks without their built-in frames. Importing this registers them.

gym-aloha's own environments draw three large frames in every step, and show no object's pose. These
draw nothing until --camera asks, and are otherwise the same.
"""

import contextlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.envs.headless import opengl_backend

with contextlib.suppress(RlrecError):  # dm_control chooses how to draw when it is imported
    opengl_backend()
from gym_aloha.constants import normalize_puppet_gripper_position
from gym_aloha.env import AlohaEnv

_TASKS = {"TransferCube": "transfer_cube", "Insertion": "insertion"}
_ACTUATORS = [*range(7), *range(8, 15)]
"""The actuator of each action. A gripper's second finger mirrors its first."""
_GRIPPERS = [6, 13]


class AlohaTask(AlohaEnv):  # type: ignore[misc]
    """A task of gym-aloha that observes the joints and the objects' poses."""

    def __init__(self, task: str, render_mode: str = "rgb_array") -> None:
        super().__init__(task, render_mode=render_mode)
        inner, physics = self._env.task, self._env.physics
        inner.get_observation = lambda physics: {
            "agent_pos": inner.get_qpos(physics),
            "environment_state": inner.get_env_state(physics),
        }
        first = inner.get_observation(physics).items()
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-np.inf, np.inf, each.shape, np.float64) for key, each in first}
        )
        # gym-aloha declares -1 to 1, which even the arms' first pose is outside.
        bounds = physics.model.actuator_ctrlrange[_ACTUATORS]
        bounds[_GRIPPERS] = normalize_puppet_gripper_position(bounds[_GRIPPERS])
        self.action_space = spaces.Box(*bounds.T.astype(np.float32))

    def _format_raw_obs(self, observation: Any) -> Any:
        return observation


for _name, _task in _TASKS.items():
    gymnasium.register(
        f"aloha/{_name}", f"{__name__}:AlohaTask", max_episode_steps=300, kwargs={"task": _task}
    )
