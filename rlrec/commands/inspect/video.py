"""An episode as an mp4 or a gif, from its stored frames or from a replay."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.generators import globals_restored
from rlrec.base.optional import require
from rlrec.base.progress import Progress
from rlrec.commands.inspect.frames import cameras
from rlrec.datasets.contents import Contents
from rlrec.datasets.provenance import transformed
from rlrec.envs import traits
from rlrec.envs.rebuild import Trust, settings_of, stored_frame_rate, usable
from rlrec.filters.chain import FilterChain
from rlrec.filters.rows import row_of
from rlrec.options.recipe import NOT_RENDERED
from rlrec.recording.action_forms import stored_actions
from rlrec.recording.rebuilt import own_reset_options, rebuild, why_not_rebuilt
from rlrec.recording.setup import RunSetup
from rlrec.stores.place import Place
from rlrec.values.columns import ACTIONS, REWARDS, SEEDS, SOURCES, paths_under
from rlrec.values.schema import presence

SUFFIXES = (".mp4", ".gif")
DEFAULT_FPS = 30.0
_MIN_HEIGHT = 240
_MAX_GIF_FPS = 50
"""Browsers show a faster gif at 10 frames a second."""


def check_video(place: Place) -> None:
    if place.suffix not in SUFFIXES:
        raise UsageError(f"--video writes {' or '.join(SUFFIXES)}. End {place} in one of them.")
    require("av", "--video")
    if place.suffix == ".gif":
        require("PIL", "A gif", "pillow")


def write_video(
    contents: Contents,
    episode: int,
    file: str,
    fps: float | None,
    trust: Trust,
    progress: Progress,
) -> tuple[int, str]:
    """Returns how many frames it has, and the column that they came from or else "replay"."""
    total = int(contents.view.lengths[episode]) + 1
    row = contents.view.read_episodes(episode, episode + 1)
    source = contents.manifest.sources[row[SOURCES].values[0]]
    if found := cameras(contents):
        pictures = found[0].pictures(contents, episode)
        fps = fps or stored_frame_rate(source, trust) or DEFAULT_FPS
        return _encode(pictures, file, fps, total, progress), found[0].path
    reason = why_not_rebuilt(source) or (None if presence(row[SEEDS])[0] else "no seed is stored")
    if reason:
        raise RlrecError(
            f"{contents.place} holds no frames, and its episodes cannot be replayed: {reason}. "
            "Record with --pixels."
        )
    settings = settings_of(source["recipe"], trust)
    own_view: dict[str, Any] = {"pixels": True, "pixel_size": settings.pixel_size}
    with globals_restored():
        try:
            setup = rebuild(source, replace(settings, **NOT_RENDERED | own_view))
        except RlrecError as error:
            raise RlrecError(
                f"{contents.place} holds no frames, and its environment gives none. {error}"
            ) from error
        with setup:
            space = setup.observation_space if settings.pixels else setup.observation_space["state"]
            chain = FilterChain(
                usable(source["recipe"], trust).get("filters", []), space, setup.action_space
            )
            reset = int(row[SEEDS].values[0]), own_reset_options(row, trust)
            pictures = _replayed(contents, episode, reset, setup, chain)
            fps = fps or traits.frame_rate(setup.env) or DEFAULT_FPS / settings.action_repeat
            frames = _encode(pictures, file, fps, total, progress)
    return frames, "replay"


def _replayed(
    contents: Contents, episode: int, reset: tuple[int, Any], setup: RunSetup, chain: FilterChain
) -> Iterator[np.ndarray]:
    view, env, filters = contents.view, setup.new_env(), chain.start()
    start, stop = view.offsets[episode : episode + 2].tolist()
    source = view.read_episodes(episode, episode + 1, [SOURCES])[SOURCES].values[0]
    is_relabelled = bool(transformed(contents.manifest.sources[source], REWARDS))
    yield _rgb(env.reset(*reset)[0]["pixels"])
    for first, block in view.step_blocks(paths_under(view.schema, ACTIONS, REWARDS), start, stop):
        actions = stored_actions(contents.action_space, block)
        for row, stored in enumerate(block[REWARDS].values):
            action = filters.restore_action(row_of(contents.action_space, actions, row))
            observation, reward, terminated, truncated, _ = env.step(action)
            yield _rgb(observation["pixels"])
            early = (terminated or truncated) and first + row + 1 < stop
            reward = filters.rewards(np.array([reward]))[0]
            is_unknown = is_relabelled or np.isnan(stored).all()
            is_same = is_unknown or np.allclose(reward, stored, 1e-3, 1e-6, True)
            if early or not is_same:
                raise RlrecError(
                    f"From step {first + row - start} on, the replay is not the stored episode, so "
                    "there is no video of it. `rlrec verify --replay` says more. --pixels stores "
                    "the frames as it records."
                )


def _rgb(frame: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.atleast_3d(frame)[..., :3], (*frame.shape[:2], 3))


def _encode(
    pictures: Iterator[np.ndarray], file: str, fps: float, total: int, progress: Progress
) -> int:
    av, is_gif = require("av", "--video"), file.endswith(".gif")
    first = next(pictures)
    zoom = -(-_MIN_HEIGHT // first.shape[0]) if max(first.shape) < 2 * _MIN_HEIGHT else 1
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
    """Each frame has its own palette, since one for all would need all of them in memory."""
    image = require("PIL.Image", "A gif", "pillow").fromarray(picture).quantize(255)
    colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    argb = np.full((256, 4), 255, np.uint8)
    argb[: len(colours), 1:] = colours
    return np.asarray(image), argb
