"""The model_N.pt files that rsl_rl saves, as it does for Isaac Lab and mjlab.

They are read without PyTorch, and no code from them runs. A file lacks its activation and the names
of its observations, which the trainer's params/agent.yaml has.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.types import JsonObject
from rlrec.policies.checkpoints import Request
from rlrec.policies.checkpoints.archive import Archive
from rlrec.policies.checkpoints.gaussian_mlp import Form, Weights, as_checkpoint, split_head
from rlrec.policies.checkpoints.network import Checkpoint
from rlrec.policies.checkpoints.pickles import MALFORMED
from rlrec.policies.checkpoints.state_dicts import arrays_in, saved_object
from rlrec.policies.policy import Task

_SETTINGS = "params/agent.yaml"
_MAX_SETTINGS_BYTES = 1 << 20
_ACTIVATIONS = {
    "crelu": "CELU", "elu": "ELU", "gelu": "GELU", "identity": "Identity", "lrelu": "LeakyReLU",
    "mish": "Mish", "relu": "ReLU", "selu": "SELU", "sigmoid": "Sigmoid", "softplus": "Softplus",
    "swish": "SiLU", "tanh": "Tanh",
}  # fmt: skip
"""The key in `ACTIVATIONS` for each of rsl_rl's names."""
_NORMALISER_EPSILON = 0.01
_STD_RANGE = (1e-6, 1e6)
_OLD_NAMES = (
    (r"actor\.", "mlp."), (r"actor_obs_normalizer\.", "obs_normalizer."),
    (r"(log_)?std$", r"distribution.\1std_param"),
)  # fmt: skip
"""How the names in one state dict for actor and critic, before rsl_rl 4, become today's."""
_EXPORT_IT = "Give the TorchScript or ONNX file that its play script exports."


def holds_one(path: Path, name: str) -> bool:
    """Returns whether a file that `torch.save` wrote is a checkpoint of rsl_rl."""
    try:
        with Archive(path, name) as opened:
            saved = saved_object(opened, any_name=True)
    except MALFORMED:
        return False
    has_model = isinstance(saved, dict) and {"actor_state_dict", "model_state_dict"} & saved.keys()
    return bool(has_model) and {"iter", "infos"} <= saved.keys()


def companions(path: Path, request: Request) -> list[Path]:
    return [path.parent / _SETTINGS] if (path.parent / _SETTINGS).is_file() else []


def load(path: Path, request: Request, task: Task) -> Checkpoint:
    """Loads the actor of a checkpoint, with the settings that lie beside it."""
    from rlrec.policies.checkpoints.tagged_yaml import load_yaml  # other kinds need not wait for it

    name, file = request.spec, path.parent / _SETTINGS
    if not file.is_file() or file.stat().st_size > _MAX_SETTINGS_BYTES:
        raise RlrecError(
            f"{name} does not say which activation it was trained with. Copy the run's {_SETTINGS} "
            f"to {file}, or write that file with the line `actor: {{activation: elu}}`."
        )
    try:
        settings: Any = load_yaml(file.read_bytes())
        # Isaac Lab dumps both forms of the settings, and leaves the unused one empty.
        sections = (settings.get(key) for key in ("actor", "policy"))
        actor = next(each for each in sections if isinstance(each, dict) and each.get("activation"))
        form = _form(settings, actor, task)
    except (*MALFORMED, StopIteration) as error:
        raise RlrecError(
            f"{file} does not give the actor's activation, as `actor: {{activation: elu}}` does "
            f"({describe_error(error).splitlines()[0]}). Copy it from the run again."
        ) from error
    try:
        with Archive(path, name) as opened:
            arrays = _actor_arrays(opened)
        form, weights = _layers(form, arrays, actor, name)
        return as_checkpoint(form, weights, name, task, "PPO")
    except MALFORMED as error:
        raise RlrecError(f"{name} is damaged ({describe_error(error)}). Copy it again.") from error


def _form(settings: JsonObject, actor: JsonObject, task: Task) -> Form:
    """Returns what a run's settings say of its actor."""
    sets, space = settings.get("obs_groups") or {}, task.observation_space
    has_own_group = isinstance(space, spaces.Dict) and "actor" in space.spaces
    keys = sets.get("actor") or sets.get("policy") or ["actor" if has_own_group else "policy"]
    low, high = (actor.get("distribution_cfg") or {}).get("std_range") or _STD_RANGE
    return Form(
        tuple(keys),
        _ACTIVATIONS[actor["activation"].lower()],
        std_range=(max(float(low), _STD_RANGE[0]), float(high)),
        action_limit=float(settings.get("clip_actions") or np.inf),
    )


def _actor_arrays(opened: Archive) -> dict[str, np.ndarray]:
    """Returns the tensors of a checkpoint's actor, by the names that they have since rsl_rl 5."""
    saved = saved_object(opened, any_name=True)
    state = saved.get("actor_state_dict") or saved["model_state_dict"]
    state |= {f"obs_normalizer.{k}": v for k, v in (saved.get("obs_norm_state_dict") or {}).items()}
    arrays = arrays_in(opened, {k: v for k, v in state.items() if not k.startswith("critic")})
    for old, new in _OLD_NAMES:
        arrays = {re.sub(f"^{old}", new, key): each for key, each in arrays.items()}
    return arrays


def _layers(
    form: Form, unread: dict[str, np.ndarray], actor: JsonObject, name: str
) -> tuple[Form, Weights]:
    """Returns a Gaussian MLP's form and weights, and raises if the actor has any other part."""
    weights: Weights = {}
    if "obs_normalizer._mean" in unread:
        weights["input.mean"] = unread["obs_normalizer._mean"][0]
        weights["input.std"] = unread["obs_normalizer._std"][0] + np.float32(_NORMALISER_EPSILON)
    places = sorted(
        int(key.split(".")[1]) for key in unread if re.fullmatch(r"mlp\.\d+\.bias", key)
    )
    for index, place in enumerate(places):
        layer = "mean" if place == places[-1] else f"hidden{index}"
        weights[f"{layer}.kernel"] = unread.pop(f"mlp.{place}.weight").T
        weights[f"{layer}.bias"] = unread.pop(f"mlp.{place}.bias")
    distribution = actor.get("distribution_cfg") or {}
    kind = re.split("[.:]", distribution.get("class_name", "GaussianDistribution"))[-1]
    is_log = "log" in (distribution.get("std_type"), actor.get("noise_std_type"))
    if stds := sorted(unread.keys() & {"distribution.std_param", "distribution.log_std_param"}):
        weights["std"], is_log = unread.pop(stds[0]), "log" in stds[0]
        is_gaussian = kind == "GaussianDistribution"
    else:
        is_gaussian = kind == "HeteroscedasticGaussianDistribution" or bool(
            actor.get("state_dependent_std")
        )
    if not (places and is_gaussian) or any(not key.startswith("obs_normalizer.") for key in unread):
        raise RlrecError(f"{name} is not a plain MLP with a Gaussian over actions. {_EXPORT_IT}")
    if not stds:
        weights |= split_head(weights["mean.kernel"], weights["mean.bias"])
    return form._replace(std_rule="exp" if is_log else "plain"), weights
