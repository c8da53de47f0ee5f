"""Writing a camera's frames as AV1 videos, at LeRobot's own settings."""

import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import install_command, require
from rlrec.base.types import JsonObject
from rlrec.formats.exporting.features import Feature
from rlrec.formats.lerobot import layout

ENCODER, PIXEL_FORMAT = "libsvtav1", "yuv420p"
SETTINGS = {"g": 2, "crf": 30, "preset": 12}
SIDES = range(32, 8193)
"""The heights and widths that are encoded as video. SVT-AV1 3 crashes on smaller frames."""
MAX_FPS = 240
"""The highest frame rate for which SVT-AV1 opens a stream."""
# A file ends with the episode that passes either limit. Its size on disk is not used, since that
# depends on the threads' timing.
FILE_PIXEL_BYTES, FILE_FRAMES = 1 << 33, 1 << 16
_BLOCKS_UNDER_WAY = 4


class VideoWriter:
    """Writes a camera's episodes to shared video files. Only its own thread touches those."""

    def __init__(self, folder: str, camera: Feature, fps: float) -> None:
        self._av = require("av", "A LeRobot dataset's video")
        if ENCODER not in self._av.codecs_available:
            raise RlrecError(
                f"This build of PyAV lacks {ENCODER}. Add --lossless, or upgrade it with: "
                + install_command("--upgrade", "av")
            )
        os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings
        self._folder, self._camera, self._fps = folder, camera, fps
        self._frames_in_file = min(FILE_FRAMES, FILE_PIXEL_BYTES // math.prod(camera.shape))
        self._file = self._frames = self._episode_start = 0
        self._container: Any = None
        self._thread = ThreadPoolExecutor(1)
        self._under_way: deque[Future[None]] = deque()

    def info(self) -> JsonObject:
        """Returns the camera's `info` for `meta/info.json`."""
        height, width, channels = self._camera.shape
        facts: JsonObject = {
            "height": height,
            "width": width,
            "channels": channels,
            "fps": self._fps,
        }
        facts |= {"codec": "av1", "pix_fmt": PIXEL_FORMAT, **SETTINGS}
        return {f"video.{name}": each for name, each in facts.items()} | {"has_audio": False}

    def add(self, frames: np.ndarray) -> None:
        """Queues frames for encoding. They are not copied, so the caller must not change them."""
        if not self._frames:
            self._submit(self._open, self._file)
        self._submit(self._encode, frames, self._frames, self._episode_start)
        self._frames += len(frames)

    def end_episode(self) -> JsonObject:
        """Returns the episode's columns that say where its frames lie."""
        prefix = f"videos/{self._camera.name}/"
        place = layout.file_indices(self._file, prefix) | {
            f"{prefix}from_timestamp": self._episode_start / self._fps,
            f"{prefix}to_timestamp": self._frames / self._fps,
        }
        if self._frames >= self._frames_in_file:
            self.end_file()
        self._episode_start = self._frames
        return place

    def end_file(self) -> None:
        if self._frames:
            self._submit(self._flush)
            self._file, self._frames = self._file + 1, 0

    def wait(self, but_for: int = 0) -> None:
        """Waits until at most `but_for` jobs are left in the thread, and raises their errors."""
        while len(self._under_way) > but_for:
            self._under_way.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _submit(self, function: Callable[..., None], *arguments: object) -> None:
        self._under_way.append(self._thread.submit(function, *arguments))
        self.wait(but_for=_BLOCKS_UNDER_WAY)

    def _open(self, number: int) -> None:
        name = layout.VIDEO.format(video_key=self._camera.name, **layout.file_indices(number))
        (path := Path(self._folder, name).absolute()).parent.mkdir(parents=True, exist_ok=True)
        self._container = self._av.open(str(path), "w", options={"movflags": "faststart"})
        rate = Fraction(self._fps).limit_denominator(10_000)
        options = {name: str(value) for name, value in SETTINGS.items()}
        self._stream = stream = self._container.add_stream(ENCODER, rate, options=options)
        stream.height, stream.width, stream.pix_fmt = *self._camera.shape[:2], PIXEL_FORMAT

    def _encode(self, frames: np.ndarray, first: int, episode_start: int) -> None:
        for number, pixels in enumerate(frames, first):
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = number
            if number == episode_start:  # so that no frame is coded from another episode's
                frame.pict_type = self._av.video.frame.PictureType.I
            self._container.mux(self._stream.encode(frame))

    def _flush(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()
        self._container = self._stream = None
