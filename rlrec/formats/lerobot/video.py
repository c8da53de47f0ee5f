"""Writing a camera's frames as AV1 videos, and reading any LeRobot video as rows of frames."""

import array
import bisect
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.optional import install_command, require
from rlrec.base.types import JsonObject
from rlrec.base.wording import counted
from rlrec.formats.exporting.features import Feature
from rlrec.formats.importing.rows import Rows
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

if TYPE_CHECKING:
    import av


_DEPTH_BITS, _DEPTH_LEVELS = 12, 4095
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_MAX_SKIPPED_SECONDS = 2
# Only these containers and MP4 are opened, since some others can name further files or addresses.
_CONTAINERS = {".mkv": "matroska", ".webm": "matroska", ".avi": "avi"}


class VideoWriter:
    """Writes a camera's episodes to shared video files, which only its encoding thread touches."""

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
        """Ends the episode, and returns its video file's indices and its start and end times."""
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


class Clip(NamedTuple):
    """Where one camera's frames of an episode lie in a video file, in seconds."""

    episode: int
    file: Path
    start: float
    stop: float | None


class VideoRows:
    """A camera's videos as an array with a frame for each step.

    Step t has frame t of its episode's clip, or the frame at its timestamp if the numbers of steps
    and frames differ. The constructor raises if a step has no frame. Reading forwards needs no
    seek.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        cuts: np.ndarray,
        timestamps: Rows | None,
        fps: float | None,
        feature: JsonObject,
    ) -> None:
        self._clips, self._offsets, self._timestamps = clips, np.append(0, cuts), timestamps
        self._fps, self._feature = fps, feature
        self._starts: dict[Path, list[float]] = defaultdict(list)
        for clip in sorted(clips, key=lambda each: each.start):
            self._starts[clip.file].append(clip.start)
        self._video: _Video | None = None
        self._chosen: tuple[int, np.ndarray] | None = None
        self.has_metres = False
        """Whether the camera gives depth, whose levels were turned into distances."""
        self.shape: tuple[int, ...] = (int(cuts[-1]),)
        try:
            if len({self._checked_size(episode) for episode in range(len(clips))}) > 1:
                raise RlrecError("its videos differ in their size")
            first = self[:1]
        finally:
            self.close()
        self.shape, self.dtype = (*self.shape, *first.shape[1:]), first.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        places = np.arange(*rows.indices(self.shape[0]))
        episodes = self._offsets.searchsorted(places, "right") - 1
        frames = []
        for episode, step in zip(episodes.tolist(), (places - self._offsets[episodes]).tolist()):
            if not self._chosen or self._chosen[0] != episode:
                self._chosen = episode, self._ticks_of(episode)
            frames.append(self._pixels(self._open(episode).frame_at(int(self._chosen[1][step]))))
        return np.stack(frames) if frames else np.empty((0, *self.shape[1:]), self.dtype)

    def close(self) -> None:
        if self._video:
            self._video.close()
        self._video = None

    def _open(self, episode: int) -> "_Video":
        file = self._clips[episode].file
        if not self._video or self._video.file != file:
            self.close()
            self._video = _Video(file)
        return self._video

    def _checked_size(self, episode: int) -> tuple[int, int]:
        """Returns an episode's frame height and width, and raises if a step has no frame."""
        self._ticks_of(episode)
        return self._open(episode).size

    def _ticks_of(self, episode: int) -> np.ndarray:
        """Returns the presentation timestamp of each step's frame, in the video's time base."""
        clip, video = self._clips[episode], self._open(episode)
        start, stop = self._offsets[episode : episode + 2].tolist()
        in_clip, steps = self._frames_of(clip, video, stop - start), stop - start
        ticks, times = video.ticks[in_clip], video.times[in_clip] - clip.start
        if len(ticks) == steps:
            return ticks
        has_other_rate = bool(self._fps) and abs(video.period * (self._fps or 0) - 1) > 0.1
        if len(ticks) and (self._timestamps is not None or self._fps):
            if self._timestamps is None:
                wanted = np.arange(steps) / (self._fps or 1)
            else:
                wanted = self._timestamps[start:stop].astype(float).reshape(steps)
            nearest = ((times[1:] + times[:-1]) / 2 + layout.TOLERANCE_SECONDS).searchsorted(wanted)
            gap = np.abs(times[nearest] - wanted).max()
            is_near = gap <= video.period / 2 + 2 * layout.TOLERANCE_SECONDS
            # If the video has the dataset's frame rate, two steps may share a frame only where
            # the timestamps match exactly.
            is_sure = has_other_rate or gap <= layout.TOLERANCE_SECONDS
            if is_near and (is_sure or (np.diff(nearest) > 0).all()):
                return np.asarray(ticks[nearest])
        if len(ticks) > steps and not has_other_rate:  # GR00T reads it so, and LeRobot cannot
            return ticks[:steps]
        raise RlrecError(
            f"episode {clip.episode} has {counted(steps, 'row')} but {counted(len(ticks), 'frame')}"
            f" in {clip.file.name}, and its timestamps do not say which belong together"
        )

    def _frames_of(self, clip: Clip, video: "_Video", steps: int) -> slice:
        """Returns the indices of a clip's frames in its file. It ends before the next clip."""

        def place(time: float) -> int:
            return int(video.times.searchsorted(time - video.period / 2))

        starts, first, last = self._starts[clip.file], place(clip.start), len(video.times)
        if (following := bisect.bisect_right(starts, clip.start)) < len(starts):
            last = place(starts[following])
        if clip.stop is not None and clip.stop > clip.start:
            stated = place(clip.stop)
            # Some converters state the time of the last frame, which LeRobot does not mind.
            last = min(last, stated + 1 if stated + 1 - first == steps else stated)
        return slice(first, max(first, last))

    def _pixels(self, frame: "av.VideoFrame") -> np.ndarray:
        """Returns a frame as an RGB image, as levels of depth, or as depth in metres."""

        def pixels(form: str) -> np.ndarray:
            return np.asarray(frame.to_ndarray(format=form))

        if not layout.is_depth(self._feature):
            return pixels("rgb24")
        info, bits = layout.camera_info(self._feature), frame.format.components[0].bits
        self.has_metres = bits == _DEPTH_BITS or info.get("video.depth_max") is not None
        if not self.has_metres:
            if bits <= 8 and 3 in self._feature.get("shape", ()):
                return pixels("rgb24")
            return pixels("gray" if bits <= 8 else f"gray{bits}le")[..., None]
        low, high, shift, is_log = (
            default if info.get(f"video.{name}") is None else info[f"video.{name}"]
            for name, default in _DEPTH_DEFAULTS.items()
        )
        share = pixels("gray12le")[..., None] / _DEPTH_LEVELS
        if is_log:
            metres = (low + shift) * ((high + shift) / (low + shift)) ** share - shift
        else:
            metres = low + (high - low) * share
        return np.asarray(metres.astype(np.float32))


class _Video:
    """An open file, and when each of its frames is shown."""

    def __init__(self, file: Path) -> None:
        pyav = require("av", "Importing a LeRobot dataset's video")
        self.file, self._errors = file, pyav.FFmpegError
        kind = _CONTAINERS.get(file.suffix.lower(), "mp4")
        try:
            self._container = pyav.open(str(file.absolute()), format=kind)
            self._stream = stream = self._container.streams.video[0]
            is_cut_off = True
            ticks = array.array("q")
            for packet in (each for each in self._container.demux(stream) if each.size):
                is_cut_off = packet.is_corrupt
                if not packet.is_discard:
                    ticks.append(packet.dts if packet.pts is None else packet.pts)
        except (self._errors, IndexError) as error:
            raise DamagedError(f"{file} is no whole video. Copy it again.") from error
        if is_cut_off:
            self.close()
            raise DamagedError(f"{file} is cut off. Copy it again.")
        self.ticks = np.sort(ticks)
        self.times = self.ticks * float(stream.time_base)
        gaps = np.diff(self.times)
        self.period = float(np.median(gaps)) if len(gaps) else 1 / float(stream.average_rate or 1)
        """The usual seconds from one frame to the next."""
        self.size = stream.height, stream.width
        stream.thread_type = "AUTO"
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._frame: av.VideoFrame | None = None

    def frame_at(self, tick: int) -> "av.VideoFrame":
        """Returns the frame shown at `tick`, and seeks only if that is not shortly ahead."""
        second = int(1 / self._stream.time_base)
        try:
            if not self._frame or not 0 <= tick - self._frame.pts < _MAX_SKIPPED_SECONDS * second:
                # The seek goes back a second, since in HEVC a frame can depend on an earlier key
                # frame.
                self._container.seek(max(int(self.ticks[0]), tick - second), stream=self._stream)
                self._frames = self._container.decode(self._stream)
                self._frame = next(self._frames, None)
            while self._frame and self._frame.pts < tick:
                self._frame = next(self._frames, None)
        except self._errors:
            self._frame = None
        if not self._frame or self._frame.pts != tick:
            raise DamagedError(
                f"The frame at {tick / second:.3f} s of {self.file} does not decode. Copy it again."
            )
        return self._frame

    def close(self) -> None:
        self._container.close()
