"""The folders that Brax's PPO and SAC save, which Playground's training does too.

A folder holds the network's settings as JSON, and its arrays in Orbax's store. TensorStore reads
those as plain data, so neither Brax nor any code of the checkpoint's runs.
"""

import json
import math
from pathlib import Path

import numpy as np

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.types import JsonObject
from rlrec.policies.checkpoints import Request
from rlrec.policies.checkpoints.archive import MAX_UNPACKED_BYTES
from rlrec.policies.checkpoints.gaussian_mlp import Form, Weights, as_checkpoint, split_head
from rlrec.policies.checkpoints.network import Checkpoint
from rlrec.policies.checkpoints.pickles import MALFORMED
from rlrec.policies.policy import Task

_ACTIVATIONS = {
    "celu": "CELU", "elu": "ELU", "gelu": "TanhGELU", "hard_sigmoid": "Hardsigmoid",
    "hard_silu": "Hardswish", "hard_swish": "Hardswish", "hard_tanh": "Hardtanh",
    "leaky_relu": "LeakyReLU", "linear": "Identity", "log_sigmoid": "LogSigmoid", "mish": "Mish",
    "relu": "ReLU", "relu6": "ReLU6", "selu": "SELU", "sigmoid": "Sigmoid", "silu": "SiLU",
    "soft_sign": "Softsign", "softplus": "Softplus", "swish": "SiLU", "tanh": "Tanh",
}  # fmt: skip
"""The key in `ACTIVATIONS` for each of Brax's names."""
_ACTOR = "1.params."
_USE_A_SCRIPT = "Load it with Brax in a function marked @rlrec.jitted, and give that as --policy."


def companions(settings: Path, request: Request) -> list[Path]:
    return sorted(
        each for each in settings.parent.rglob("*") if each.is_file() and each != settings
    )


def load(settings: Path, request: Request, task: Task) -> Checkpoint:
    """Loads the actor of the checkpoint whose ppo_ or sac_network_config.json this is."""
    algorithm, name = settings.name[:3].upper(), request.spec
    try:
        config = json.loads(settings.read_bytes())
        arrays = _read_arrays(settings.parent, name)
        form, weights = _actor(config["network_factory_kwargs"], arrays, name)
        if config["normalize_observations"]:
            for part in ("mean", "std"):
                own = f"0.{part}" if f"0.{part}" in arrays else f"0.{part}.{form.keys[0]}"
                weights[f"input.{part}"] = arrays[own]
        return as_checkpoint(form, weights, name, task, algorithm)
    except MALFORMED as error:
        problem = describe_error(error).partition(" [")[0][:200]
        raise RlrecError(
            f"{name} is cut off or damaged ({problem}). Copy the whole folder again."
        ) from error


def _read_arrays(folder: Path, name: str) -> dict[str, np.ndarray]:
    """Returns the normaliser's and the actor's arrays, by their paths in the tree with dots."""
    tensorstore = require("tensorstore", f"Loading {name}")
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.absolute()}/"}}
    metadata = json.loads((folder / "_METADATA").read_bytes())
    driver, arrays, size = "zarr3" if metadata.get("use_zarr3") else "zarr", {}, 0
    for entry in metadata["tree_metadata"].values():
        path = ".".join(str(each["key"]) for each in entry["key_metadata"])
        if path.startswith(("0.mean", "0.std.", _ACTOR)) or path == "0.std":
            spec = {"driver": driver, "kvstore": store | {"path": path}}
            array = tensorstore.open(spec, read=True).result()
            if (size := size + math.prod(array.shape) * 8) > MAX_UNPACKED_BYTES:
                raise RlrecError(f"The weights of {name} are past the limit of 1 GiB.")
            arrays[path] = array.read().result()
    return arrays


def _actor(settings: JsonObject, arrays: dict[str, np.ndarray], name: str) -> tuple[Form, Weights]:
    """Returns the form and the layers of Brax's own MLP actor, and raises for any other network."""
    unread = {path.removeprefix(_ACTOR): arrays[path] for path in arrays if path.startswith(_ACTOR)}
    is_squashed = settings.get("distribution_type", "tanh_normal") == "tanh_normal"
    mlp, weights = "" if is_squashed else "MLP_0.", dict[str, np.ndarray]()
    other_network = RlrecError(f"{name} is not one of Brax's plain MLPs. {_USE_A_SCRIPT}")

    def take(layer: str, as_name: str, own_parts: tuple[str, str] = ("kernel", "bias")) -> None:
        for part, own in zip((own_parts[0], "bias"), own_parts):
            if f"{layer}.{part}" in unread:
                weights[f"{as_name}.{own}"] = unread.pop(f"{layer}.{part}")

    count = sum(path.startswith(f"{mlp}hidden_") and path.endswith(".kernel") for path in unread)
    if not count or (activation := _ACTIVATIONS.get(settings.get("activation", ""))) is None:
        raise other_network
    for index in range(count - is_squashed):
        take(f"{mlp}hidden_{index}", f"hidden{index}")
        take(f"{mlp}LayerNorm_{index}", f"hidden{index}", ("scale", "shift"))
    form = Form((settings.get("policy_obs_key", "state"),), activation)
    if is_squashed:
        last = f"hidden_{count - 1}"
        weights |= split_head(unread.pop(f"{last}.kernel"), unread.pop(f"{last}.bias"))
        form = form._replace(std_rule="softplus", is_squashed=True)
    else:
        take("Dense_0", "mean")
        take("Dense_1", "std")
        for path in unread.keys() & {"std_param.value", "std_logparam.log_value"}:
            weights["std"] = unread.pop(path)
        form = form._replace(
            std_rule="exp" if settings.get("noise_std_type") == "log" else "plain",
            mean_limit=settings.get("mean_clip_scale"),
        )
    if unread:
        raise other_network
    return form, weights
