"""Rendered frames beside the state that the policy acts on."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.utils import RecordConstructorArgs

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.literals import parse_size
from rlrec.base.optional import require
from rlrec.envs.headless import prepare_opengl, prepare_pygame
from rlrec.envs.mujoco_view import MujocoView
from rlrec.envs.simulator import owner_of
from rlrec.filters.resample import resize

_CANNOT_RENDER = (
    "--pixels needs an environment that takes render_mode='rgb_array' and then renders frames."
)


def rendering_arguments(found: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that make an environment render arrays. A factory may see to that itself."""
    if given.get("render_mode", "rgb_array") != "rgb_array":
        raise UsageError("--pixels sets render_mode itself. Drop that --env-arg.")
    prepare_pygame()
    maker: Any = found.entry_point if isinstance(found, EnvSpec) else found
    maker = load_env_creator(maker) if isinstance(maker, str) else maker
    takes_mode = any(
        each.name == "render_mode" or each.kind is each.VAR_KEYWORD
        for each in inspect.signature(maker).parameters.values()
    )
    return {**given, "render_mode": "rgb_array"} if takes_mode else dict(given)


class AddPixels(gymnasium.ObservationWrapper, RecordConstructorArgs):
    """Observations become `{"state": observation, "pixels": frame}`."""

    def __init__(self, env: gymnasium.Env, size: str | None = None) -> None:
        RecordConstructorArgs.__init__(self, size=size)
        gymnasium.ObservationWrapper.__init__(self, env)
        if env.render_mode != "rgb_array":
            raise UsageError(_CANNOT_RENDER)
        self._size = None if size is None else parse_size(size)
        owner = owner_of(env, "mujoco_renderer")
        self._view = owner and MujocoView(owner)
        try:
            shape = self._first_frame().shape
        except BaseException:
            self._close_view()
            raise
        pixels = spaces.Box(0, 255, shape, np.uint8)
        self.observation_space = spaces.Dict([("state", env.observation_space), ("pixels", pixels)])

    def _first_frame(self) -> np.ndarray:
        prepare_pygame()
        if self._view:
            prepare_opengl()
            self._view.activate()
        try:
            # MuJoCo aims its free camera at the first scene that it draws. With a fixed seed here,
            # that does not depend on which episode an instance runs first.
            self.env.reset(seed=0)
            if self._view:
                self._view.set_up(self.env, self._size)
            return self._frame()
        except RlrecError:
            raise
        except Exception as error:
            if "pygame" in str(error):
                require("pygame", "--pixels", "pygame-ce")
            raise RlrecError(f"Cannot render a first frame: {describe_error(error)}") from error

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if self._view:
            self._view.activate()
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._view:
            self._view.activate()
        return super().step(action)

    def render(self) -> Any:
        if self._view:
            self._view.activate()
        return self.env.render()

    def observation(self, observation: Any) -> dict[str, Any]:
        return {"state": observation, "pixels": self._frame()}

    def _frame(self) -> np.ndarray:
        frame = np.asarray(self.env.render())
        if frame.dtype != np.uint8 or frame.ndim not in (2, 3) or not frame.size:
            raise RlrecError(
                f"{_CANNOT_RENDER} This one gave {frame.dtype} of shape {frame.shape}, "
                "not uint8 of shape (height, width, 3)."
            )
        if self._size is None or frame.shape[:2] == (self._size.height, self._size.width):
            return frame
        return resize(frame[None], self._size, height_axis=1)[0]

    def close(self) -> None:
        self._close_view()
        super().close()

    def _close_view(self) -> None:
        if self._view:
            self._view.close()
