"""The MuJoCo simulator inside an environment: finding it, and recording its state."""

import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.loading import inherits_from
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.values.types import Env, Info, ResetOptions, ResetResult, StepResult, Value

MUJOCO_INFO = "mujoco"
"""The key of the info that holds all that restoring a step takes."""
_BODY_POSES = ("xpos", "xquat", "xipos")
_MAX_ROBOSUITE_WRAPPERS = 8


def parts_of(env: Any) -> list[Any]:
    """Returns the innermost environment, and any that it holds, as a maze holds a robot."""
    outer = getattr(env, "unwrapped", env)
    # Gymnasium's own hold none. Asking for `__dict__` slows every later access to an attribute.
    if type(outer).__module__.startswith("gymnasium."):
        return [outer]
    members = getattr(outer, "__dict__", {}).values()
    return [outer, *(each.unwrapped for each in members if isinstance(each, gymnasium.Env))]


def owner_of(env: Env, attribute: str) -> Any:
    """Returns the innermost environment, or one that it holds, that has `attribute`, or None."""
    return next((each for each in parts_of(env) if hasattr(each, attribute)), None)


class MujocoSimulator:
    """Access to an environment's current MuJoCo model and data, and to how it draws them.

    This base class is for environments that have `model` and `data`, as Gymnasium's do.
    """

    def __init__(self, env: Env, owner: Any) -> None:
        self._parts, self._owner = parts_of(env), owner
        self._renderer = getattr(owner_of(env, "mujoco_renderer"), "mujoco_renderer", None)
        # Gymnasium's own `render` only calls the renderer.
        has_own_render = not type(self._parts[0]).render.__module__.startswith("gymnasium.")
        self._sets_scene_up = self._renderer is not None and has_own_render

    @property
    def model(self) -> Any:
        return self._owner.model

    @property
    def data(self) -> Any:
        return self._owner.data

    def scene_options(self) -> Any:
        """Returns the MjvOption that the environment draws with, which says what is visible."""
        import mujoco

        if viewer := getattr(self._renderer, "viewer", None):
            if getattr(viewer, "_markers", None):
                raise RlrecError(
                    "The environment adds markers to its own viewer, and --camera cannot draw "
                    "them. Use --pixels, with --env-arg camera_name=NAME."
                )
            return viewer.vopt
        options = mujoco.MjvOption()
        for flag, value in getattr(self._renderer, "_vopt", {}).items():
            options.flags[flag] = value
        return options

    def show_scene(self, draw: Callable[[], np.ndarray]) -> None:
        """Calls `draw` on the scene as the environment's own `render` sets it up.

        Fetch, for one, moves its goal's marker in `render`. So `render` runs on a copy of the data,
        which keeps it from changing the next step, with `draw` in place of its renderer.
        """
        images = []
        if self._sets_scene_up:

            def render(*arguments: Any, **options: Any) -> np.ndarray:
                images.append(draw())
                return images[-1].copy()

            data, spare = self.data, copy.copy(self.data)
            with contextlib.ExitStack() as stack:
                stack.enter_context(_replaced(self._renderer, "render", render))
                for part in self._parts:
                    stack.enter_context(_replaced(part, "render_mode", "rgb_array"))
                    if vars(part).get("data") is data:
                        stack.enter_context(_replaced(part, "data", spare))
                self._parts[0].render()
        if not images:
            self._sets_scene_up = False  # the environment's `render` draws in some other way
            draw()

    def resume_own_context(self) -> None:
        """Makes the environment's OpenGL context current again, in case it draws observations."""
        if viewer := getattr(self._renderer, "viewer", None):
            viewer.make_context_current()


class _DmControl(MujocoSimulator):
    """Access to the MuJoCo model, data and drawing options of a dm_control environment."""

    @property
    def model(self) -> Any:
        return self._owner.physics.model.ptr

    @property
    def data(self) -> Any:
        return self._owner.physics.data.ptr

    def scene_options(self) -> Any:
        import mujoco

        options = mujoco.MjvOption()
        options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False
        return getattr(self._owner, "render_kwargs", {}).get("scene_option") or options

    def resume_own_context(self) -> None:
        # Without a display, dm_control draws on a thread of its own, where its context stays
        # current. Were it current here too, this thread would use it after that one had freed it.
        contexts = self._owner.physics._contexts
        if contexts and contexts.gl.thread is threading.current_thread():
            contexts.gl._platform_make_current()


class _Robosuite(MujocoSimulator):
    """Access to the MuJoCo model, data and drawing options of a robosuite environment."""

    @property
    def model(self) -> Any:
        return self._owner.sim.model._model

    @property
    def data(self) -> Any:
        return self._owner.sim.data._data

    def scene_options(self) -> Any:
        import mujoco

        if context := self._owner.sim._render_context_offscreen:
            return context.vopt
        options = mujoco.MjvOption()
        options.geomgroup[:2] = self._owner.render_collision_mesh, self._owner.render_visual_mesh
        return options

    def resume_own_context(self) -> None:
        if context := self._owner.sim._render_context_offscreen:
            context.gl_ctx.make_current()


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an object's attribute another value, and restores it on exit."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def simulator_of(env: Env, flag: str) -> MujocoSimulator:
    """Returns an environment's MuJoCo simulator, or refuses the option `flag` if it has none."""
    if is_dm_control(env):
        return _DmControl(env, env.unwrapped)
    if inherits_from(env.unwrapped, "gym_aloha"):
        return _DmControl(env, vars(env.unwrapped)["_env"])
    if task := robosuite_task(env):
        return _Robosuite(env, task)
    owner = owner_of(env, "data")
    if owner is None or not hasattr(owner.data, "qpos"):
        raise UsageError(f"{flag} is for MuJoCo environments, and this is none. Drop it.")
    return MujocoSimulator(env, owner)


def robosuite_task(env: Any) -> Any:
    """Returns the robosuite environment inside a GymWrapper or a user's adapter, or None."""
    if not (base := sys.modules.get("robosuite.environments.base")):
        return None
    outer = parts_of(env)[0]
    candidates = [outer, *getattr(outer, "__dict__", {}).values()]
    for _ in range(_MAX_ROBOSUITE_WRAPPERS):
        if tasks := [each for each in candidates if isinstance(each, base.MujocoEnv)]:
            return tasks[0]
        # Its wrappers keep what they wrap as `env`.
        candidates = [getattr(each, "__dict__", {}).get("env") for each in candidates]
    return None


def is_dm_control(env: Env) -> bool:
    return type(env.unwrapped).__module__.startswith("shimmy.dm_control")


def keep_log_out_of_working_folder() -> None:
    """Sends MuJoCo's warnings to standard error only, and not to MUJOCO_LOG.TXT."""
    import mujoco

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(lambda message: print(f"MuJoCo: {message}", file=sys.stderr))


class SimState(RebuildableWrapper):
    """Adds MuJoCo's state to each info, as it is when that info's observation is returned.

    `qpos` and `qvel` are the joints' positions and velocities. `mujoco` holds the full integration
    state, and the poses of the bodies. The poses lag the joints by one physics step, so they cannot
    be worked out from the state, and Fetch and Ant read them. A task of robosuite also gets its
    scene in the reset's info, as `model_file`.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._simulator = simulator_of(env, "--sim-state")

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        observation, info = self.env.reset(seed=seed, options=options)
        if inherits_from(self.env.unwrapped, "rlrec", "RobosuiteTask"):
            info = {**info, "model_file": vars(self.env.unwrapped)["model_file"]}
        return observation, self._with_state(info)

    def step(self, action: Value) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._with_state(info)

    def _with_state(self, info: Info) -> Info:
        import mujoco

        model, data = self._simulator.model, self._simulator.data
        joints = {"qpos": data.qpos.copy(), "qvel": data.qvel.copy()}
        for key in info.keys() & {*joints, MUJOCO_INFO}:
            if key == MUJOCO_INFO or not np.array_equal(info[key], joints[key], equal_nan=True):
                raise RlrecError(f"The info has a different {key} of its own. Drop --sim-state.")
        everything = mujoco.mjtState.mjSTATE_INTEGRATION
        state = np.empty(mujoco.mj_stateSize(model, everything))
        mujoco.mj_getState(model, data, state, everything)
        poses = {name: getattr(data, name).copy() for name in _BODY_POSES}
        return {**info, **joints, MUJOCO_INFO: {"state": state, **poses}}
