"""What a trainer can take, and the filter that would make a dataset fit."""

import math
import shlex
from collections.abc import Iterable
from typing import TypeGuard, cast

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.wording import listed
from rlrec.datasets.provenance import transformed
from rlrec.formats.exporting.aligned import own_path
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import ACTIONS, JSON, OBSERVATIONS, REWARDS, ColumnType
from rlrec.values.spaces import widest_box
from rlrec.values.types import Space

_OWN_FILTER = "Add a --filter of your own that {}, or export as parquet or npz."
_CHANNELS = (1, 3, 4)
# A smaller uint8 matrix is a board or a stack of vectors.
_SMALLEST_GREY_IMAGE = 16


def key_of(path: str) -> str:
    """Returns a leaf of the observations as a filter names it, or "" for the whole observation."""
    key = path.partition("/")[2]
    return key.replace(",", "%2C").replace("=", "%3D")


def filter_option(name: str, path: str = OBSERVATIONS) -> str:
    """Returns the option --filter that applies a filter to one leaf of the observations."""
    if key := key_of(path):
        named = name in ("drop", "pick")
        name = f"{name}:{key}" if named else f"{name}{',' if ':' in name else ':'}key={key}"
    return f"--filter {shlex.quote(name)}"


def refuse_leaf(job: Job, path: str, what: str) -> None:
    """Raises for a leaf of the observations or actions that no built-in filter can convert."""
    if path.startswith(OBSERVATIONS) and len(job.observations) > 1:
        job.refuse(f"{path}, which {what}", f"Add {filter_option('drop', path)}.")
    job.refuse(f"{path}, which {what}", _OWN_FILTER.format("makes an array of it"))


def need_numbers(job: Job, paths: Iterable[str]) -> None:
    for path in paths:
        kind = job.view.schema[path]
        if kind.is_text:
            refuse_leaf(job, path, "has no fixed shape" if kind.dtype == JSON else "is text")


def need_one_observation(job: Job) -> None:
    """Raises unless the observation is one array of numbers, and suggests the filter to add."""
    paths = list(job.observations)
    if paths == [OBSERVATIONS]:
        need_numbers(job, paths)
        return
    numeric = [path for path in paths if not job.view.schema[path].is_text]
    if not numeric:
        need_numbers(job, paths)
    drops = [filter_option("drop", path) for path in paths if path not in numeric]
    flatten = " ".join([*drops, filter_option("flatten")])
    largest = max(numeric, key=lambda path: job.view.schema[path].row_bytes)
    job.refuse(
        f"an observation of several parts ({listed(map(key_of, paths))})",
        f"Add {flatten} for one vector, or {filter_option('pick', largest)} for one part.",
    )


def need_one_action(job: Job) -> None:
    if list(job.actions) != [ACTIONS]:
        job.refuse("an action of several parts", _OWN_FILTER.format("makes one array of it"))
    need_numbers(job, [ACTIONS])


def need_scalar_rewards(job: Job) -> None:
    if shape := job.view.schema[REWARDS].shape:
        job.refuse(f"rewards of shape {shape}", _OWN_FILTER.format("makes one number of each"))


def need_agent_actions(job: Job) -> Space:
    """Returns the action space, and raises unless it is Discrete, or a Box from -1 to 1."""
    need_one_action(job)
    space = job.contents.action_space
    if not isinstance(space, spaces.Discrete | spaces.Box):
        job.refuse(
            f"{type(space).__name__} actions", _OWN_FILTER.format("makes them Discrete or a Box")
        )
    if isinstance(space, spaces.Discrete) and space.start:
        job.notes.append(f"Actions count from 0: add {space.start} for the environment's.")
    need_unit_actions(job, [ACTIONS])
    return space


def need_unit_actions(job: Job, paths: Iterable[str]) -> None:
    """Raises if these columns of actions exceed -1 to 1, unless --raw-actions allows that."""
    if job.options.raw_actions:
        return
    action_spaces = job.actions
    is_unchanged_import = job.came_from_format and not any(
        transformed(s, ACTIONS) for s in job.sources
    )
    boxes = [each for each in action_spaces.values() if isinstance(each, spaces.Box)]
    can_scale = all(box.is_bounded() for box in boxes if box.dtype.kind == "f")
    for path in paths:
        space, name = action_spaces.get(path), own_path(path)
        if path in action_spaces and (is_unchanged_import or not isinstance(space, spaces.Box)):
            continue
        if path not in action_spaces and is_like_action(
            job.contents.action_space, job.view.schema[path]
        ):
            space = job.contents.action_space
        is_bounded = space is not None and _has_bounds(space)
        if space is not None and is_bounded and ((space.low != -1) | (space.high != 1)).any():
            problem = f"the bounds of {name} are {space.low.min():g} and {space.high.max():g}"
            is_scalable = can_scale and space.dtype.kind == "f"
        elif (
            not (is_bounded and path in action_spaces) and (largest := largest_size(job, path)) > 1
        ):
            unknown = "" if is_bounded else ", whose bounds are unknown,"
            problem, is_scalable = (
                f"the values of {name}{unknown} reach a size of {largest:g}",
                False,
            )
        else:
            continue
        advice = "Add --raw-actions to export them as they are"
        if is_scalable:
            advice = (
                "Add --filter scale-actions, and scale the trained policy's actions back. "
                "Or add --raw-actions to export them as they are"
            )
        elif path in action_spaces:
            advice += ", or a --filter of your own that scales them"
        raise RlrecError(f"The policies of {job.format} act from -1 to 1, but {problem}. {advice}.")


def is_like_action(space: Space | None, kind: ColumnType) -> TypeGuard[spaces.Box]:
    """Returns whether `space` is a Box with as many numbers as a row of this column type."""
    return isinstance(space, spaces.Box) and math.prod(kind.shape) == math.prod(space.shape)


def _has_bounds(box: spaces.Box) -> bool:
    return box.is_bounded() and box != widest_box(box.shape, box.dtype)


def largest_size(job: Job, path: str) -> float:
    """Returns the largest absolute value in a column of numbers."""
    blocks = (block[path].values for _, block in job.view.step_blocks([path]))
    return float(max(np.nanmax(np.abs(each, dtype=np.float64), initial=0) for each in blocks))


def action_indices(job: Job, actions: np.ndarray) -> np.ndarray:
    """Returns Discrete actions counted from 0, and raises if one is outside the space."""
    space = cast(spaces.Discrete, job.contents.action_space)
    indices: np.ndarray = actions.astype(np.int64) - int(space.start)
    outside = (indices < 0) | (indices >= space.n) | (indices + int(space.start) != actions)
    if outside.any():
        job.refuse(
            f"the action {actions[outside][0]}, which is not in {space}",
            _OWN_FILTER.format("maps it into the space"),
        )
    return indices


def is_image(kind: ColumnType) -> bool:
    if len(kind.shape) == 2:
        return kind.dtype == "uint8" and min(kind.shape) >= _SMALLEST_GREY_IMAGE
    return len(kind.shape) == 3 or _is_stack_of_one(kind.shape)


def _is_stack_of_one(shape: tuple[int, ...]) -> bool:
    """Returns whether a shape is (1, H, W, C), as under the Atari preset with `stack=1`."""
    return len(shape) == 4 and shape[0] == 1


def refuse_shape(job: Job, path: str) -> None:
    shape = job.view.schema[path].shape
    advice = f"Add {filter_option('flatten', path)}."
    if len(shape) > 3:
        advice += " To keep a stack of images, make them grey first, with --filter grey."
    job.refuse(f"{path} of shape {shape}, which is neither a vector nor an image", advice)


def channels_first(images: np.ndarray) -> np.ndarray:
    """Returns a batch of images as (N, C, H, W). A stack of grey frames counts as channels."""
    if images.ndim == 3:
        return images[:, None]
    if _is_stack_of_one(images.shape[1:]):
        images = images[:, 0]
    return np.moveaxis(images, -1, 1) if images.shape[-1] in _CHANNELS else images


def channels_last(images: np.ndarray) -> np.ndarray:
    return np.moveaxis(channels_first(images), 1, -1)
