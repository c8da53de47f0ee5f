"""What ONNX, TorchScript and torch.export models share: how they are fed and read."""

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.devices import CUDA
from rlrec.base.errors import RlrecError, describe_error, warn
from rlrec.base.tree import map_leaves
from rlrec.policies import distributions
from rlrec.policies.checkpoints import Request
from rlrec.policies.checkpoints.network import (
    GPU_ROWS,
    Checkpoint,
    Inputs,
    Memory,
    Network,
    Prediction,
    padded_to,
    parts_by_key,
)
from rlrec.policies.checkpoints.statistics import (
    Shapes,
    Statistics,
    ValueUnit,
    readable_statistics,
    statistics_beside,
    unclaimed_statistics,
    usual_places,
)
from rlrec.policies.distributions import Bounds, Choices
from rlrec.policies.policy import Task
from rlrec.policies.script import needs_bounds
from rlrec.values.batches import stack_rows
from rlrec.values.spaces import ARRAY_SPACES
from rlrec.values.types import Arrays, Batch, Space

Run = Callable[[Batch], Arrays]
"""A function from a batch of observations to a model's outputs, by name and in order."""

_ROLES = {
    "action": "action",
    "actions": "action",
    "mean": "action",
    "logits": "logits",
    "q_values": "q_values",
    "log_std": "log_std",
    "value": "value",
    "values": "value",
}
_PROBE_SCALES = (1, 10, 100, 1e3, 1e4) * 2
_NEARLY_ONE, _ROUNDING = 0.95, 1e-6


def companions(path: Path, request: Request) -> list[Path]:
    """Returns the VecNormalize file that --vecnormalize names, if any, as a list.

    None is looked for, since an exported model may have its normalisation built in.
    """
    named = request.vecnormalize not in ("auto", "none")
    return [Path(request.vecnormalize).expanduser()] if named else []


def unrepeatable(name: str) -> RlrecError:
    return RlrecError(
        f"{name} draws random numbers of its own, or keeps state between calls, so no episode "
        "could be repeated. If it samples, export it with the outputs logits, or mean and log_std, "
        "and record with --stochastic. If it has a memory, call it from a script that resets it."
    )


def leaf_spaces(task: Task) -> dict[Any, Any]:
    """Returns the space of each array of an observation: by key, by index, or under None."""
    space = task.observation_space
    leaves = dict(enumerate(space)) if isinstance(space, spaces.Tuple) else parts_by_key(space)
    for part in (*leaves.values(), task.action_space):
        if not isinstance(part, ARRAY_SPACES):
            raise RlrecError(
                f"An exported model cannot take or give {part}, which {task.name} has. "
                "Flatten it with a --wrapper, or call the model from a script."
            )
    return leaves


def fits_shape(declared: Sequence[object], shape: tuple[int, ...]) -> bool:
    """Returns whether a model's input takes this shape. A size that is no integer is dynamic."""
    return len(declared) == len(shape) and all(
        size == own for size, own in zip(declared, shape) if isinstance(size, int)
    )


def as_checkpoint(
    run: Run, path: Path, request: Request, task: Task, packages: list[str], device: str
) -> Checkpoint:
    """Returns an exported model as a checkpoint, once trial calls show that it fits the task."""
    leaves = leaf_spaces(task)
    inputs, shapes = Inputs(task.observation_space), {k: leaf.shape for k, leaf in leaves.items()}
    for file in companions(path, request):
        inputs.statistics = Statistics(file, request.trusted)
        inputs.statistics.check_fit(shapes, request.spec)
    blank = {key: _blank(leaf) for key, leaf in leaves.items()}
    probe = inputs.of_batch(stack_rows(inputs.space, [blank.get(None, blank)]), ())
    try:
        outputs = run(probe)
    except RlrecError:
        raise
    except Exception as error:
        raise RlrecError(
            f"{request.spec} cannot act on the observations of {task.name}, of shape "
            f"{shapes.get(None, shapes)}: {describe_error(error).strip().splitlines()[-1]}"
        ) from error
    network = ExportedNetwork(run, outputs, request, task)
    if not network.repeats_itself(probe):
        raise unrepeatable(request.spec)
    network.device = device
    if device == CUDA and network.takes_batches(probe):
        network.batch_size = network.max_rows = GPU_ROWS
    elif device == CUDA:
        warn(
            f"{request.spec} takes one observation at a time, which wastes a GPU. Export it with "
            "a dynamic first axis."
        )
    if request.squashed is None and not task.values_only:
        network.check_not_squashed(probe)
    if request.vecnormalize == "auto":
        _check_no_statistics_near(path, request.spec, shapes, network.has_values)
    unit = inputs.statistics.value_unit() if inputs.statistics else ValueUnit()
    return Checkpoint(network, inputs, {"packages": packages}, unit)


def _check_no_statistics_near(path: Path, name: str, shapes: Shapes, has_values: bool) -> None:
    """Raises if a VecNormalize file near an exported model could belong to it.

    The model may or may not have that normalisation built in, so the user must say.
    """
    # If an SB3 zip has the model's name, statistics named after other zips are not the model's.
    # Otherwise it could have been exported from any of them.
    find_nearby = statistics_beside
    if path.with_suffix(".zip").is_file():
        find_nearby = unclaimed_statistics
    for statistics in readable_statistics([*usual_places(path), *find_nearby(path)]):
        scales_values = has_values and statistics.value_unit().scale != 1
        if statistics.fits(shapes) and (statistics.means or scales_values):
            raise RlrecError(
                f"{statistics.path} may hold the statistics of {name}, which does not show "
                f"whether it needs any. Add --vecnormalize {statistics.path} to apply them, or "
                "--vecnormalize none if it has them built in or needs none."
            )


def _blank(space: Space) -> np.ndarray:
    """Returns the value of a space that is nearest to all zeros."""
    if isinstance(space, spaces.Box):
        return np.clip(np.zeros(space.shape, space.dtype), space.low, space.high)
    return np.zeros(space.shape or (), space.dtype) + getattr(space, "start", 0)


def _randomised(batch: Batch, rng: np.random.Generator, scale: float) -> Batch:
    """Returns a batch with its uint8 images and its floats replaced by random values."""

    def shake(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype == np.uint8:
            return rng.choice(np.array([0, 255], np.uint8), leaf.shape)
        is_real = leaf.dtype.kind == "f"
        return (scale * rng.normal(size=leaf.shape)).astype(leaf.dtype) if is_real else leaf

    return map_leaves(shake, batch)


def looks_squashed(actions: np.ndarray, bounds: Bounds) -> bool:
    """Returns whether a model's actions reach ±1 and no further, unlike the space's bounds."""
    if not _NEARLY_ONE < np.abs(actions).max() <= 1 + _ROUNDING:
        return False
    # Actions within narrow bounds, as a sigmoid's are, did not come from tanh, which would leave
    # any bounds narrower than ±1.
    keeps_to_bounds = (actions >= bounds.low - _ROUNDING) & (actions <= bounds.high + _ROUNDING)
    return not (keeps_to_bounds.all() and bounds.low.min() >= -1 and bounds.high.max() <= 1)


class ExportedNetwork(Network):
    """An ONNX, TorchScript or torch.export model as a policy's network.

    Each output gets a role (action, logits, q_values, log_std or value) from its name or its size.
    `probe` is a batch of one blank observation, for test calls.
    """

    def __init__(self, run: Run, outputs: Arrays, request: Request, task: Task) -> None:
        self._run, self._squashed = run, request.squashed
        self._name, self._task = request.spec, task
        space, name = task.action_space, request.spec
        self._is_bounded = isinstance(space, spaces.Box) and space.is_bounded()
        if self._squashed and not self._is_bounded:
            raise needs_bounds(task)
        self._bounds = Bounds(space) if isinstance(space, spaces.Box) else None
        self._choices = None if self._bounds else Choices(space)
        self._names = {_ROLES[key.lower()]: key for key in outputs if key.lower() in _ROLES}
        width = math.prod(space.shape or ())
        widths = {"action": {width}, "log_std": {width}, "value": {1}}
        if self._choices:
            widths["scores"] = widths["logits"] = {self._choices.total}
            widths["q_values"] = {self._choices.total if space.shape == () else -1}
            if self._choices.binary:
                widths["scores"] = widths["logits"] = {width, 2 * width}
        if not self._names.keys() & {"action", "logits", "q_values"}:
            unnamed = [key for key in outputs if key not in self._names.values()]
            if not unnamed:
                raise RlrecError(f"{name} has no output for the action. Name one action.")
            first = outputs[unnamed[0]]
            scores = first.dtype.kind == "f" and first.size != width and self._choices
            self._names["scores" if scores else "action"] = unnamed[0]
        for role, key in self._names.items():
            if outputs[key].size not in widths.get(role, ()):
                raise RlrecError(
                    f"{name} does not fit {task.name}: its output {key!r} has shape "
                    f"{outputs[key].shape} for one observation, but the actions are {space}."
                )
        self._widths = {role: outputs[key].size for role, key in self._names.items()}
        self.can_sample = ("logits" if self._choices else "log_std") in self._names
        self.has_values = bool(self._names.keys() & {"value", "q_values"})

    def check_not_squashed(self, probe: Batch) -> None:
        """Raises if the model seems to act from -1 to 1, as SAC does, and asks for --squashed."""
        if not (self._bounds and self._is_bounded):
            return
        if not (answers := self._answers_to_extremes(probe)):
            return
        if "log_std" in self._names and np.ptp([a["log_std"] for a in answers], axis=0).any():
            raise RlrecError(
                f"The log_std of {self._name} depends on the observation, as SAC's does, so its "
                "mean may be the value before tanh. Add --squashed to apply tanh and scale the "
                "result to the bounds, or --no-squashed if the mean is the action."
            )
        if looks_squashed(np.concatenate([a["action"] for a in answers]), self._bounds):
            raise RlrecError(
                f"The actions of {self._name} seem squashed to ±1, as those of SAC's actor are, "
                f"but {self._task.name} takes {self._task.action_space}. Add --squashed to scale "
                "them to these bounds, or --no-squashed to take them as they are."
            )

    def _answers_to_extremes(self, probe: Batch) -> list[Arrays]:
        """Returns the finite outputs that the model gives for random inputs of many sizes."""
        rng, answers = np.random.default_rng(0), []
        for scale in _PROBE_SCALES:
            try:
                outputs = self._outputs(_randomised(probe, rng, scale), 1)
            except Exception:  # a model may refuse what its environment never shows
                continue
            if all(np.isfinite(outputs.get(role, 0)).all() for role in ("action", "log_std")):
                answers.append(outputs)
        return answers

    def repeats_itself(self, probe: Batch) -> bool:
        """Returns whether an observation gets the same outputs again after another one."""
        first = {role: values.copy() for role, values in self._outputs(probe, 1).items()}
        with contextlib.suppress(Exception):  # a model may refuse what its environment never shows
            self._run(_randomised(probe, np.random.default_rng(0), 1))
        again = self._outputs(probe, 1)
        return all(np.allclose(first[role], again[role], 1e-4, 1e-5, True) for role in first)

    def takes_batches(self, probe: Batch) -> bool:
        """Returns whether the last row of a batch gets the outputs that it gets alone."""
        batch = _randomised(padded_to(probe, GPU_ROWS), np.random.default_rng(0), 1)
        try:
            together = self._outputs(batch, GPU_ROWS)
            alone = self._outputs(map_leaves(lambda leaf: leaf[-1:], batch), 1)
        except Exception:  # each runtime has its own error for a shape
            return False
        return all(np.allclose(together[role][-1:], alone[role], 1e-2, 1e-3) for role in alone)

    def _outputs(self, inputs: Batch, rows: int) -> Arrays:
        """Runs the model, and returns each output by its role, in the shape (rows, width)."""
        outputs, found = self._run(inputs), {}
        for role, key in self._names.items():
            values = outputs[key].reshape(-1, self._widths[role])
            if role == "log_std" and len(values) == 1:  # a model may give one for all rows
                values = values.repeat(rows, 0)
            found[role] = values.reshape(rows, self._widths[role])
        return found

    def evaluate(self, inputs: Batch, memories: Sequence[Memory]) -> Prediction:
        rows = self.batch_size
        outputs = self._outputs(padded_to(inputs, rows) if rows > 1 else inputs, rows)
        found = {role: each[: len(memories)] for role, each in outputs.items()}
        critic = found.get("value", found.get("q_values"))
        values = None if critic is None else critic.max(axis=1)
        if self._bounds:
            std = lambda: np.exp(found["log_std"])  # noqa: E731
            mean = found["action"]
            if self._squashed and "log_std" in found:
                return distributions.SquashedGaussian(self._bounds, mean, std), values
            mean = self._bounds.rescale(mean) if self._squashed else mean
            return distributions.ClippedGaussian(self._bounds, mean, std), values
        assert self._choices
        role = next(role for role in ("logits", "action", "q_values", "scores") if role in found)
        scores = self._choices.one_hot(found[role]) if role == "action" else found[role]
        return distributions.Categorical(self._choices, scores), values
