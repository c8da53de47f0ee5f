"""Drawing a MuJoCo scene: from its named cameras, or with Gymnasium's own renderer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import UsageError, suggest
from rlrec.base.literals import Size
from rlrec.envs.headless import new_opengl_context
from rlrec.envs.simulator import MujocoSimulator, is_dm_control, simulator_of
from rlrec.values.types import Env

FREE = "free"
"""The name of MuJoCo's default view, which is not a camera of the model."""
DEFAULT_SIZE = Size(256, 256)
_MAX_GEOMS = 10_000


def camera_names(simulator: MujocoSimulator) -> list[str]:
    """Returns the names of the model's cameras in order. An unnamed one goes by its number."""
    model = simulator.model
    return [model.camera(index).name or str(index) for index in range(model.ncam)]


class Cameras:
    """Draws a scene from named cameras, in an OpenGL context that it makes for the first frame."""

    def __init__(
        self, simulator: MujocoSimulator, names: Sequence[str], size: Size, is_fast: bool = False
    ) -> None:
        import mujoco

        self._mujoco, self._simulator, self._size = mujoco, simulator, size
        self._names, self._is_fast = names, is_fast
        known = [*camera_names(simulator), FREE]
        for name in names:
            if name not in known:
                raise UsageError(
                    f"There is no camera {name!r}.{suggest(name, known)} "
                    f"The cameras are: {', '.join(known)}."
                )
        self._opengl: Any = None
        self._model: Any = None
        self._context: Any = None

    def scene_has_changed(self) -> None:
        """Makes the next frame upload the terrain again, since a reset can generate a new one."""
        if self._model is not None and self._model.nhfield:
            self._model = None

    def frames(self, with_depth: bool = False) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
        """Returns each camera's image and, with `with_depth`, each pixel's distance in metres."""
        frames = {}

        def draw_all() -> np.ndarray:
            frames.update({name: self._draw(name, with_depth) for name in self._names})
            self._simulator.resume_own_context()
            return frames[self._names[0]][0]

        self._simulator.show_scene(draw_all)
        return frames

    def _draw(self, name: str, with_depth: bool) -> tuple[np.ndarray, np.ndarray | None]:
        mujoco, (width, height) = self._mujoco, self._size
        model = self._activate()
        camera, names = mujoco.MjvCamera(), camera_names(self._simulator)
        mujoco.mjv_defaultFreeCamera(model, camera)
        if name in names:
            camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, names.index(name)
        everything, viewport = mujoco.mjtCatBit.mjCAT_ALL, mujoco.MjrRect(0, 0, width, height)
        data, options, scene = self._simulator.data, self._simulator.scene_options(), self._scene
        mujoco.mjv_updateScene(model, data, options, None, camera, everything, scene)
        mujoco.mjr_render(viewport, scene, self._context)
        image = np.empty((height, width, 3), np.uint8)
        mujoco.mjr_readPixels(image, None, viewport, self._context)
        return image[::-1], self._depth(model, viewport)[::-1] if with_depth else None

    def _depth(self, model: Any, viewport: Any) -> np.ndarray:
        """Returns the depth map, from a pass in flat colours that has no haze or anti-aliasing."""
        mujoco, scene = self._mujoco, self._scene
        flat = [int(mujoco.mjtRndFlag.mjRND_SEGMENT), int(mujoco.mjtRndFlag.mjRND_IDCOLOR)]
        scene.flags[flat] = True
        mujoco.mjr_render(viewport, scene, self._context)
        scene.flags[flat] = False
        buffer = np.empty((viewport.height, viewport.width), np.float32)
        self._context.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR  # the more exact one
        mujoco.mjr_readPixels(None, buffer, viewport, self._context)
        near, far = (model.stat.extent * each for each in (model.vis.map.znear, model.vis.map.zfar))
        nearness = buffer.astype(np.float64)
        if scene.camera[0].orthographic:
            return np.asarray((far + nearness * (near - far)).astype(np.float32))
        return np.asarray((1 / (1 / far + nearness * (1 / near - 1 / far))).astype(np.float32))

    def _activate(self) -> Any:
        """Makes the OpenGL context current, and returns the model, which a reset may replace."""
        mujoco, model = self._mujoco, self._simulator.model
        self._opengl = self._opengl or new_opengl_context(*self._size)
        self._opengl.make_current()
        if model is not self._model:
            if self._context:
                self._context.free()
            self._context = self._new_context(model)
            mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
            self._scene = mujoco.MjvScene(model, _MAX_GEOMS)
            if self._is_fast:
                for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
                    self._scene.flags[effect] = False
            self._model = model
        return model

    def _new_context(self, model: Any) -> Any:
        """Returns a rendering context of the frames' size, and leaves the model as it was."""
        frame, quality = model.vis.global_, model.vis.quality
        original = frame.offwidth, frame.offheight, quality.shadowsize, quality.offsamples
        frame.offwidth, frame.offheight = self._size
        if self._is_fast:
            quality.shadowsize = quality.offsamples = 0
        context = self._mujoco.MjrContext(model, self._mujoco.mjtFontScale.mjFONTSCALE_100)
        frame.offwidth, frame.offheight, quality.shadowsize, quality.offsamples = original
        return context

    def close(self) -> None:
        if self._opengl:
            self._opengl.make_current()
            if self._context:
                self._context.free()
            self._opengl.free()
            self._opengl = self._context = self._model = None
            self._simulator.resume_own_context()


class MujocoView:
    """Looks after the renderer of one of Gymnasium's MuJoCo environments.

    Gymnasium draws and frees buffers in whichever OpenGL context is current, which may be another
    environment's. So each call of the environment must come after `activate`.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._renderer = owner.mujoco_renderer

    def set_up(self, env: Env, size: Size | None) -> None:
        """Chooses the renderer's camera and frame size, unless it has drawn already."""
        if self._renderer.viewer is not None:
            return  # the environment or a wrapper draws its own observations, and set it up
        if env.unwrapped is self._owner:
            self._follow_robot()
        env_arguments = env.unwrapped.spec.kwargs if env.unwrapped.spec else {}
        if size and not {"width", "height"} & env_arguments.keys():
            buffer = self._renderer.model.vis.global_
            self._renderer.width, self._renderer.height = size
            buffer.offwidth, buffer.offheight = size

    def _follow_robot(self) -> None:
        """Chooses the `track` camera, since a running robot leaves Gymnasium 1.4's default view."""
        model = self._renderer.model
        cameras = [model.camera(index).name for index in range(model.ncam)]
        chosen = (getattr(self._owner, name, None) for name in ("camera_id", "camera_name"))
        if "track" in cameras and all(each is None for each in chosen):
            self._renderer.camera_id = cameras.index("track")

    def activate(self) -> None:
        if self._renderer.viewer is not None:
            self._renderer.viewer.make_context_current()

    def close(self) -> None:
        viewer = self._renderer._viewers.pop("rgb_array", None)
        if viewer is not None:
            # Not `viewer.close`, which ends GLFW for the whole process.
            viewer.make_context_current()
            viewer.con.free()
            viewer.free()
            self._renderer.viewer = None


def screen_camera(env: Env) -> str:
    """Returns the camera that shows what a MuJoCo environment's own `render` would."""
    names = camera_names(simulator_of(env, "--camera"))
    if names and is_dm_control(env):
        return names[0]
    return "track" if "track" in names else FREE
