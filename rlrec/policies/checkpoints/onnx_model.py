"""ONNX models, run by onnxruntime."""

import contextlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from rlrec.base.devices import AUTO, CPU, CUDA, choose_device, gpu_name
from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.policies.checkpoints import Request, exported
from rlrec.policies.checkpoints.network import Checkpoint
from rlrec.policies.policy import Task
from rlrec.values.types import Batch

if TYPE_CHECKING:
    import onnxruntime


MAX_BYTES = 2**30
# onnxruntime shows neither a model's operators nor its files, so both are found in the protobuf:
# a node's op_type (field 4), and the "location" entry of a tensor's external_data.
_RANDOM_OPERATORS = [
    b"\x22" + bytes([len(name)]) + name
    for name in (
        *(b"RandomNormal", b"RandomNormalLike", b"RandomUniform", b"RandomUniformLike"),
        *(b"Multinomial", b"Bernoulli"),
    )
]
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff]\x01)")
_CUDA = "CUDAExecutionProvider"
_GPU_BUILD = "onnxruntime-gpu, with the CUDA and cuDNN that it names"
_EXACT_KERNELS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}
_DTYPES = {"float": "float32", "double": "float64"}


def external_data(path: Path, name: str) -> list[str]:
    """Returns the names of the files in a model's folder that hold its weights."""
    model = _read(path, name)
    names = {
        model[match.end() : match.end() + match[1][0]].decode(errors="replace")
        for match in _LOCATION.finditer(model)
    }
    return [each for each in sorted(names) if ".." not in Path(each).parts and each[0] != "/"]


def companions(path: Path, request: Request) -> list[Path]:
    """Returns the other files that loading a model reads: external weights and statistics."""
    weights = [path.parent / name for name in external_data(path, request.spec)]
    return [file for file in weights if file.is_file()] + exported.companions(path, request)


def load(path: Path, request: Request, task: Task) -> Checkpoint:
    """Loads an ONNX model for a task, and raises if it draws random numbers of its own."""
    runtime = require("onnxruntime", f"Running {request.spec}")
    model = _read(path, request.spec)
    if any(operator in model for operator in _RANDOM_OPERATORS):
        raise exported.unrepeatable(request.spec)
    session, device = _open_session(runtime, path, request)
    feeds = _feeds(session.get_inputs(), request.spec, task)
    names = [output.name for output in session.get_outputs()]

    def run(batch: Batch) -> dict[str, np.ndarray]:
        given = {
            name: np.asarray(batch if key is None else batch[key], dtype).reshape(shape)
            for name, key, dtype, shape in feeds
        }
        try:
            return dict(zip(names, map(np.asarray, session.run(names, given))))
        except runtime.capi.onnxruntime_pybind11_state.EPFail as error:
            raise _cuda_failure(request.spec, error) from error

    return exported.as_checkpoint(run, path, request, task, _packages(runtime), device)


def _open_session(
    runtime: ModuleType, path: Path, request: Request
) -> "tuple[onnxruntime.InferenceSession, str]":
    """Returns an onnxruntime session and its device, which is the GPU if asked for and usable."""
    if request.device in (CUDA, AUTO) and gpu_name() and hasattr(runtime, "preload_dlls"):
        # Without this, it misses the CUDA and cuDNN that pip installs. It prints what it lacks.
        with contextlib.redirect_stdout(sys.stderr):
            runtime.preload_dlls()
    cuda_error, has_cuda = None, _CUDA in runtime.get_available_providers()
    if choose_device(request.device, has_cuda, _GPU_BUILD) == CUDA:
        try:
            session = _new_session(runtime, path, CUDA)
        except Exception as error:
            cuda_error = error
        else:
            # Without CUDA's libraries, onnxruntime leaves that provider out and goes on.
            if choose_device(request.device, _CUDA in session.get_providers(), _GPU_BUILD) == CUDA:
                return session, CUDA
    try:
        session = _new_session(runtime, path, CPU)
    except Exception as error:
        raise RlrecError(
            f"onnxruntime cannot load {request.spec} ({describe_error(error).strip()}). "
            "Copy it again, with any .data file beside it."
        ) from error
    if cuda_error and request.device == CUDA:  # the CPU has just shown that the file is sound
        raise _cuda_failure(request.spec, cuda_error) from cuda_error
    return session, CPU


def _new_session(runtime: ModuleType, path: Path, device: str) -> "onnxruntime.InferenceSession":
    options, providers = runtime.SessionOptions(), list[Any](["CPUExecutionProvider"])
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # onnxruntime raises its errors anyway, so they need no logging
    if device == CUDA:
        options.use_deterministic_compute = True
        providers.insert(0, (_CUDA, _EXACT_KERNELS))
    # After a failure it would move to the CPU by itself, while the manifest names the GPU.
    session = runtime.InferenceSession(path, options, providers=providers, enable_fallback=0)
    session.disable_fallback()  # older releases ignore that argument
    return session


def _cuda_failure(name: str, error: Exception) -> RlrecError:
    reason = " ".join(describe_error(error).split())[:400]
    return RlrecError(
        f"onnxruntime failed to run {name} on the GPU ({reason}). Check that CUDA and cuDNN are "
        "those that its build names, or give --device cpu."
    )


def _packages(runtime: ModuleType) -> list[str]:
    """Returns the distribution that is imported as onnxruntime, such as onnxruntime-openvino."""
    from importlib import metadata  # slow to import

    try:
        return [metadata.distribution(getattr(runtime, "package_name", "") or "onnxruntime").name]
    except metadata.PackageNotFoundError:  # a build that was renamed after it was made
        return metadata.packages_distributions().get("onnxruntime", [])[:1]


def _read(path: Path, name: str) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise RlrecError(f"{name} is past the limit of 1 GiB. Save its weights as external data.")
    return path.read_bytes()


def _feeds(
    inputs: "list[onnxruntime.NodeArg]", name: str, task: Task
) -> list[tuple[str, Any, str, tuple[int, ...]]]:
    """Returns the name, observation key, dtype and shape of each input of a model."""
    leaves = exported.leaf_spaces(task)
    shapes = {key: leaf.shape for key, leaf in leaves.items()}
    declared = {node.name: tuple(node.shape) for node in inputs}
    misfit = RlrecError(
        f"{name} does not fit {task.name}: its inputs are {declared}, but an observation has "
        f"shape {shapes.get(None, shapes)}. Export one input for each array, named by its key in "
        "a Dict, with a first axis for the batch that is 1 or dynamic."
    )
    by_name = all(isinstance(key, str) for key in leaves)
    keys = list(declared) if by_name else list(leaves)
    if len(keys) != len(inputs) or not set(keys) <= set(leaves):
        raise misfit
    feeds = []
    for node, key in zip(inputs, keys):
        own = shapes[key]
        layouts = [(1, *own), own] if own else [(1,), (), (1, 1)]
        # A model that declares no shape at all is given a batch.
        fitting = [
            shape for shape in layouts if not node.shape or exported.fits_shape(node.shape, shape)
        ]
        if not fitting:
            raise misfit
        dtype = node.type.removeprefix("tensor(").removesuffix(")")
        shape = own if fitting[0] == own else (-1, *fitting[0][1:])
        feeds.append((node.name, key, _DTYPES.get(dtype, dtype), shape))
    return feeds
