"""From a behaviour's settings to a policy."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlrec.base.errors import RlrecError, UsageError, suggest, warn
from rlrec.base.loading import file_of, name_of
from rlrec.options.recipe import Behaviour, split_agent
from rlrec.policies.agents import AgentsPolicy
from rlrec.policies.exploration import EpsilonPolicy, NoisyPolicy
from rlrec.policies.heuristic import heuristic_for
from rlrec.policies.mixture import WeightedMixture
from rlrec.policies.policy import Policy, Task
from rlrec.policies.script import ScriptPolicy
from rlrec.policies.uniform import RandomPolicy
from rlrec.values.spaces import AgentDict

if TYPE_CHECKING:
    from rlrec.policies.checkpoints.network import Request

BUILT_IN: dict[str, Callable[[Task], Policy]] = {
    "random": RandomPolicy,
    "heuristic": heuristic_for,
}
HUB = "hf://"


def make_policy(behaviour: Behaviour, task: Task) -> Policy:
    mixed, of_agents = behaviour.policies_by_agent()
    given = _with_statistics(behaviour)
    bare: list[Policy] = []

    def make(place: int | None, task: Task) -> Policy:
        """From its place among the policies that were given, or None for the default."""
        spec, statistics = ("random", "") if place is None else given[place]
        bare.append(_make_one(spec, statistics, behaviour, task))
        return _explore(bare[-1], behaviour, task)

    agents = [split_agent(spec)[0] for spec in behaviour.policy]
    own = {agent: place for place, agent in enumerate(agents) if agent}
    places: list[Any] = [place for place, agent in enumerate(agents) if not agent] or [None]
    if isinstance(task.action_space, AgentDict):
        policies: list[Policy] = [AgentsPolicy(task, place, own, make) for place in places]
    elif of_agents:
        raise UsageError(f"{of_agents[0]} is no file, and {task.name} has no agents. Check it.")
    else:
        policies = [make(place, task) for place in places]
    if behaviour.stochastic:
        _check_sampling(bare)
    kinds = {policy.describe()[0]["kind"] for policy in bare} if behaviour.squashed else None
    if kinds and not kinds & {"onnx", "torchscript", "torch.export"}:
        raise UsageError(
            "--squashed is for ONNX, TorchScript and torch.export files. Drop it: the actions of a "
            "Stable-Baselines3 zip are scaled already."
        )
    if len(policies) == 1:
        return policies[0]
    return WeightedMixture(policies, behaviour.weights or [1] * len(mixed))


def value_function(
    spec: Any, task: Task, trust_checkpoint: bool = False, vecnormalize: Any = None
) -> Callable[[Any, np.ndarray], np.ndarray]:
    """A checkpoint's float32 values for a batch of raw observations and their step numbers."""
    from rlrec.policies.checkpoints.load import load_checkpoint
    from rlrec.policies.checkpoints.policy import values_of

    if not _is_checkpoint(spec):
        raise UsageError(f"{name_of(spec)} has no values. Name a checkpoint.")
    ((_, statistics),) = _with_statistics(Behaviour((spec,), vecnormalize=vecnormalize))
    return values_of(load_checkpoint(_request(spec, statistics, trust_checkpoint), task))


def files_of(behaviour: Behaviour) -> list[Path]:
    """Every local file that `make_policy` reads. What lies on the Hub is not among them."""
    from rlrec.policies.checkpoints.load import local_files

    files: list[Path] = []
    for spec, statistics in _with_statistics(behaviour):
        if _is_checkpoint(spec):
            files += local_files(_request(spec, statistics, behaviour.trust_checkpoint))
        elif isinstance(spec, str | os.PathLike) and (script := file_of(os.fspath(spec))):
            files.append(script)
    return list(dict.fromkeys(files))


def _make_one(spec: Any, statistics: str, behaviour: Behaviour, task: Task) -> Policy:
    if _is_checkpoint(spec):
        # Imported here, so that a run without checkpoints does not wait for their readers.
        from rlrec.policies.checkpoints.load import load_checkpoint
        from rlrec.policies.checkpoints.policy import CheckpointPolicy

        request = _request(spec, statistics, behaviour.trust_checkpoint, behaviour.squashed)
        return CheckpointPolicy(load_checkpoint(request, task), task, behaviour.stochastic)
    if isinstance(spec, str) and spec in BUILT_IN:
        return BUILT_IN[spec](task)
    return ScriptPolicy(os.fspath(spec) if isinstance(spec, os.PathLike) else spec, task)


def _is_checkpoint(spec: Any) -> bool:
    """Whether `spec` is a checkpoint, or else a built-in policy or a script. Refuses the rest."""
    if not isinstance(spec, str | os.PathLike):
        owner = getattr(spec, "__self__", spec)
        if any(base.__module__.startswith("stable_baselines3.") for base in type(owner).__mro__):
            raise UsageError(
                "A Stable-Baselines3 model is given as a file, so that the dataset can name it. "
                "Call model.save('model.zip'), and pass policy='model.zip'."
            )
        return False
    text = os.fspath(spec)
    if spec in BUILT_IN or file_of(text):
        return False
    if text.endswith(".py"):
        raise UsageError(f"Say which function or class of {text} acts, as in {text}:act.")
    path = os.path.expanduser(text)
    if text.startswith(HUB) or os.path.exists(path) or os.path.isfile(path + ".zip"):
        return True
    if re.match(r"\w+://", text):
        raise UsageError(
            f"Cannot fetch {text}. Download the file, or name it as {HUB}owner/repo[/file]."
        )
    if ":" in text:
        return False
    if os.sep in text or os.path.splitext(text)[1] or not isinstance(spec, str):
        raise RlrecError(f"There is no checkpoint {text}. Check the path.")
    raise UsageError(
        f"Unknown policy {text!r}. Use {', '.join(BUILT_IN)}, a checkpoint's file, "
        f"{HUB}owner/repo, file.py:name or module:name.{suggest(text, BUILT_IN)}"
    )


def _request(spec: Any, statistics: str, trusted: bool, squashed: bool = False) -> "Request":
    from rlrec.policies.checkpoints.network import Request

    return Request(os.fspath(spec), statistics, trusted, squashed)


def _with_statistics(behaviour: Behaviour) -> list[tuple[Any, str]]:
    """Each spec with its share of --vecnormalize."""
    specs = [split_agent(spec)[1] for spec in behaviour.policy]
    flags = list(map(_is_checkpoint, specs))
    given = [os.fspath(path) for path in behaviour.vecnormalize]
    if given and not any(flags):
        raise UsageError("--vecnormalize is for checkpoints, and no --policy names one.")
    if len(given) <= 1:
        given = (given or ["auto"]) * sum(flags)
    if len(given) != sum(flags):
        raise UsageError(
            f"There are {len(given)} --vecnormalize options for {sum(flags)} checkpoint(s). Give "
            "one for all, or one for each in their order, where auto and none are allowed too."
        )
    remaining = iter(given)
    return [(spec, next(remaining) if flag else "") for spec, flag in zip(specs, flags)]


def _explore(policy: Policy, behaviour: Behaviour, task: Task) -> Policy:
    if behaviour.action_noise:
        policy = NoisyPolicy(policy, task, float(behaviour.action_noise))
    if behaviour.epsilon and not isinstance(policy, RandomPolicy):  # it would stay as it is
        policy = EpsilonPolicy(policy, task, float(behaviour.epsilon))
    return policy


def _check_sampling(policies: list[Policy]) -> None:
    fixed = [p.describe()[0]["name"] for p in policies if p.deterministic or p.runs_user_code]
    problem = f"--stochastic finds no distribution to sample from in {', '.join(fixed)}."
    if len(fixed) == len(policies):
        raise UsageError(f"{problem} Explore with --epsilon or --action-noise instead.")
    if fixed:
        warn(f"{problem} It changes only the other policies.")
