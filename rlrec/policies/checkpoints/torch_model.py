"""TorchScript and torch.export files, run by PyTorch."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
from gymnasium import spaces

from rlrec.base.devices import CUDA, torch_device
from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.tree import Tree
from rlrec.policies.checkpoints import Request, exported
from rlrec.policies.checkpoints.network import Checkpoint
from rlrec.policies.policy import Task
from rlrec.values.types import Batch


@contextlib.contextmanager
def inference(torch: ModuleType, device: str) -> Iterator[None]:
    """Runs PyTorch without gradients, on one thread and with exact kernels, for equal bits."""
    threads = torch.get_num_threads()
    if threads != 1:
        torch.set_num_threads(1)
    # cuDNN would pick its kernels by timing them, and round their inputs to ten bits.
    exact = {"enabled": True, "benchmark": False, "deterministic": True, "allow_tf32": False}
    kernels = torch.backends.cudnn.flags(**exact) if device == CUDA else contextlib.nullcontext()
    try:
        with torch.no_grad(), kernels:
            yield
    finally:
        if threads != 1:
            torch.set_num_threads(threads)


def load_script(path: Path, request: Request, task: Task) -> Checkpoint:
    torch = _trusted_torch(request, "TorchScript")
    device = torch_device(request.device)
    module = _open(lambda file: torch.jit.load(file, map_location=device).eval(), path, request)

    def call(observation: Batch) -> Tree:
        # The optimiser rewrites a graph after its first calls, which can change the last bits.
        with torch.jit.optimized_execution(False):
            return module(observation)

    return _as_checkpoint(torch, call, [], path, request, task)


def load_export(path: Path, request: Request, task: Task) -> Checkpoint:
    torch = _trusted_torch(request, "torch.export")
    program = _open(torch.export.load, path, request)
    wanted = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in wanted]
    shapes = [(1, *leaf.shape) for leaf in exported.leaf_spaces(task).values()]
    declared = [tuple(example.shape) for example in examples]
    if len(shapes) == len(declared) == 1 and not exported.fits_shape(declared[0], shapes[0]):
        raise RlrecError(
            f"{request.spec} does not fit {task.name}: its input has shape {declared[0]}, but a "
            f"batch of one observation has {shapes[0]}. Export it with such a batch."
        )
    dtypes = [example.dtype for example in examples]
    if torch_device(request.device) == CUDA:
        program = require("torch.export.passes", "--device").move_to_device_pass(program, CUDA)
    return _as_checkpoint(torch, program.module(), dtypes, path, request, task)


def _trusted_torch(request: Request, kind: str) -> Any:
    """Imports and returns PyTorch, but raises unless --trust-checkpoint was given."""
    if not request.trusted:
        raise RlrecError(
            f"{request.spec} is a {kind} file, and loading one can run code. If you trust it, "
            "add --trust-checkpoint."
        )
    return require("torch", f"Running {request.spec}")


def _open(load: Callable[[IO[bytes]], Any], path: Path, request: Request) -> Any:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # deprecations that only the file's author can mend
            return load(file)
    except Exception as error:
        raise RlrecError(
            f"PyTorch cannot load {request.spec} ({describe_error(error).splitlines()[0]}). "
            "Export it again with the installed version."
        ) from error


def _as_checkpoint(
    torch: ModuleType,
    module: Callable[[Batch], Tree],
    dtypes: list[Any],
    path: Path,
    request: Request,
    task: Task,
) -> Checkpoint:
    """Returns a PyTorch module as a checkpoint. `dtypes` are those of its inputs, if known."""
    leaves, device = exported.leaf_spaces(task), torch_device(request.device)
    if len(dtypes) != len(leaves):
        counted = (spaces.Discrete, spaces.MultiDiscrete)
        dtypes = [torch.int64 if isinstance(s, counted) else torch.float32 for s in leaves.values()]

    def run(batch: Batch) -> dict[str, np.ndarray]:
        given = {
            key: torch.tensor(batch if key is None else batch[key], dtype=dtype, device=device)
            for key, dtype in zip(leaves, dtypes)
        }
        with inference(torch, device):
            # The keys are indices for a Tuple observation, and None for a single array.
            result = module(tuple(given.values()) if 0 in given else given.get(None, given))
        if hasattr(result, "_asdict"):
            result = result._asdict()
        elif not isinstance(result, Mapping):
            result = {"first": result[0] if isinstance(result, tuple | list) else result}
        return {name: tensor.detach().cpu().numpy() for name, tensor in result.items()}

    state = torch.cuda.get_rng_state if device == CUDA else torch.get_rng_state
    before = state()
    checkpoint = exported.as_checkpoint(run, path, request, task, ["torch"], device)
    if not torch.equal(before, state()):
        raise exported.unrepeatable(request.spec)
    return checkpoint
