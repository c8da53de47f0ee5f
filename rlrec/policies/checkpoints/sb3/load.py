"""Loading a Stable-Baselines3 zip with its settings and statistics."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rlrec.base.devices import AUTO, CUDA, gpu_name
from rlrec.base.errors import DamagedError, RlrecError, describe_error
from rlrec.base.types import JsonObject
from rlrec.policies.checkpoints import Request
from rlrec.policies.checkpoints.network import Checkpoint, NeedsTrust, Network
from rlrec.policies.checkpoints.pickles import MALFORMED
from rlrec.policies.checkpoints.sb3 import fit, zoo
from rlrec.policies.checkpoints.sb3.environment import changed_rewards
from rlrec.policies.checkpoints.sb3.mlp import build_mlp
from rlrec.policies.checkpoints.sb3.own_statistics import Traces, own_statistics, value_unit
from rlrec.policies.checkpoints.sb3.saved import Saved
from rlrec.policies.checkpoints.sb3.trusted import TrustedNetwork
from rlrec.policies.policy import Task


def load(path: Path, request: Request, task: Task) -> Checkpoint:
    """Loads a Stable-Baselines3 zip for a task, with the settings and statistics beside it."""
    with _explaining_failures(request):
        saved = Saved(path, request.spec, request.trusted)
        settings, traces = zoo.find_settings(path), Traces(saved)
        task = fit.with_own_bounds(saved, task) if task.values_only else task
        inputs = fit.fit(saved, settings, task)
        task = fit.as_sb3_counts(saved, task)
        if statistics := own_statistics(path, request, traces, settings):
            fit.add_statistics(inputs, statistics, saved)
        network = _network(saved, request, task)
        description: JsonObject = {"algorithm": saved.algorithm}
        if isinstance(network, TrustedNetwork):
            description["packages"] = network.packages
        unit = changed_rewards(settings, task) or value_unit(statistics, request, traces, settings)
        return Checkpoint(network, inputs, description, unit)


def companions(path: Path, request: Request) -> list[Path]:
    """Returns the files of settings and statistics that loading a checkpoint reads."""
    with _explaining_failures(request):
        settings = zoo.find_settings(path)
        traces = Traces(Saved(path, request.spec, trusted=True))
        statistics = own_statistics(path, request, traces, settings)
    return [*(settings.paths if settings else ()), *([statistics.path] if statistics else ())]


@contextlib.contextmanager
def _explaining_failures(request: Request) -> Iterator[None]:
    try:
        yield
    except NeedsTrust as error:
        raise RlrecError(
            f"{request.spec} is refused: {error}. Only Stable-Baselines3 itself can load it, "
            "which runs code from the file. If you trust it, add --trust-checkpoint."
        ) from error
    except RlrecError:
        raise
    except (*MALFORMED, AssertionError) as error:  # Gymnasium asserts that a space makes sense
        raise DamagedError(
            f"{request.spec} is damaged, or is not from Stable-Baselines3 1 or 2 "
            f"({describe_error(error)[:300]}). Copy it again, or save it with model.save."
        ) from error


def _network(saved: Saved, request: Request, task: Task) -> Network:
    """Returns a checkpoint's network: in NumPy if that can run it, and else in PyTorch."""
    if request.trusted and request.device in (CUDA, AUTO) and gpu_name():
        network = TrustedNetwork(saved, task, request.device)
        if network.device == CUDA:
            return network
    try:
        return build_mlp(saved, task)
    except NeedsTrust:
        if not request.trusted:
            raise
        return TrustedNetwork(saved, task, request.device)
