"""Checks that a checkpoint fits an environment, and works out how to feed it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, warn
from rlrec.policies.checkpoints.inputs import Inputs, members, time_key
from rlrec.policies.checkpoints.sb3.saved import Saved
from rlrec.policies.checkpoints.sb3.zoo import Settings
from rlrec.policies.checkpoints.statistics import Statistics
from rlrec.policies.policy import Task

_TIME_FEATURE = "TimeFeatureWrapper"
_DEFAULT_HORIZON = 1000
# Wrappers that rlrec stands in for, and ones that change neither observations nor actions.
_NOT_NEEDED = {
    *(_TIME_FEATURE, "VecFrameStack", "VecTransposeImage", "VecCheckNan"),
    *("Monitor", "VecMonitor", "RecordEpisodeStatistics", "TimeLimit"),
    *("DoneOnSuccessWrapper", "TruncatedOnSuccessWrapper", "DelayedRewardWrapper"),
}
# What does the work of a wrapper under another name.
_SUBSTITUTES = {
    "AtariWrapper": "AtariPreprocessing",
    "FrameStack": "FrameStackObservation",
    "GrayScaleObservation": "GrayscaleObservation",
    "YAMLCompatResizeObservation": "ResizeObservation",
}
Rearrange = Callable[[np.ndarray], np.ndarray]


def is_image(space: spaces.Space) -> bool:
    """Stable-Baselines3's own rule."""
    return (
        isinstance(space, spaces.Box)
        and len(space.shape) == 3
        and space.dtype == np.uint8
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def fit(saved: Saved, settings: Settings | None, task: Task) -> Inputs:
    if settings:
        _check_wrappers(saved.name, settings, task)
    inputs = Inputs(task.observation_space)
    given, trained = members(task.observation_space), members(saved.observation_space)
    if settings and _TIME_FEATURE in settings.wrappers and _TIME_FEATURE not in task.wrappers:
        key = time_key(task.observation_space)
        if isinstance(leaf := given.get(key), spaces.Box) and len(leaf.shape) == 1:
            inputs.horizon = task.max_episode_steps or settings.time_limit or _DEFAULT_HORIZON
            given[key] = spaces.Box(-np.inf, np.inf, (leaf.shape[0] + 1,))
    # The environment may stack frames itself, as the Atari preset does.
    depths = {1, settings.frame_stack if settings else 1}
    if given.keys() != trained.keys() or not any(
        _fit_leaves(inputs, given, trained, depth) for depth in sorted(depths)
    ):
        raise _observations_misfit(saved, settings, inputs, task)
    _check_actions(saved, task)
    return inputs


def with_own_bounds(saved: Saved, task: Task) -> Task:
    """The task with the checkpoint's action bounds, which a filter or an import may have lost."""
    given, trained = task.action_space, saved.action_space
    boxes = isinstance(given, spaces.Box) and isinstance(trained, spaces.Box)
    return replace(task, action_space=trained) if boxes and given.shape == trained.shape else task


def add_statistics(inputs: Inputs, statistics: Statistics, saved: Saved) -> None:
    shapes = {key: leaf.shape or () for key, leaf in members(saved.observation_space).items()}
    for key, axis in inputs.stack_axes.items():
        frame = list(shapes[key])
        frame[axis] //= inputs.stacked_frames
        shapes[key] = tuple(frame)
    statistics.check_fit(shapes, saved.name)
    inputs.statistics = statistics


def warn_of_other_env(path: Path, name: str, task: Task) -> None:
    """HalfCheetah and Walker2d, for one, have the same spaces. Only the file's name tells."""
    named = re.fullmatch(r"(?:[a-z0-9_]+-)?([A-Z].*)-v\d+", path.stem)
    current = re.fullmatch(r"(?:.*[/:])?(.+)-v\d+", task.name)
    if named and current:
        first, second = (re.sub(r"\W", "", match[1]).lower() for match in (named, current))
        if first not in second and second not in first:
            warn(f"By its name, {name} was trained on {named[1]}, not on {task.name}.")


def _check_wrappers(name: str, settings: Settings, task: Task) -> None:
    for wrapper, full_name in settings.wrappers.items():
        if wrapper in _NOT_NEEDED or {wrapper, _SUBSTITUTES.get(wrapper)} & set(task.wrappers):
            continue
        option = "--wrapper " + ":".join(full_name.rsplit(".", 1))
        raise RlrecError(
            f"{name} was trained inside {full_name}, says {settings.path}, and {task.name} is "
            f"not wrapped in it. Add {'--preset atari' if wrapper == 'AtariWrapper' else option}; "
            "or, if the environment does that work itself, remove the wrapper from that file."
        )


def _fit_leaves(inputs: Inputs, given: dict[Any, Any], trained: dict[Any, Any], depth: int) -> bool:
    """If `depth` stacked frames of each leaf make the trained one, note how in `inputs`."""
    layouts, axes = {}, {}
    for key, wanted in trained.items():
        leaf = given[key]
        if not isinstance(wanted, spaces.Box):
            if depth > 1 or not _same_options(leaf, wanted):
                return False
            continue
        image = is_image(wanted)
        if not isinstance(leaf, spaces.Box) or (image and leaf.dtype != np.uint8):
            return False
        frame = list(wanted.shape)
        if depth > 1:
            axes[key] = 0 if image and np.argmin(frame) == 0 else -1
            if not frame or frame[axes[key]] % depth:
                return False
            frame[axes[key]] //= depth
        if leaf.shape != tuple(frame):
            empty = np.empty((0, *leaf.shape))
            found = [f for f in _layouts(leaf.shape) if image and f(empty).shape[1:] == (*frame,)]
            if not found:
                return False
            layouts[key] = found[0]
    inputs.layouts, inputs.stack_axes, inputs.stacked_frames = layouts, axes, depth
    return True


def _layouts(shape: tuple[int, ...]) -> Iterator[Rearrange]:
    """The ways to lay out a batch of images with their channels first or last."""
    if len(shape) == 2:
        yield lambda batch: batch[:, None]
        yield lambda batch: batch[..., None]
    elif len(shape) == 3:
        first = np.argmin(shape) == 0
        yield lambda batch: np.moveaxis(batch, *((1, 3) if first else (3, 1)))
    elif len(shape) == 4:  # frames, height, width, colours
        frames, height, width, colours = shape

        def channels_first(batch: np.ndarray) -> np.ndarray:
            return np.moveaxis(batch, 4, 2).reshape(len(batch), frames * colours, height, width)

        yield channels_first
        yield lambda batch: np.moveaxis(channels_first(batch), 1, 3)


def _same_options(given: Any, trained: Any) -> bool:
    if not isinstance(given, type(trained)) or given.shape != trained.shape:
        return False
    if isinstance(trained, spaces.Discrete):
        return bool(given.n == trained.n)
    return not isinstance(trained, spaces.MultiDiscrete) or (given.nvec == trained.nvec).all()


def _check_actions(saved: Saved, task: Task) -> None:
    given, trained = task.action_space, saved.action_space
    advice = "Use the environment that it was trained on."
    if not isinstance(trained, spaces.Box):
        if _same_options(given, trained):
            return
    elif isinstance(given, spaces.Box) and given.shape == trained.shape:
        if np.allclose(given.low, trained.low) and np.allclose(given.high, trained.high):
            return
        advice = "If it was trained inside RescaleAction or the like, add that as a --wrapper."
    raise RlrecError(
        f"{saved.name} does not fit {task.name}: it gives actions in {trained}, but the "
        f"environment takes {given}. {advice}"
    )


def _observations_misfit(
    saved: Saved, settings: Settings | None, inputs: Inputs, task: Task
) -> RlrecError:
    given, trained = task.observation_space, saved.observation_space
    advice = "Use the environment and the wrappers that it was trained on."
    if inputs.horizon:
        advice = f"One of its inputs is the time feature, which rlrec adds. {advice}"
    elif is_image(trained) and trained.shape and trained.shape[1:] == (84, 84):
        advice += " For Atari, that is --preset atari."
    elif not settings and _ends_in_time_feature(trained, given):
        advice = "Its last input may be the Zoo's time feature: keep its config.yml beside it."
    return RlrecError(
        f"{saved.name} does not fit {task.name}: it takes observations of {_shapes(trained)}, "
        f"but the environment gives {_shapes(given)}. {advice}"
    )


def _ends_in_time_feature(trained: spaces.Space, given: spaces.Space) -> bool:
    return (
        isinstance(trained, spaces.Box)
        and len(given.shape or ()) == 1
        and trained.shape == (sum(given.shape or ()) + 1,)
        and (trained.low[-1], trained.high[-1]) == (0, 1)
    )


def _shapes(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {_shapes(part)}" for key, part in space.items()) + "}"
    if isinstance(space, spaces.Box):
        return f"shape {space.shape}" + (f" in {space.dtype}" if len(space.shape) > 1 else "")
    return str(space)
