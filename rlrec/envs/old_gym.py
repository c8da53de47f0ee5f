"""Telling an environment of the old `gym` package, so that its refusal names the way out."""

import sys

from rlrec.base.loading import inherits_from

PORT = (
    "Port it to Gymnasium, or put it inside shimmy's GymV21CompatibilityV0(env=...), or "
    "GymV26CompatibilityV0 from gym 0.26 on."
)
ADVICE = f"{PORT} Give a function that does so as file.py:name."
# What Gymnasium and Python say of an environment with gym's classes, `reset` or `step`.
_SIGNS = (
    "Gym is incompatible with Gymnasium",
    "must inherit from the gymnasium.Env class",
    "reset() got an unexpected keyword argument",
    "(expected 5, got 4)",
)


def is_from_gym(value: object) -> bool:
    return inherits_from(value, "gym")


def is_registered_in_gym(name: str) -> bool:
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    return name in getattr(registry, "env_specs", registry)  # the former before gym 0.24


def advice_for(problem: str) -> str:
    """Returns advice to add to an error that the old gym's interface causes, or else ''."""
    is_old = any(sign in problem for sign in _SIGNS)
    return f" It seems to be written for the old gym package. {ADVICE}" if is_old else ""
