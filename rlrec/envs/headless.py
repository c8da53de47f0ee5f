"""Setting up Pygame and OpenGL to draw without a display. What the user has set stays."""

import ctypes.util
import importlib
import os
import sys

from rlrec.base.errors import RlrecError, describe_error

# By the value of MUJOCO_GL: the library, and its Debian packages. OSMesa is tried first, since it
# needs no driver and its frames do not depend on a graphics card.
_BACKENDS = {
    "osmesa": ("OSMesa", "libosmesa6"),
    "egl": ("EGL", "libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri"),
}


def prepare_pygame() -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or SDL would swallow SIGTERM
    if _lacks_display():
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        # Not "dummy", under which highway-env draws nothing.
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")


def prepare_opengl() -> None:
    """Choose MuJoCo's library and try it. Gymnasium's viewer fails with a traceback of its own."""
    _choose_opengl()
    backend = os.environ.get("MUJOCO_GL") or "glfw"
    try:
        if backend == "glfw" and _lacks_display():
            raise RlrecError("there is no display")
        context = importlib.import_module(f"mujoco.{backend}").GLContext(1, 1)
        context.make_current()
        context.free()
    except Exception as error:
        raise explain_opengl_failure(error) from error


def _choose_opengl() -> None:
    """Have MuJoCo use a library that needs no display, if there is one."""
    if sys.platform != "linux" or os.environ.get("MUJOCO_GL"):
        return
    # PyOpenGL serves one platform in a process.
    platform = os.environ.get("PYOPENGL_PLATFORM")
    for backend, (library, _) in _BACKENDS.items():
        if platform in (None, backend) and ctypes.util.find_library(library):
            os.environ["MUJOCO_GL"] = backend
            return
    if _lacks_display():
        raise RlrecError(
            "Without a display MuJoCo needs the system library libOSMesa, which is missing. "
            "On Debian or Ubuntu: apt-get install libosmesa6"
        )


def explain_opengl_failure(error: Exception) -> RlrecError:
    backend = os.environ.get("MUJOCO_GL", "")
    if backend in _BACKENDS:
        library, packages = _BACKENDS[backend]
        advice = (
            f"It needs the system library lib{library} and a driver for it. "
            f"On Debian or Ubuntu: apt-get install {packages}"
        )
    else:
        advice = "Without a display, install libOSMesa (libosmesa6) and set MUJOCO_GL=osmesa."
    cause = " ".join(describe_error(error).split())[:200]
    return RlrecError(f"MuJoCo cannot render with MUJOCO_GL={backend} ({cause}). {advice}")


def _lacks_display() -> bool:
    return sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY"))
