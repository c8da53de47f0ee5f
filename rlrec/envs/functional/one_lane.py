"""One episode at a time of a JAX simulator, as a Gymnasium environment that can draw."""

from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.tree import Tree, map_leaves
from rlrec.envs.cameras import DEFAULT_SIZE, FREE, Cameras, camera_names
from rlrec.envs.functional.lanes import FunctionalLanes, StepByStep
from rlrec.envs.functional.libraries import MujocoTask, innermost
from rlrec.envs.simulator import MujocoSimulator
from rlrec.values.types import ResetOptions, ResetResult, StepResult, Value


class OneLane(gymnasium.Env[Any, Any]):
    """Plays each episode in the sub-environment (lane) of its seed, and ignores the other lanes.

    The whole batch is stepped, since only that gives the recorded bits. If the simulator has a
    MuJoCo model, `model` and `data` show the lane's scene, for cameras to draw.
    """

    def __init__(
        self, lanes: FunctionalLanes, time_limit: int | None, render_mode: str | None
    ) -> None:
        self._lanes, self.render_mode = lanes, render_mode
        self._time_limit, self._steps = time_limit, 0
        self._simulator = StepByStep(lanes, lambda seed: lanes, lanes.autoreset_mode)
        self.observation_space = lanes.single_observation_space
        self.action_space = lanes.single_action_space
        self.metadata = {"render_modes": ["rgb_array"], **lanes.metadata}
        self._lane, self._task = 0, innermost(lanes.functional)
        self._cameras: Cameras | None = None
        self._pose: Callable[[Tree], dict[str, Any]] | None = None
        if isinstance(self._task, MujocoTask) and self._task.mujoco_model is not None:
            import mujoco

            self.model, self._pose = self._task.mujoco_model, self._task.pose
            self.data = mujoco.MjData(self.model)

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**30)) if seed is None else seed
        if options or seed >= 2**31:
            raise UsageError("A JAX simulator takes a seed below 2**31, and no reset options.")
        self._lane, self._steps = seed % self._lanes.num_envs, 0
        observation, info = self._own(self._simulator.begin(seed - self._lane, {}))
        self._place_bodies()
        return observation, info

    def step(self, action: Value) -> StepResult:
        count = self._lanes.num_envs
        actions = map_leaves(lambda each: np.repeat(np.asarray(each)[None], count, axis=0), action)
        result = self._own(self._simulator.step(actions, np.ones(count, bool)))
        observation, reward, terminated, truncated, info = result
        self._place_bodies()
        self._steps += 1
        # Unlike Gymnasium's TimeLimit, a recording does not truncate what has just terminated.
        truncated |= self._steps == self._time_limit and not terminated
        return observation, reward, bool(terminated), bool(truncated), info

    def _own(self, batches: Tree) -> Tree:
        return jax.tree.map(lambda rows: np.asarray(rows)[self._lane].copy(), batches)

    def _place_bodies(self) -> None:
        """Sets MuJoCo's own data to the lane's state, if the simulator has a model."""
        if self._pose:
            import mujoco

            for name, values in self._own(self._pose(self._simulator.states)).items():
                getattr(self.data, name)[:] = values
            mujoco.mj_forward(self.model, self.data)

    def render(self) -> Any:
        """Draws the lane: a MuJoCo model from its first camera, and anything else as it can."""
        if not self._pose:
            state = jax.tree.map(lambda rows: rows[self._lane], self._simulator.states)
            return np.asarray(self._lanes.functional.render(state))
        if self._cameras is None:
            scene = MujocoSimulator(self, self)
            self._cameras = Cameras(scene, [*camera_names(scene), FREE][:1], DEFAULT_SIZE)
        ((frame, _),) = self._cameras.frames().values()
        return frame

    def close(self) -> None:
        if self._cameras:
            self._cameras.close()
