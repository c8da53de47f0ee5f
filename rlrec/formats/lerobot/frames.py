"""The frames of a camera's videos, as an array with a row for each step."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import DamagedError
from rlrec.base.optional import require

_DEPTH_LEVELS = 4095
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_MOST_SKIPPED_SECONDS = 2


class Clip(NamedTuple):
    """Where an episode's frames lie."""

    file: Path
    start: float


class VideoRows:
    """A step has the frame at its timestamp, as in LeRobot. Reading forwards needs no seek."""

    def __init__(
        self,
        clips: Sequence[Clip],
        cuts: np.ndarray,
        timestamps: Any,
        fps: float,
        depth: dict[str, Any] | None,
    ) -> None:
        """`depth` is the feature's `info`, if it is a depth map."""
        self._av = require("av", "Importing a LeRobot dataset's video")
        self._clips, self._cuts, self._timestamps = clips, cuts, timestamps
        self._tolerance, self._depth = 0.5 / fps, depth
        self._file: Path | None = None
        self._container: Any = None
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        self.shape: tuple[int, ...] = (int(cuts[-1]),)
        first = self[:1]
        self.shape, self.dtype = (*self.shape, *first.shape[1:]), first.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        episodes = self._cuts.searchsorted(np.arange(start, stop), "right")
        clips, times = (
            (self._clips[each] for each in episodes),
            self._timestamps[start:stop].tolist(),
        )
        frames = (self._frame_at(clip.file, clip.start + time) for clip, time in zip(clips, times))
        return np.stack(list(map(self._pixels, frames)))

    def close(self) -> None:
        if self._container:
            self._container.close()
        self._container = self._file = self._frame = None

    def _frame_at(self, file: Path, time: float) -> Any:
        if file != self._file:
            self.close()
            # As MP4 only, since other containers can name further files or addresses.
            self._container, self._file = self._av.open(str(file.absolute()), format="mp4"), file
            self._container.streams.video[0].thread_type = "AUTO"
        if (
            not self._frame
            or not -self._tolerance < time - self._frame.time < _MOST_SKIPPED_SECONDS
        ):
            stream = self._container.streams.video[0]
            # Early, since in HEVC the frames just before a key frame can depend on the one before.
            self._container.seek(int(max(0, time - 1) / stream.time_base), stream=stream)
            self._frames = self._container.decode(stream)
            self._frame = next(self._frames, None)
        while self._frame and self._frame.time <= time - self._tolerance:
            self._frame = next(self._frames, None)
        if not self._frame or self._frame.time > time + self._tolerance:
            raise DamagedError(f"{file} has no frame at {time:.3f} s. Copy it again.")
        return self._frame

    def _pixels(self, frame: Any) -> np.ndarray:
        if self._depth is None:
            return frame.to_ndarray(format="rgb24")
        low, high, shift, is_log = (
            self._depth.get(f"video.{k}", v) for k, v in _DEPTH_DEFAULTS.items()
        )
        share = frame.to_ndarray(format="gray12le")[..., None] / _DEPTH_LEVELS
        if is_log:
            metres = (low + shift) * ((high + shift) / (low + shift)) ** share - shift
        else:
            metres = low + (high - low) * share
        return metres.astype(np.float32)
