"""Looking after the renderer of one of Gymnasium's MuJoCo environments."""

from typing import Any

from rlrec.base.literals import Size
from rlrec.values.types import Env


class MujocoView:
    """Gymnasium draws with whichever OpenGL context is current, and frees buffers in it too.

    With several environments in a process that is another one's, so each call must come after
    `activate`.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._renderer = owner.mujoco_renderer

    def set_up(self, env: Env, size: Size | None) -> None:
        if self._renderer.viewer is not None:
            return  # the environment or a wrapper draws its own observations, and set it up
        if env.unwrapped is self._owner:
            self._follow_robot()
        chosen = env.unwrapped.spec.kwargs if env.unwrapped.spec else {}
        if size and not {"width", "height"} & chosen.keys():
            buffer = self._renderer.model.vis.global_
            self._renderer.width, self._renderer.height = size
            buffer.offwidth, buffer.offheight = size

    def _follow_robot(self) -> None:
        """Gymnasium 1.4 leaves the camera behind, and a running robot is soon out of view."""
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
