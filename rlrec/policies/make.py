"""From a behaviour's settings to a policy."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlrec.base.devices import CUDA, check_device
from rlrec.base.errors import RlrecError, UsageError, suggest, warn
from rlrec.base.loading import file_of, inherits_from, name_of
from rlrec.base.types import Spec
from rlrec.options.checkpoint_series import HUB, HUMAN, LEROBOT_SETTINGS, OnDemand
from rlrec.options.recipe import Behaviour, EnvSettings, split_agent
from rlrec.policies.agents import AgentsPolicy
from rlrec.policies.batched import BatchedPolicy, is_batched
from rlrec.policies.checkpoints import Request
from rlrec.policies.chunks import ChunkedPolicy
from rlrec.policies.expert import WithExpert
from rlrec.policies.exploration import EpsilonPolicy, NoisyPolicy
from rlrec.policies.heuristic import heuristic_for
from rlrec.policies.human import person_of
from rlrec.policies.jitted import JittedPolicy, is_jitted
from rlrec.policies.mixture import WeightedMixture
from rlrec.policies.policy import Policy, Task
from rlrec.policies.script import Script, ScriptPolicy, SquashedActions
from rlrec.policies.shared import key_of_spaces
from rlrec.policies.uniform import RandomPolicy
from rlrec.values.spaces import AgentDict
from rlrec.values.types import Batch

BUILT_IN: dict[str, Callable[[Task], Policy]] = {
    "random": RandomPolicy,
    "heuristic": heuristic_for,
    HUMAN: person_of,
}
_MAY_BE_SQUASHED = {"script", "onnx", "torchscript", "torch.export", "lerobot"}


def make_policy(behaviour: Behaviour, task: Task) -> Policy:
    """Returns the policy that the options describe, with its exploration, mixture and expert."""
    check_device(behaviour.device)
    if isinstance(behaviour, EnvSettings):  # a recipe is both
        task = replace(task, settings=behaviour)
    policy = _make_mixture(behaviour, task)
    if behaviour.expert:
        try:
            expert = _make_mixture(behaviour.of_expert, replace(task, is_for_labels=True))
        except RlrecError as error:
            error.add_note("(This is about --expert, whose options go in --expert-option.)")
            raise
        when = behaviour.expert_when and Script(behaviour.expert_when, behaviour.device, task)
        policy = WithExpert(policy, expert, float(behaviour.expert_share), when, task)
    entries = policy.describe()
    if behaviour.device == CUDA and not (task.device or any("device" in each for each in entries)):
        warn(
            "--device cuda changes nothing here. A script must ask for `device`, and a "
            "Stable-Baselines3 MLP runs in NumPy unless you add --trust-checkpoint."
        )
    return policy


def _make_mixture(behaviour: Behaviour, task: Task) -> Policy:
    """Returns the policies that share the episodes as one, each with its exploration."""
    statistics, mixture = _statistics_for_each(behaviour), behaviour.mixture()
    without_exploration: list[Policy] = []

    def make(given: tuple[int | None, Spec], task: Task) -> Policy:
        """Returns the policy for `(index of its --policy, spec)`. The default has no index."""
        place, spec = given
        without_exploration.append(
            _make_one(spec, "" if place is None else statistics[place], behaviour, task)
        )
        return _with_exploration(without_exploration[-1], behaviour, task)

    split = enumerate(map(split_agent, behaviour.policy))
    by_agent = {agent: (place, spec) for place, (agent, spec) in split if agent}
    if isinstance(task.action_space, AgentDict):
        policies: list[Policy] = [AgentsPolicy(task, each[:2], by_agent, make) for each in mixture]
    elif of_agents := behaviour.policies_by_agent()[1]:
        raise UsageError(f"{of_agents[0]} is no file, and {task.name} has no agents. Check it.")
    else:
        policies = [make(each[:2], task) for each in mixture]
    if behaviour.stochastic:
        _check_sampling(without_exploration)
    kinds = {policy.describe()[0]["kind"] for policy in without_exploration}
    if behaviour.squashed and not kinds & _MAY_BE_SQUASHED:
        raise UsageError(
            "--squashed is for scripts, LeRobot, and ONNX, TorchScript and torch.export files. "
            "Drop it: the actions of any other policy are scaled already, as in its training."
        )
    if behaviour.policy_keys and kinds - {"lerobot", "random"} and "lerobot" not in kinds:
        raise UsageError("--policy-key names the inputs of a LeRobot checkpoint. Drop it.")
    if behaviour.action_chunk and "lerobot" not in kinds:
        _check_chunks(without_exploration)
    if len(policies) == 1:
        return policies[0]
    return WeightedMixture(policies, [share for *_, share in mixture])


def value_function(
    spec: Spec,
    task: Task,
    trust_checkpoint: bool = False,
    vecnormalize: Spec = None,
    values_fit: bool = False,
) -> Callable[[Batch, np.ndarray], np.ndarray]:
    """Returns a function from raw observations and step numbers to a checkpoint's values.

    The values are float32, in the units of the environment's rewards.
    """
    from rlrec.policies.checkpoints.load import load_checkpoint, locate
    from rlrec.policies.checkpoints.policy import values_of

    if not _is_checkpoint(spec):
        raise UsageError(f"{name_of(spec)} has no values. Name a checkpoint.")
    behaviour = Behaviour((spec,), vecnormalize=vecnormalize, trust_checkpoint=trust_checkpoint)
    request = Request.of(spec, _statistics_for_each(behaviour)[0], behaviour)
    return values_of(load_checkpoint(locate(request.spec), request, task), values_fit)


def files_of(behaviour: Behaviour) -> list[Path]:
    """Returns every local file that `make_policy` reads. Those on the Hub are not among them."""
    from rlrec.policies.checkpoints.load import local_files

    files: list[Path] = []
    for series, statistics in zip(behaviour.series, _statistics_for_each(behaviour)):
        for spec in series:
            if _is_checkpoint(spec):
                files += local_files(Request.of(spec, statistics, behaviour))
            elif isinstance(spec, str | os.PathLike) and (script := file_of(os.fspath(spec))):
                files.append(script)
    return list(dict.fromkeys(files + (files_of(behaviour.of_expert) if behaviour.expert else [])))


def _make_one(spec: Spec, statistics: str, behaviour: Behaviour, task: Task) -> Policy:
    """Returns the checkpoint, built-in policy or script that `spec` names, without exploration."""
    if _is_checkpoint(spec):
        return _make_checkpoint(spec, statistics, behaviour, task)
    if isinstance(spec, str) and spec in BUILT_IN:
        return BUILT_IN[spec](task)
    named = os.fspath(spec) if isinstance(spec, os.PathLike) else spec
    script = Script(named, behaviour.device, task)
    if is_jitted(script):
        if behaviour.squashed:
            raise UsageError(
                f"--squashed does not apply to {script.name}. Scale its actions in it."
            )
        return JittedPolicy(script, task)
    squashed = SquashedActions(script.name, task) if behaviour.squashed else None
    kind = BatchedPolicy if is_batched(script) else ScriptPolicy
    policy = kind(script, squashed.task if squashed else task, squashed)
    size = behaviour.action_chunk
    return ChunkedPolicy(policy, task.action_space, size) if size else policy


def _make_checkpoint(spec: Spec, statistics: str, behaviour: Behaviour, task: Task) -> Policy:
    # Imported here, so that a run without checkpoints does not wait for their readers.
    from rlrec.policies.checkpoints.load import load_checkpoint, locate
    from rlrec.policies.checkpoints.policy import CheckpointPolicy, OnDemandPolicy

    request = Request.of(spec, statistics, behaviour)
    if (path := locate(request.spec)).name == LEROBOT_SETTINGS:
        from rlrec.policies.checkpoints.lerobot.policy import LeRobotPolicy

        if statistics != "auto":
            raise UsageError(f"{request.spec} holds its own normaliser. Drop --vecnormalize.")
        return LeRobotPolicy(path, request.spec, behaviour, task)

    def load() -> CheckpointPolicy:
        checkpoint = load_checkpoint(path, request, task)
        if not isinstance(spec, OnDemand):  # each source loads it, to check that it fits
            spaces = key_of_spaces(task.observation_space, task.action_space)
            key = request, checkpoint.description["hash"], spaces
            network = task.models.shared(key, checkpoint.network)
            checkpoint = replace(checkpoint, network=network)
        return CheckpointPolicy(checkpoint, task, behaviour.stochastic)

    return OnDemandPolicy(load) if isinstance(spec, OnDemand) else load()


def _is_checkpoint(spec: Spec) -> bool:
    """Returns whether `spec` is a checkpoint, and raises unless it is a policy of some kind."""
    if not isinstance(spec, str | os.PathLike):
        if inherits_from(getattr(spec, "__self__", spec), "stable_baselines3"):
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
    if ":" in os.path.splitdrive(text)[1]:
        return False
    if os.path.dirname(text) or os.path.splitext(text)[1] or not isinstance(spec, str):
        raise RlrecError(f"There is no checkpoint {text}. Check the path.")
    raise UsageError(
        f"Unknown policy {text!r}. Use {', '.join(BUILT_IN)}, a checkpoint's file, "
        f"{HUB}owner/repo, file.py:name or module:name.{suggest(text, BUILT_IN)}"
    )


def _statistics_for_each(behaviour: Behaviour) -> list[str]:
    """Returns the --vecnormalize of each --policy, or "" for one that is no checkpoint."""
    flags = [_is_checkpoint(series[0]) for series in behaviour.series]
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
    return [next(remaining) if flag else "" for flag in flags]


def _with_exploration(policy: Policy, behaviour: Behaviour, task: Task) -> Policy:
    if behaviour.action_noise:
        policy = NoisyPolicy(policy, task, float(behaviour.action_noise))
    if behaviour.epsilon and not isinstance(policy, RandomPolicy):  # random is uniform already
        policy = EpsilonPolicy(policy, task, float(behaviour.epsilon))
    return policy


def _check_sampling(policies: list[Policy]) -> None:
    """Raises if --stochastic can affect none of the policies, and warns if it affects only some."""
    fixed = [p.describe()[0]["name"] for p in policies if p.deterministic or p.runs_user_code]
    problem = f"--stochastic finds no distribution to sample from in {', '.join(fixed)}."
    if len(fixed) == len(policies):
        raise UsageError(f"{problem} Explore with --epsilon or --action-noise instead.")
    if fixed:
        warn(f"{problem} It changes only the other policies.")


def _check_chunks(policies: list[Policy]) -> None:
    """Raises if --action-chunk can affect none of the policies."""
    others = [each for each in policies if not isinstance(each, RandomPolicy)]
    if others and not any(isinstance(each, ChunkedPolicy) for each in others):
        raise UsageError(
            f"{others[0].describe()[0]['name']} gives one action at a time. Drop --action-chunk, "
            "which is for scripts that are not jitted and for LeRobot's checkpoints."
        )
