"""Checks that a checkpoint fits an environment, and works out how to feed it."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, warn
from rlrec.base.types import Keywords
from rlrec.policies.checkpoints.network import Inputs, Key, parts_by_key, time_key
from rlrec.policies.checkpoints.sb3.environment import TIME_FEATURE, check_environment
from rlrec.policies.checkpoints.sb3.saved import Saved
from rlrec.policies.checkpoints.sb3.zoo import Settings
from rlrec.policies.checkpoints.statistics import Statistics
from rlrec.policies.policy import Task
from rlrec.values.types import Space

_DEFAULT_HORIZON = 1000
Rearrange = Callable[[np.ndarray], np.ndarray]


def is_image(space: Space) -> bool:
    """Returns whether Stable-Baselines3 takes a space for one of images."""
    return (
        isinstance(space, spaces.Box)
        and len(space.shape) == 3
        and space.dtype == np.uint8
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def fit(saved: Saved, settings: Settings | None, task: Task) -> Inputs:
    """Returns how to turn the task's observations into a checkpoint's, and raises if none can."""
    if settings:
        check_environment(saved.name, settings, task)
    inputs = Inputs(task.observation_space)
    given, trained = parts_by_key(task.observation_space), parts_by_key(saved.observation_space)
    timers = [each for each in settings.wrappers if each.name == TIME_FEATURE] if settings else []
    if timers and TIME_FEATURE not in task.wrappers:
        key = time_key(task.observation_space)
        if isinstance(leaf := given.get(key), spaces.Box) and len(leaf.shape) == 1:
            inputs.horizon = _horizon(timers[0].arguments, task)
            given[key] = spaces.Box(-np.inf, np.inf, (leaf.shape[0] + 1,))
    # The environment may stack frames itself, as the Atari preset does.
    depths = {1, settings.frame_stack if settings else _stacked_frames_by_bounds(given, trained)}
    if given.keys() != trained.keys() or not any(
        _fit_leaves(inputs, given, trained, depth) for depth in sorted(depths)
    ):
        raise _observations_misfit(saved, settings, inputs, task)
    if inputs.stacked_frames > 1 and not settings:
        warn(
            f"By the bounds of its observations, {saved.name} was trained inside VecFrameStack, so "
            f"it is given the last {inputs.stacked_frames}."
        )
    _check_actions(saved, task)
    return inputs


def with_own_bounds(saved: Saved, task: Task) -> Task:
    """Returns the task with the checkpoint's action bounds, which a dataset may have lost."""
    given, trained = task.action_space, saved.action_space
    boxes = isinstance(given, spaces.Box) and isinstance(trained, spaces.Box)
    return replace(task, action_space=trained) if boxes and given.shape == trained.shape else task


def as_sb3_counts(saved: Saved, task: Task) -> Task:
    """Returns the task with each discrete space's `start` shifted as the checkpoint needs it.

    Stable-Baselines3 ignores `start`: it sends an action's index as the action, and takes an
    observed value as an index. So `start` becomes the environment's `start` less that of training,
    which matches the choices by their order.
    """

    def counted(given: Space, trained: Any) -> Space:
        if isinstance(given, spaces.Dict):
            return spaces.Dict([(key, counted(part, trained[key])) for key, part in given.items()])
        if not isinstance(given, spaces.Discrete | spaces.MultiDiscrete):
            return given
        shifted = copy.copy(given)
        shifted.start = given.start - trained.start
        if np.any(shifted.start):
            warn(f"{saved.name} was trained on {trained}. Its options go to {given} in order.")
        return shifted

    actions = counted(task.action_space, saved.action_space)
    if np.any(getattr(saved.action_space, "start", 0)) and not task.values_only:
        warn(
            f"Stable-Baselines3 counts actions from 0 wherever the space starts. "
            f"{saved.name} sends them as it did in training, and so can leave {task.action_space}."
        )
    observations = counted(task.observation_space, saved.observation_space)
    return replace(task, observation_space=observations, action_space=actions)


def add_statistics(inputs: Inputs, statistics: Statistics, saved: Saved) -> None:
    """Adds statistics to `inputs`, before or after the stacking of frames, by their shape."""
    shapes = {key: leaf.shape or () for key, leaf in parts_by_key(saved.observation_space).items()}
    inputs.statistics, inputs.normalises_stack = statistics, statistics.fits(shapes)
    for key, axis in () if inputs.normalises_stack else inputs.stack_axes.items():
        frame = list(shapes[key])
        frame[axis] //= inputs.stacked_frames
        shapes[key] = tuple(frame)
    statistics.check_fit(shapes, saved.name)


def _stacked_frames_by_bounds(given: dict[Key, Space], trained: dict[Key, Space]) -> int:
    """Returns how many frames VecFrameStack stacked, by how it repeated the bounds, or else 1."""
    for key, stack in trained.items():
        frame = given.get(key)
        if (
            isinstance(frame, spaces.Box)
            and isinstance(stack, spaces.Box)
            and len(frame.shape) == 1
        ):
            depth = stack.low.size // max(1, frame.low.size)
            # Gymnasium's unbounded values were once the largest float32.
            bounds = [np.minimum(each.high.astype(float), 1e30) for each in (frame, stack)]
            if len(set(bounds[0])) > 1 and np.array_equal(np.repeat(bounds[0], depth), bounds[1]):
                return depth
    return 1


def _horizon(arguments: Keywords, task: Task) -> float:
    """Returns the number of steps that TimeFeatureWrapper counts down from."""
    if arguments.get("test_mode"):  # the feature then stays at 1
        return math.inf
    return task.max_episode_steps or int(arguments.get("max_steps") or _DEFAULT_HORIZON)


def _fit_leaves(
    inputs: Inputs, given: dict[Key, Space], trained: dict[Key, Space], depth: int
) -> bool:
    """Returns whether `depth` stacked frames of each `given` space match the `trained` space.

    If they do, it sets the frame stacking and the images' axis order in `inputs`.
    """
    layouts, axes = {}, {}
    for key, wanted in trained.items():
        leaf = given[key]
        if not isinstance(wanted, spaces.Box):
            if depth > 1 or not _same_choices(leaf, wanted):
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
    """Yields the functions that put the channels of a batch of such images first or last."""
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


def _same_choices(given: Any, trained: Any) -> bool:
    """Returns whether two discrete spaces are of one kind, with the same numbers of choices."""
    if not isinstance(given, type(trained)) or given.shape != trained.shape:
        return False
    if isinstance(trained, spaces.Discrete):
        return bool(given.n == trained.n)
    return not isinstance(trained, spaces.MultiDiscrete) or (given.nvec == trained.nvec).all()


def _check_actions(saved: Saved, task: Task) -> None:
    """Raises unless the environment's action space matches the checkpoint's."""
    given, trained = task.action_space, saved.action_space
    advice = "Use the environment that it was trained on."
    if not isinstance(trained, spaces.Box):
        if _same_choices(given, trained):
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
    """Returns the error for observations that do not fit, with a guess at what is missing."""
    given, trained = task.observation_space, saved.observation_space
    advice = "Use the environment and the wrappers that it was trained on."
    if inputs.horizon:
        advice = f"One of its inputs is the time feature, which rlrec adds. {advice}"
    elif is_image(trained) and trained.shape and trained.shape[1:] == (84, 84):
        advice += " For Atari, that is --preset atari."
    elif not settings and _ends_in_time_feature(trained, given):
        advice = "Its last input may be the Zoo's time feature: keep its config.yml beside it."
    elif not settings and (depth := _frames_to_fill(trained, given)):
        advice += f" For VecFrameStack, put a config.yml beside it that says frame_stack: {depth}."
    return RlrecError(
        f"{saved.name} does not fit {task.name}: it takes observations of {_shapes_text(trained)}, "
        f"but the environment gives {_shapes_text(given)}. {advice}"
    )


def _frames_to_fill(trained: Space, given: Space) -> int | None:
    """Returns how many `given` observations make one `trained` one, or None unless several."""
    depth, rest = divmod(math.prod(trained.shape or ()), max(1, math.prod(given.shape or ())))
    return depth if isinstance(given, spaces.Box) and depth > 1 and not rest else None


def _ends_in_time_feature(trained: Space, given: Space) -> bool:
    return (
        isinstance(trained, spaces.Box)
        and len(given.shape or ()) == 1
        and trained.shape == (sum(given.shape or ()) + 1,)
        and (trained.low[-1], trained.high[-1]) == (0, 1)
    )


def _shapes_text(space: Space) -> str:
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {_shapes_text(part)}" for key, part in space.items()) + "}"
    if isinstance(space, spaces.Box):
        return f"shape {space.shape}" + (f" in {space.dtype}" if len(space.shape) > 1 else "")
    return str(space)
