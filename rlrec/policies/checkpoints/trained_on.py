"""Warnings for a checkpoint whose name says that it was trained on another environment.

HalfCheetah and Walker2d, for one, have the same spaces, so only the name can tell.
"""

import re
from pathlib import Path

import gymnasium

from rlrec.base.errors import warn
from rlrec.policies.policy import Task

_NAMED = re.compile(r"(?:[a-z0-9_]+[-_])?(?P<env>[A-Z].*)-v(?P<version>\d+)(?:[-_].*)?")
_CURRENT = re.compile(r"(?:.*[/:])?(?P<env>.+)-v(?P<version>\d+)")
_SAME_IN_EVERY_VERSION = {"cartpole", "pendulum"}
_STICKY_BY_VERSION = {"0": 0.25, "4": 0.0, "5": 0.25}


def _plain_name(env: str) -> str:
    return re.sub(r"\W|^ALE|NoFrameskip|Deterministic", "", env).lower()


def warn_of_other_env(path: Path, name: str, task: Task) -> None:
    # The Zoo's best_model.zip has the environment in the name of its folder.
    named = _NAMED.fullmatch(path.stem) or _NAMED.fullmatch(path.absolute().parent.name)
    if not named or not (current := _CURRENT.fullmatch(task.name)):
        return
    first, second = _plain_name(named["env"]), _plain_name(current["env"])
    trained = f"By its name, {name} was trained on {named['env']}"
    if first not in second and second not in first:
        # SAC-v2.zip names no environment.
        if first in {_plain_name(spec.name) for spec in gymnasium.registry.values()}:
            warn(f"{trained}, not on {task.name}.")
    elif task.sticky_actions is not None:
        sticky = _STICKY_BY_VERSION.get(named["version"], task.sticky_actions)
        flag = "--env-arg repeat_action_probability"
        if "AtariPreprocessing" in task.wrappers:
            flag = "--preset-arg sticky"
        if sticky != task.sticky_actions:
            warn(
                f"{trained}-v{named['version']}, where a frame repeats the action before with "
                f"chance {sticky:g}. Here it is {task.sticky_actions:g}, so it may play worse. "
                f"To match its training, add {flag}={sticky}."
            )
    elif named["version"] != current["version"] and second not in _SAME_IN_EVERY_VERSION:
        warn(
            f"{trained}-v{named['version']}. The dynamics or the rewards of {task.name} can "
            "differ, so it may not score as it did."
        )
