"""Loading a Stable-Baselines3 zip with its settings and statistics."""

from pathlib import Path
from typing import Any

from rlrec.base.errors import DamagedError, RlrecError, describe_error, warn
from rlrec.base.wording import listed
from rlrec.policies.checkpoints.network import Checkpoint, NeedsTrust, Network, Request
from rlrec.policies.checkpoints.pickles import MALFORMED
from rlrec.policies.checkpoints.sb3 import fit, zoo
from rlrec.policies.checkpoints.sb3.mlp import build_mlp
from rlrec.policies.checkpoints.sb3.saved import Saved
from rlrec.policies.checkpoints.sb3.trusted import TrustedNetwork
from rlrec.policies.checkpoints.statistics import (
    Statistics,
    unclaimed_statistics,
    warn_of_unused_statistics,
)
from rlrec.policies.devices import AUTO, CUDA, gpu_name
from rlrec.policies.policy import Task


def load(path: Path, request: Request, task: Task) -> Checkpoint:
    try:
        return _load(path, request, task)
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


def companions(path: Path, request: Request) -> list[Path]:
    settings = zoo.find_settings(path)
    statistics = _find_statistics(path, request, settings)
    if statistics and request.vecnormalize == "auto" and not settings:
        statistics = None if _saved_without_statistics(path, request) else statistics
    return [file for file in (settings and settings.path, statistics) if file]


def _load(path: Path, request: Request, task: Task) -> Checkpoint:
    saved = Saved(path, request.spec, request.trusted)
    settings = zoo.find_settings(path)
    task = fit.with_own_bounds(saved, task) if task.values_only else task
    inputs = fit.fit(saved, settings, task)
    task = fit.as_sb3_counts(saved, task)
    description: dict[str, Any] = {"algorithm": saved.algorithm}
    files = [file for file in companions(path, request) if not settings or file != settings.path]
    if files:
        fit.add_statistics(inputs, Statistics(files[0], request.trusted), saved)
        description["statistics"] = files[0].name
        if request.vecnormalize == "auto" and not zoo.is_usual_name(files[0]):
            warn(
                f"{request.spec} is given the statistics in {files[0].name}, which lies beside it. "
                "--vecnormalize names others, or none."
            )
    elif request.vecnormalize == "auto":
        _check_none_needed(path, saved, settings)
    network = _network(saved, request, task)
    packages = {"packages": network.packages} if isinstance(network, TrustedNetwork) else {}
    return Checkpoint(network, inputs, description | packages)


def _network(saved: Saved, request: Request, task: Task) -> Network:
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


def _find_statistics(path: Path, request: Request, settings: zoo.Settings | None) -> Path | None:
    if request.vecnormalize != "auto":
        return None if request.vecnormalize == "none" else Path(request.vecnormalize).expanduser()
    if settings and not settings.normalises:
        return None
    return next((place for place in zoo.statistics_places(path) if place.is_file()), None)


def _saved_without_statistics(path: Path, request: Request) -> bool:
    """If so, statistics that happen to lie in its folder are another checkpoint's."""
    try:
        return Saved(path, request.spec, trusted=True).was_normalised is False
    except (*MALFORMED, AssertionError):
        return False  # loading reports the damage


def _check_none_needed(path: Path, saved: Saved, settings: zoo.Settings | None) -> None:
    candidates = listed(unclaimed_statistics(path))
    beside = f" Beside it are {candidates}." if candidates else ""
    if settings and settings.normalises:
        on_hub = settings.path.parent == path.parent
        expected = settings.path.with_name("vec_normalize.pkl" if on_hub else "vecnormalize.pkl")
        raise RlrecError(
            f"{saved.name} needs its observation statistics, says {settings.path}, but "
            f"{expected} is missing. Put it back, or name it with --vecnormalize FILE.{beside}"
        )
    if not settings and saved.was_normalised:
        raise RlrecError(
            f"{saved.name} was trained inside VecNormalize, but there is no vecnormalize.pkl "
            "beside it. Name the statistics with --vecnormalize FILE, or give --vecnormalize none "
            f"if only the rewards were normalised.{beside}"
        )
    if candidates and not settings and saved.was_normalised is None:
        warn_of_unused_statistics(saved.name, candidates)
