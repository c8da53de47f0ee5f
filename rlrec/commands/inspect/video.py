"""An episode as an mp4 or a gif, from its stored frames or from a replay."""

import itertools
import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from rlrec.base.errors import RlrecError, UsageError, WarnOnce, ignore
from rlrec.base.generators import globals_restored
from rlrec.base.optional import require
from rlrec.base.types import Keywords, Progress
from rlrec.base.wording import listed
from rlrec.commands.inspect.frames import cameras
from rlrec.datasets.contents import Contents
from rlrec.datasets.journal.segment import Segment
from rlrec.datasets.journal.segment_table import view_of
from rlrec.datasets.provenance import (
    specs_changing,
    stored_frame_rate,
    transformed,
    why_not_rebuilt,
)
from rlrec.datasets.view import View
from rlrec.envs import traits
from rlrec.envs.rebuild import Trust, settings_of
from rlrec.filters.chain import FilterChain
from rlrec.options.recipe import NOT_RENDERED, EnvSettings
from rlrec.recording.reruns.loop import RerunLoop, Results
from rlrec.recording.reruns.plan import RerunPlan
from rlrec.stores.place import Place
from rlrec.values.columns import (
    OBSERVATIONS,
    REWARDS,
    SEEDS,
    SOURCES,
    final_path,
    paths_under,
)
from rlrec.values.schema import presence
from rlrec.writing.encoder import Encoder
from rlrec.writing.filtering import BlockFilter

_SUFFIXES = (".mp4", ".gif")
_DEFAULT_FPS = 30.0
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
    row = contents.view.read_episodes(episode, episode + 1)
    source = contents.manifest.sources[row[SOURCES].values[0]]
    stored = cameras(contents)
    if found := [each for each in stored if camera is None or each.is_named(camera)]:
        pictures = found[0].pictures(contents, episode)
        fps = fps or stored_frame_rate(source, trust) or _DEFAULT_FPS
        return _encode(pictures, file, fps, total, progress), found[0].path
    lack = f"{contents.place} holds no frames"
    if camera is not None:
        others = listed(each.path.removeprefix(f"{OBSERVATIONS}/") for each in stored)
        lack += f" of a camera {camera!r}" + (f" (it has {others})" if others else "")
    reason = why_not_rebuilt(source)
    if not reason and not presence(row[SEEDS])[0]:
        reason = "no seed is stored"
    if reason:
        raise RlrecError(
            f"{lack}, and its episodes cannot be replayed: {reason}. Record with --pixels."
        )
    settings_of(source["recipe"], trust)  # raises if --trust-code or a credential is needed
    with globals_restored():
        try:
            plan = _RenderingPlan(contents.select(np.array([episode])), trust, camera)
        except RlrecError as error:
            raise RlrecError(f"{lack}, and its environment gives none. {error}") from error
        with plan:
            plan.report_steps = lambda steps: progress("steps replayed", steps, total)
            segment, setup = plan.rerun(), plan.setups[0]
            fps = fps or traits.frame_rate(setup.env) or _DEFAULT_FPS / setup.recipe.action_repeat
    with segment.payload:
        return _encode(_frames_of(view_of(segment)), file, fps, total, progress), "replay"


class _RenderingPlan(RerunPlan):
    """The plan that runs one stored episode again, with rendering switched on."""

    def __init__(self, contents: Contents, trust: Trust, camera: str | None) -> None:
        self._camera = camera
        super().__init__(contents, trust, WarnOnce())

    def changed(self, recorded: EnvSettings) -> EnvSettings:
        """Returns the recorded environment settings, changed to render one camera or view."""
        own_view: Keywords = {"pixels": True, "pixel_size": recorded.pixel_size}
        own_view |= {"cameras": (self._camera,), "pixels": False} if self._camera else {}
        return replace(recorded, **NOT_RENDERED | own_view)

    def is_as_recorded(self, setup: int) -> bool:
        """Returns False, since the added frames make the observations differ from the stored."""
        return False

    def rerun(self) -> Segment:
        """Returns the replayed episode with its frames, or raises if it is not the stored one."""
        segments: list[Segment] = []
        segmenter = self.segmenter(tempfile.gettempdir(), segments.append)
        results = Results(self.backwards())
        with RerunLoop(self, Encoder(self.chain.given_spaces, ignore), segmenter) as loop:
            loop.run(results)
        failure = results.failures.get(0)
        step = failure.step if failure else self._first_differing_step(view_of(segments[0]))
        if step is not None:
            raise RlrecError(
                f"From step {step} on, the replay is not the stored episode, so there is no video "
                "of it. `rlrec verify --replay` says more. --pixels stores the frames as it "
                "records."
            )
        return segments[0]

    def _first_differing_step(self, rerun: View) -> int | None:
        """Returns the first step at which a replay differs from the stored episode, or None.

        Only the length and the approximate rewards are compared, since the frames are only for
        show.
        """
        source, stored = self.recorded[0], self.view.column(REWARDS).values[: rerun.steps]
        differs = np.zeros(rerun.steps, bool)
        differs[-1] = rerun.steps < self.view.steps
        if not transformed(source, REWARDS):
            specs = specs_changing(self.recorded_filters(0), REWARDS)
            chain = FilterChain(specs, *self.chain.given_spaces)
            filters = BlockFilter(chain, ignore)
            state, parts = chain.start(), []
            for _, block in rerun.step_blocks():
                parts.append(filters.steps(block, state)[REWARDS].values)
            is_close = np.isclose(np.concatenate(parts), stored, 1e-3, 1e-6) | np.isnan(stored)
            differs |= ~is_close.reshape(rerun.steps, -1).all(axis=1)
        return int(differs.argmax()) if differs.any() else None


def _frames_of(rerun: View) -> Iterator[np.ndarray]:
    """Yields the rendered frames of a replayed episode, including its final one."""
    (path,) = paths_under(rerun.schema, f"{OBSERVATIONS}/pixels")
    for _, block in rerun.blocks([path, final_path(path)]):
        for column in block.values():
            yield from map(_rgb, column.values)


def _rgb(frame: np.ndarray) -> np.ndarray:
    """Converts a grey, RGB or RGBA frame to RGB."""
    return np.broadcast_to(np.atleast_3d(frame)[..., :3], (*frame.shape[:2], 3))


def _encode(
    pictures: Iterator[np.ndarray], file: str, fps: float, total: int, progress: Progress
) -> int:
    """Encodes pictures as a video, enlarged if they are small, and returns how many there were."""
    av, is_gif = require("av", "--video"), file.endswith(".gif")
    first = next(pictures)
    zoom = math.ceil(_MIN_HEIGHT / first.shape[0]) if max(first.shape) < 2 * _MIN_HEIGHT else 1
    height, width = (side * zoom for side in first.shape[:2])
    # H.264 halves the colours' resolution, so it needs even sides.
    extra = (0, 0) if is_gif else (height % 2, width % 2)
    rate = Fraction(min(fps, _MAX_GIF_FPS) if is_gif else fps).limit_denominator(1000)
    with av.open(file, "w") as container:
        stream = container.add_stream("gif" if is_gif else "libx264", rate=rate)
        stream.height, stream.width = height + extra[0], width + extra[1]
        stream.pix_fmt = "pal8" if is_gif else "yuv420p"
        for count, picture in enumerate(itertools.chain([first], pictures), 1):
            picture = picture.repeat(zoom, axis=0).repeat(zoom, axis=1)
            picture = np.pad(picture, ((0, extra[0]), (0, extra[1]), (0, 0)), "edge")
            content, form = (_with_palette(picture), "pal8") if is_gif else (picture, "rgb24")
            frame = av.VideoFrame.from_ndarray(content, format=form)
            frame.pts = count - 1
            container.mux(stream.encode(frame))
            progress("frames encoded", count, total)
        container.mux(stream.encode())
    return count


def _with_palette(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a picture as indices into its own palette, and that palette as ARGB.

    One palette for a whole gif would need all its frames in memory.
    """
    image = require("PIL.Image", "A gif", "pillow").fromarray(picture).quantize(255)
    colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    argb = np.full((256, 4), 255, np.uint8)
    argb[: len(colours), 1:] = colours
    return np.asarray(image), argb
