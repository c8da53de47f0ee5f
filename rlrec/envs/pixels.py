"""Rendered frames beside the state that the policy acts on."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.literals import Size, parse_size
from rlrec.base.optional import require
from rlrec.base.types import Keywords
from rlrec.envs.cameras import DEFAULT_SIZE, FREE, Cameras, MujocoView, camera_names
from rlrec.envs.headless import prepare_opengl, prepare_pygame
from rlrec.envs.lookup import FoundEnv, constructor_of
from rlrec.envs.simulator import is_dm_control, owner_of, simulator_of
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.filters.resample import resize
from rlrec.values.spaces import map_space
from rlrec.values.types import Env, ResetOptions, ResetResult, Space, StepResult, Value

SCREEN_SIZE = "400x400"
"""The size at which MuJoCo draws for the page."""
_CANNOT_RENDER = (
    "--pixels needs an environment that takes render_mode='rgb_array' and then renders frames."
)


def rendering_arguments(found: FoundEnv, given: Mapping[str, Any]) -> Keywords:
    """Adds `render_mode="rgb_array"` to an environment's arguments, if its constructor takes it."""
    if given.get("render_mode", "rgb_array") != "rgb_array":
        raise UsageError("--pixels sets render_mode itself. Drop that --env-arg.")
    prepare_pygame()
    takes_mode = any(
        each.name == "render_mode" or each.kind is each.VAR_KEYWORD
        for each in inspect.signature(constructor_of(found)).parameters.values()
    )
    return {**given, "render_mode": "rgb_array"} if takes_mode else dict(given)


def as_rgb(frame: np.ndarray) -> np.ndarray:
    """Converts a grey, RGB or RGBA frame to RGB."""
    return np.broadcast_to(np.atleast_3d(frame)[..., :3], (*frame.shape[:2], 3))


class AddFrames(RebuildableWrapper, gymnasium.ObservationWrapper[Any, Any, Any]):
    """Makes each observation a dict of the environment's own, as `state`, and rendered frames."""

    is_blank = False
    """While this is set, nothing is rendered and the frames hold zeros."""

    def _add_spaces(self, **frames: Space) -> None:
        """Sets the observation space to `state` and these frames, and prepares blank frames."""
        self.observation_space = spaces.Dict(
            [("state", self.env.observation_space), *frames.items()]
        )
        self._blank = {
            key: map_space(lambda _, leaf: np.zeros(leaf.shape, leaf.dtype), space, key)
            for key, space in frames.items()
        }

    def observation(self, observation: Value) -> dict[str, Value]:
        return {"state": observation, **(self._blank if self.is_blank else self.frames())}

    def frames(self) -> dict[str, Value]:
        raise NotImplementedError


class AddCameras(AddFrames):
    """Adds `pixels`, and optionally `depth`, with a frame for each named MuJoCo camera."""

    def __init__(
        self,
        env: Env,
        names: Sequence[str],
        size: str | None = None,
        depth: bool = False,
        fast: bool = False,
    ) -> None:
        super().__init__(env, names=list(names), size=size, depth=depth, fast=fast)
        self._names, self._depth = names, depth
        width, height = own_size = DEFAULT_SIZE if size is None else parse_size(size)
        self._cameras = Cameras(simulator_of(env, "--camera"), names, own_size, fast)
        leaves: dict[str, Space] = {"pixels": spaces.Box(0, 255, (height, width, 3), np.uint8)}
        if depth:
            leaves["depth"] = spaces.Box(0, np.inf, (height, width), np.float32)
        self._add_spaces(
            **{key: spaces.Dict([(name, leaf) for name in names]) for key, leaf in leaves.items()}
        )

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        self._cameras.scene_has_changed()
        return super().reset(seed=seed, options=options)

    def frames(self) -> dict[str, Value]:
        images, depths = zip(*self._cameras.frames(self._depth).values())
        frames = {"pixels": dict(zip(self._names, images))}
        return frames | {"depth": dict(zip(self._names, depths))} if self._depth else frames

    def close(self) -> None:
        self._cameras.close()
        super().close()


class AddPixels(AddFrames):
    """Adds `pixels`, with the frame that the environment's `render` gives."""

    def __init__(self, env: Env, size: str | None = None) -> None:
        super().__init__(env, size=size)
        if env.render_mode != "rgb_array":
            raise UsageError(_CANNOT_RENDER)
        self._size = None if size is None else parse_size(size)
        owner = None if is_dm_control(env) else owner_of(env, "mujoco_renderer")
        self._view = owner and MujocoView(owner)
        self._cameras: Cameras | None = None
        # Dm_control chose its OpenGL library on import, maybe one that cannot draw.
        if is_dm_control(env):
            self._use_own_camera()
        try:
            shape = self._first_frame().shape
        except BaseException:
            self._close_view()
            raise
        self._add_spaces(pixels=spaces.Box(0, 255, shape, np.uint8))

    def _use_own_camera(self) -> None:
        """Draws dm_control with the camera in its `render_kwargs`, or else with its first one."""
        simulator = simulator_of(self.env, "--pixels")
        render_kwargs = vars(self.env.unwrapped)["render_kwargs"]
        camera = render_kwargs.get("camera_id", 0)
        self._camera = (
            camera if isinstance(camera, str) else [*camera_names(simulator), FREE][camera]
        )
        size = self._size or Size(render_kwargs.get("width", 320), render_kwargs.get("height", 240))
        self._cameras = Cameras(simulator, [self._camera], size)

    def _first_frame(self) -> np.ndarray:
        """Resets the environment once, sets up its renderer, and returns a frame."""
        prepare_pygame()
        if self._view:
            prepare_opengl()
            self._view.activate()
        try:
            # MuJoCo aims its free camera at the first scene that it draws. With a fixed seed here,
            # that does not depend on which episode an instance runs first.
            generator = copy.deepcopy(self.env.unwrapped._np_random)
            self.env.reset(seed=0)
            self.env.unwrapped._np_random = generator  # for one that is seeded only when built
            if self._view:
                self._view.set_up(self.env, self._size)
            return self._frame()
        except RlrecError:
            raise
        except Exception as error:
            if "pygame" in str(error):
                require("pygame", "--pixels", "pygame-ce")
            raise RlrecError(f"Cannot render a first frame: {describe_error(error)}") from error

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        if self._view:
            self._view.activate()
        if self._cameras:
            self._cameras.scene_has_changed()
        return super().reset(seed=seed, options=options)

    def step(self, action: Value) -> StepResult:
        if self._view:
            self._view.activate()
        return super().step(action)

    def render(self) -> Any:
        if self._cameras:
            return self._cameras.frames()[self._camera][0]
        if self._view:
            self._view.activate()
        return self.env.render()

    def frames(self) -> dict[str, Value]:
        return {"pixels": self._frame()}

    def _frame(self) -> np.ndarray:
        frame = np.asarray(self.render())
        if frame.dtype != np.uint8 or frame.ndim not in (2, 3) or not frame.size:
            raise RlrecError(
                f"{_CANNOT_RENDER} This one gave {frame.dtype} of shape {frame.shape}, "
                "not uint8 of shape (height, width, 3)."
            )
        if self._size is None or frame.shape[:2] == (self._size.height, self._size.width):
            return frame
        return np.asarray(resize(frame[None], self._size, height_axis=1)[0])

    def close(self) -> None:
        self._close_view()
        super().close()

    def _close_view(self) -> None:
        for renderer in filter(None, (self._view, self._cameras)):
            renderer.close()
