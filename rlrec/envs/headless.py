"""Setting up Pygame and OpenGL to draw without a display. What the user has set stays."""

import ctypes.util
import functools
import glob
import importlib
import os
import subprocess
import sys
from typing import Any

from rlrec.base.errors import RlrecError, describe_error

# The library and the Debian packages for each value of MUJOCO_GL. OSMesa is tried first, since it
# needs no driver and its frames do not depend on a graphics card.
_BACKENDS = {
    "osmesa": ("OSMesa", "libosmesa6"),
    "egl": ("EGL", "libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri"),
}
GPU_DEVICES = ("/dev/nvidia[0-9]*", "/dev/dri/renderD*")


def prepare_pygame() -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or SDL would swallow SIGTERM
    if _lacks_display():
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        # Not "dummy", under which highway-env draws nothing.
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")


def prepare_opengl() -> None:
    """Chooses MuJoCo's OpenGL library and tries it, so that a failure gets a clear message."""
    new_opengl_context(1, 1).free()


def new_opengl_context(width: int, height: int) -> Any:
    backend = opengl_backend()
    try:
        if backend == "glfw" and _lacks_display():
            raise RlrecError("there is no display")
        # PyOpenGL can keep the frame that imported it. A context that a variable here held would
        # then live until exit, where MuJoCo 3 fails to free it a second time.
        return _made_current(importlib.import_module(f"mujoco.{backend}").GLContext(width, height))
    except Exception as error:
        raise explain_opengl_failure(error) from error


def _made_current(context: Any) -> Any:
    context.make_current()
    return context


def opengl_backend() -> str:
    _choose_opengl()
    return os.environ.get("MUJOCO_GL") or "glfw"


def prefer_gpu() -> None:
    """Has MuJoCo use EGL if there is a GPU on which it works, and nothing is chosen yet."""
    is_chosen = os.environ.get("MUJOCO_GL") or os.environ.get("PYOPENGL_PLATFORM")
    if not is_chosen and any(map(glob.glob, GPU_DEVICES)) and _egl_works():
        os.environ["MUJOCO_GL"] = "egl"


@functools.cache
def _egl_works() -> bool:
    """Tries EGL in another process, since a process that has tried it can use nothing else."""
    code = "import mujoco; mujoco.GLContext(1, 1).make_current()"
    command, variables = [sys.executable, "-c", code], os.environ | {"MUJOCO_GL": "egl"}
    return subprocess.run(command, env=variables, capture_output=True).returncode == 0


def _choose_opengl() -> None:
    """Has MuJoCo use a library that needs no display, if there is one."""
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
