"""An episode as an mp4 or a gif, from its stored frames or from a replay."""

import contextlib
import math
from fractions import Fraction
from typing import Any

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.generators import globals_restored
from rlrec.base.optional import require
from rlrec.base.types import Progress
from rlrec.base.wording import listed
from rlrec.commands.inspect.drawing import Drawing
from rlrec.commands.inspect.frames import cameras
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import recipe_of_source
from rlrec.datasets.provenance import (
    stored_frame_rate,
)
from rlrec.envs.rebuild import Trust
from rlrec.envs.traits import DEFAULT_FPS
from rlrec.stores.place import Place
from rlrec.values.columns import (
    OBSERVATIONS,
    SOURCES,
)

_SUFFIXES = (".mp4", ".gif")
_MIN_HEIGHT = 240
_MAX_GIF_FPS = 50
"""Browsers show a faster gif at 10 frames a second."""


def check_video(place: Place) -> None:
    """Raises unless the path ends in .mp4 or .gif, and the packages for that are installed."""
    if place.suffix not in _SUFFIXES:
        raise UsageError(f"--video writes {' or '.join(_SUFFIXES)}. End {place} in one of them.")
    require("av", "--video")
    if place.suffix == ".gif":
        require("PIL", "A gif", "pillow")


def write_video(
    contents: Contents,
    episode: int,
    camera: str | None,
    file: str,
    fps: float | None,
    trust: Trust,
    progress: Progress,
) -> tuple[int, str]:
    """Writes one episode to `file`, from its stored frames or else by rendering a replay.

    Returns the number of frames, and the path of the column that they came from or "replay".
    """
    total = int(contents.view.lengths[episode]) + 1
    source = contents.manifest.sources[contents.view.column(SOURCES).values[episode]]
    stored = cameras(contents)
    if found := [each for each in stored if camera is None or each.is_named(camera)]:
        fps = fps or contents.manifest.noted_frame_rate or stored_frame_rate(source, trust)
        with contextlib.closing(_Video(file, fps or DEFAULT_FPS, total, progress)) as video:
            for step, picture in enumerate(found[0].pictures(contents, episode)):
                video.add(step, picture)
        return video.count, found[0].path
    lack = f"{contents.place} holds no frames"
    if camera is not None:
        others = listed(each.path.removeprefix(f"{OBSERVATIONS}/") for each in stored)
        lack += f" of a camera {camera!r}" + (f" (it has {others})" if others else "")
    with globals_restored(), Drawing(contents, episode, camera, trust, lack) as drawing:
        fps = fps or drawing.frame_rate or DEFAULT_FPS / recipe_of_source(source).action_repeat
        with contextlib.closing(_Video(file, fps, total, progress)) as video:
            drawing.draw(video.add)
    return video.count, "replay"


class _Video:
    """Encodes pictures as a video, enlarged if they are small. `count` says how many it has."""

    def __init__(self, file: str, fps: float, total: int, progress: Progress) -> None:
        self._av, self._file, self._is_gif = require("av", "--video"), file, file.endswith(".gif")
        fps = min(fps, _MAX_GIF_FPS) if self._is_gif else fps
        self._rate = Fraction(fps).limit_denominator(1000)
        self._total, self._progress, self.count = total, progress, 0
        self._stream: Any = None

    def add(self, step: int, picture: np.ndarray) -> None:
        """Adds a step's picture. That of step 0 begins the file anew."""
        sides = picture.shape[:2]
        zoom = math.ceil(_MIN_HEIGHT / sides[0]) if max(sides) < 2 * _MIN_HEIGHT else 1
        picture = picture.repeat(zoom, axis=0).repeat(zoom, axis=1)
        if not self._is_gif:  # H.264 halves the colours' resolution, so it needs even sides
            picture = np.pad(picture, [*((0, side * zoom % 2) for side in sides), (0, 0)], "edge")
        if not step:
            self.close()
            codec, colours = ("gif", "pal8") if self._is_gif else ("libx264", "yuv420p")
            self._container = self._av.open(self._file, "w")
            self._stream = self._container.add_stream(codec, rate=self._rate)
            self._stream.height, self._stream.width = picture.shape[:2]
            self._stream.pix_fmt = colours
        content, form = (_with_palette(picture), "pal8") if self._is_gif else (picture, "rgb24")
        frame = self._av.VideoFrame.from_ndarray(content, format=form)
        frame.pts, self.count = step, step + 1
        self._container.mux(self._stream.encode(frame))
        self._progress("frames encoded", self.count, self._total)

    def close(self) -> None:
        if self._stream:
            with self._container:
                self._container.mux(self._stream.encode())
            self._stream = None


def _with_palette(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a picture as indices into its own palette, and that palette as ARGB.

    One palette for a whole gif would need all its frames in memory.
    """
    image = require("PIL.Image", "A gif", "pillow").fromarray(picture).quantize(255)
    colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    argb = np.full((256, 4), 255, np.uint8)
    argb[: len(colours), 1:] = colours
    return np.asarray(image), argb
