"""A checkpoint of LeRobot as a batched script, which calls LeRobot's own `select_action`."""

import contextlib
import copy
import functools
import re
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlrec.base.devices import CUDA, device_entry, torch_device
from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.generators import globals_restored
from rlrec.base.loading import hash_files
from rlrec.base.optional import install_command, require
from rlrec.base.tree import Tree
from rlrec.base.types import JsonObject
from rlrec.base.wording import counted
from rlrec.options.checkpoint_series import OnDemand
from rlrec.options.recipe import Behaviour
from rlrec.policies.batched import BatchedPolicy, batched
from rlrec.policies.checkpoints.exported import looks_squashed
from rlrec.policies.checkpoints.lerobot.inputs import Inputs
from rlrec.policies.checkpoints.lerobot.saved import Saved, companions, range_of_actions, read_saved
from rlrec.policies.checkpoints.torch_model import inference
from rlrec.policies.distributions import Bounds
from rlrec.policies.policy import Task
from rlrec.policies.script import Script, SquashedActions
from rlrec.values.types import Batch

_ROUNDING = 1e-4
_OLDEST = (0, 7, 1)
"""The release of LeRobot that this was tested with. It runs a checkpoint's code only if told to."""


class _Model:
    """A LeRobot policy with its processors. It keeps the history and the queue of one batch."""

    def __init__(self, folder: Path, device: str, chunk: int | None, is_trusted: bool) -> None:
        import torch
        from lerobot.configs import PreTrainedConfig
        from lerobot.policies import get_policy_class, make_pre_post_processors
        from lerobot.processor import bind_relative_anchor

        self._torch, self._device = torch, device
        config = PreTrainedConfig.from_pretrained(folder, trust_remote_code=is_trusted)
        config.device = device
        if hasattr(config, "pretrained_backbone_weights"):  # a download that the weights replace
            config.pretrained_backbone_weights = None
        if chunk and hasattr(config, "n_action_steps"):
            config.n_action_steps = chunk
        policy_class = get_policy_class(config.type)
        self._policy = policy_class.from_pretrained(folder, config=config, strict=True)
        overrides = {
            "device_processor": {"device": device},
            "rename_observations_processor": {"rename_map": {}},
        }
        self._before, self._after = make_pre_post_processors(
            config, folder, preprocessor_overrides=overrides
        )
        is_relative = bind_relative_anchor(self._policy, self._before) is not None
        self._ignores_inputs_within_a_chunk = config.type == "act" and not is_relative
        self._uses_amp = config.use_amp

    def select(
        self, inputs: Callable[[], dict[str, np.ndarray]], tasks: list[str], is_first: bool
    ) -> np.ndarray:
        """Returns the next actions. `inputs` is not called if the policy would ignore them."""
        torch = self._torch
        for part in (self._policy, self._before, self._after) if is_first else ():
            part.reset()
        precision = torch.autocast(self._device) if self._uses_amp else contextlib.nullcontext()
        with inference(torch, self._device), torch.inference_mode(), precision:
            batch: dict[str, Any] = {}
            if not (self._ignores_inputs_within_a_chunk and self._policy.count_queued_actions()):
                for name, rows in inputs().items():
                    tensor = torch.from_numpy(rows)
                    batch[name] = tensor.float() / 255 if rows.dtype == np.uint8 else tensor
                batch = self._before(batch | {"task": tasks})
            return np.asarray(self._after(self._policy.select_action(batch)).float().cpu().numpy())


class _Loader:
    """Loads a model when it first acts. An `OnDemand` one lasts only while an episode holds it."""

    def __init__(self, spec: str, load: Callable[[], _Model]) -> None:
        self._spec, self._load = spec, load
        self._loaded: Callable[[], _Model | None] = lambda: None

    def model(self) -> _Model:
        if (model := self._loaded()) is None:
            try:
                with globals_restored():  # building a network draws its first weights
                    model = self._load()
            except Exception as error:
                problem = " ".join(describe_error(error).split())[:500].rstrip(".")
                advice = ". If you trust it, add --trust-checkpoint" * ("trust_remote" in problem)
                raise RlrecError(f"LeRobot cannot load {self._spec}: {problem}{advice}") from error
            self._loaded = weakref.ref(model) if isinstance(self._spec, OnDemand) else lambda: model
        return model


@batched
class _Actor:
    """Gives a LeRobot model its inputs, and clips its actions to their bounds."""

    def __init__(self, loader: _Loader, inputs: Inputs, space: Box) -> None:
        self._loader, self._inputs, self._space = loader, inputs, space

    def act(
        self,
        observations: Batch,
        steps: np.ndarray,
        states: list[dict[str, object]],
        tasks: list[str | None],
        pixels: Tree = None,
    ) -> np.ndarray:
        model, space = self._loader.model(), self._space
        for state in states:
            state["model"] = model
        inputs = functools.partial(self._inputs.of, observations, pixels)
        actions = model.select(inputs, [task or "" for task in tasks], not steps.any())
        return actions.reshape(len(steps), *space.shape).clip(space.low, space.high)


class LeRobotPolicy(BatchedPolicy):
    """Runs a LeRobot checkpoint, whose `config.json` is at `config`, with its processors."""

    batch_size = 8
    starts_together = True

    def __init__(self, config: Path, spec: str, behaviour: Behaviour, task: Task) -> None:
        _require_lerobot(spec)
        saved = read_saved(config, spec)
        squashed = SquashedActions(spec, task) if behaviour.squashed else None
        space = _fitting_actions(saved, spec, squashed.task if squashed else task)
        if (learnt := range_of_actions(saved)) is not None:
            if behaviour.squashed is None:
                _check_not_squashed(learnt, spec, space)
            space = space if squashed else _without_wrong_bounds(space, learnt)
        _check_filters(spec, task)
        inputs = Inputs(saved.inputs, task, behaviour.policy_keys, spec)
        if behaviour.device:
            require("torch", spec)  # so that the choice of a device can ask it
        device, digest = torch_device(behaviour.device), hash_files([config, *companions(config)])
        chunk = behaviour.action_chunk or (1 if task.is_for_labels else None)
        if chunk and chunk > saved.longest_chunk:
            gives = counted(saved.longest_chunk, "action")
            raise UsageError(f"{spec} gives at most {gives} at once. Lower --action-chunk.")
        settings = device, chunk, behaviour.trust_checkpoint
        loader = _Loader(spec, functools.partial(_Model, config.parent, *settings))
        loader = task.models.shared((digest, *settings), loader)
        self._entry = {"name": str(spec), "kind": "lerobot", "hash": digest, "batched": True}
        self._entry |= {"algorithm": saved.algorithm, "packages": ["lerobot", "torch"]}
        self._entry |= device_entry(CUDA) if device == CUDA else {}

        task = squashed.task if squashed else task
        task = task if inputs.needs_frames else replace(task, pixel_space=None)
        script = Script(_Actor(loader, inputs, space), None, task)
        script.name = str(spec)
        super().__init__(script, task, squashed)

    def describe(self) -> list[JsonObject]:
        return [copy.deepcopy(self._entry)]


def _require_lerobot(name: str) -> None:
    version = require("lerobot", f"Running {name}").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST:
        wanted = "lerobot>=" + ".".join(map(str, _OLDEST))
        raise RlrecError(f"Running {name} needs a newer LeRobot: {install_command(wanted)}")


def _fitting_actions(saved: Saved, name: str, task: Task) -> Box:
    """Returns the task's action space, or raises unless the policy acts in it."""
    space = task.action_space
    is_real = isinstance(space, Box) and space.dtype.kind == "f"
    if not (isinstance(space, Box) and is_real and space.low.size == np.prod(saved.action_shape)):
        raise UsageError(
            f"{name} gives real actions of shape {saved.action_shape}, but {task.name} takes "
            f"{space}. Check the environment."
        )
    return space


def _without_wrong_bounds(space: Box, learnt: np.ndarray) -> Box:
    """Lifts the bounds of each action that went past them in the training data, as ALOHA's do."""
    low, high = learnt.reshape(2, *space.shape)
    is_wrong = (low < space.low - _ROUNDING) | (high > space.high + _ROUNDING)
    bounds = np.where(is_wrong, -np.inf, space.low), np.where(is_wrong, np.inf, space.high)
    return Box(*bounds, dtype=space.dtype.type)


def _check_not_squashed(learnt: np.ndarray, name: str, space: Box) -> None:
    if space.is_bounded() and looks_squashed(learnt.reshape(2, -1), Bounds(space)):
        raise UsageError(
            f"{name} learnt actions from -1 to 1, but the environment takes {space}. Add "
            "--squashed if its data had the filter scale-actions, and else --no-squashed."
        )


def _check_filters(name: str, task: Task) -> None:
    """Raises if the run normalises what it stores, since the policy may have learnt from that."""
    if any(str(spec).startswith("normalize") for spec in getattr(task.settings, "filters", ())):
        raise UsageError(
            f"{name} gets the environment's own state, which LeRobot normalises itself. Drop the "
            "filter normalize, and train on data without it."
        )
