"""From a `--policy` spec to a policy."""

from typing import Any

from rlrec.base.errors import UsageError, suggest
from rlrec.policies.heuristic import HeuristicPolicy
from rlrec.policies.policy import Behaviour, Policy, Task
from rlrec.policies.script import ScriptPolicy
from rlrec.policies.uniform import RandomPolicy

BUILT_IN = {"random": RandomPolicy, "heuristic": HeuristicPolicy}


def make_policy(behaviour: Behaviour, task: Task) -> Policy:
    (spec,) = behaviour.policy
    return _make_one(spec, task)


def _make_one(spec: Any, task: Task) -> Policy:
    if not isinstance(spec, str) or ":" in spec:
        return ScriptPolicy(spec, task)
    if spec in BUILT_IN:
        return BUILT_IN[spec](task)
    raise UsageError(
        f"Unknown policy {spec!r}. Use random, heuristic, file.py:name or module:name."
        f"{suggest(spec, BUILT_IN)}"
    )
