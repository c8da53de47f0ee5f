"""robosuite's tasks as Gymnasium environments. Importing this registers them as robosuite/NAME."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlrec.base.errors import UsageError
from rlrec.envs.cameras import DEFAULT_SIZE, Cameras
from rlrec.envs.families import ROBOSUITE, robosuite_arguments
from rlrec.envs.simulator import simulator_of
from rlrec.values.types import ResetOptions, ResetResult, StepResult

# Importing robosuite sets MUJOCO_GL to EGL, which most machines without a GPU lack.
_chosen_opengl = os.environ.get("MUJOCO_GL", "")
import robosuite  # noqa: E402

os.environ["MUJOCO_GL"] = _chosen_opengl
logging.getLogger("robosuite_logs").setLevel(logging.WARNING)  # it reports on every reset

_OTHER_ASSET = re.compile(r'(?<=file=")/[^"]*')
_HORIZON = 1000
_CAMERA_ADVICE = "Use --camera NAME and --pixel-size."
_OWN_ARGUMENTS = {
    "horizon": "Use --max-episode-steps.",
    "seed": "Use --seed.",
    "hard_reset": "Each episode gets a new scene.",
    "ignore_done": "Use --max-episode-steps.",
    **dict.fromkeys(("use_camera_obs", "has_renderer", "has_offscreen_renderer"), _CAMERA_ADVICE),
    **dict.fromkeys(("camera_names", "camera_heights", "camera_widths"), _CAMERA_ADVICE),
}
"""The arguments of robosuite that rlrec sets itself, and what to do in place of giving each."""


class RobosuiteTask(gymnasium.Env[Any, Any]):
    """A task of robosuite, with the observations that robomimic gives its policies.

    It never terminates, and each step's info says whether the task is solved.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    model_file: str
    """The episode's scene as XML. Its paths begin at robosuite/, or else at the working folder."""

    def __init__(self, name: str, render_mode: str | None = None, **arguments: Any) -> None:
        if taken := [each for each in arguments if each in _OWN_ARGUMENTS]:
            raise UsageError(f"Drop --env-arg {taken[0]}. {_OWN_ARGUMENTS[taken[0]]}")
        self.render_mode = render_mode
        self._camera: Cameras | None = None
        self.task = task = robosuite.make(
            name,
            **robosuite_arguments(name, arguments),
            seed=0,
            ignore_done=True,
            use_camera_obs=False,
            has_renderer=False,
            has_offscreen_renderer=False,
        )
        for observable in task.observation_names:
            if "joint_pos" in observable or "eef_vel" in observable:  # as robomimic does
                task.modify_observable(observable, "active", True)
        self.action_space = spaces.Box(*np.array(task.action_spec, np.float32))
        first = self._observed(task._get_observations(force_update=True))
        boxes = [(key, spaces.Box(-np.inf, np.inf, first[key].shape, np.float64)) for key in first]
        self.observation_space = spaces.Dict(boxes)

    def _observed(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        robots = tuple(robot.robot_model.naming_prefix for robot in self.task.robots)
        own = {k: v for k, v in given.items() if k.startswith(robots) and "proprio-state" not in k}
        own |= {"object": given["object-state"]} if "object-state" in given else {}
        return {key: np.array(value, np.float64) for key, value in own.items()}

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        super().reset(seed=seed)
        task = self.task
        # In place, since the task's robots and samplers all hold this one generator.
        task.rng.bit_generator.state = self.np_random.spawn(1)[0].bit_generator.state
        task.reset()
        # Saving a scene rounds its numbers. The episode runs in the saved one, as a playback will.
        xml, state = task.sim.model.get_xml(), task.sim.get_state().flatten()
        task.reset_from_xml_string(xml)
        task.sim.reset()
        task.sim.set_state_from_flattened(state)
        task.sim.forward()
        own = xml.replace(os.path.dirname(robosuite.__file__), "robosuite")
        self.model_file = _OTHER_ASSET.sub(lambda path: os.path.relpath(path[0]), own)
        return self._observed(task._get_observations(force_update=True)), {}

    def step(self, action: np.ndarray) -> StepResult:
        observation, reward, _, info = self.task.step(action)
        success = bool(self.task._check_success())
        return self._observed(observation), reward, False, False, info | {"success": success}

    def render(self) -> Any:
        self._camera = self._camera or Cameras(
            simulator_of(self, "--pixels"), ["agentview"], DEFAULT_SIZE
        )
        return self._camera.frames()["agentview"][0]

    def close(self) -> None:
        if self._camera:
            self._camera.close()
        self.task.close()


for _name in robosuite.ALL_ENVIRONMENTS:
    gymnasium.register(
        ROBOSUITE + _name,
        f"{__name__}:RobosuiteTask",
        max_episode_steps=_HORIZON,
        kwargs={"name": _name},
    )
