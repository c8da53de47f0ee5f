"""The controls of well-known environments, written as a file of controls would be."""

import re
from typing import Any

from gymnasium import spaces

from rlrec.base.errors import UsageError
from rlrec.base.loading import inherits_from
from rlrec.base.types import JsonObject
from rlrec.envs.traits import is_atari
from rlrec.values.types import Env

_ATARI_KEYS = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "space"}
_KEY_PAIRS = (("left", "right"), ("down", "up"), ("a", "d"), ("s", "w"), ("q", "e"), ("z", "c"))
_STICKS = ("left-x", "left-y", "right-x", "right-y", "", "")


def _actions(*buttons: tuple[str, str, int], **settings: object) -> JsonObject:
    """Returns controls with a label, some keys and an action for each button."""
    tables = [
        {"label": label, "keys": keys.split(), "action": action} for label, keys, action in buttons
    ]
    return {"actions": tables, **settings}


def _axis(label: str, less: str, more: str, analog: str = "", **settings: float) -> JsonObject:
    return {
        "label": label,
        "less": less.split(),
        "more": more.split(),
        "analog": analog,
        **settings,
    }


def _directions(*order: str, **others: str) -> JsonObject:
    """Returns turn-based controls with the arrows as the first actions, and then other keys."""
    buttons = [*zip(order, order), *others.items()]
    return _actions(*((*each, action) for action, each in enumerate(buttons)), turn_based=True)


_BY_CLASS: dict[str, JsonObject] = {
    "CartPoleEnv": _actions(("push left", "left", 0), ("push right", "right", 1)),
    "MountainCarEnv": _actions(("push left", "left", 0), ("push right", "right", 2), idle=1),
    "Continuous_MountainCarEnv": {"axes": [_axis("push", "left", "right", "left-x")]},
    "AcrobotEnv": _actions(("swing left", "left", 0), ("swing right", "right", 2), idle=1),
    "PendulumEnv": {"axes": [_axis("torque", "right", "left", "-left-x")]},
    "FrozenLakeEnv": _directions("left", "down", "right", "up"),
    "CliffWalkingEnv": _directions("up", "right", "down", "left"),
    "TaxiEnv": _directions("down", "up", "right", "left", pickup="e pad-b", dropoff="q pad-x"),
    "PushTEnv": {"axes": [_axis("across", "", "", "mouse-x"), _axis("down", "", "", "mouse-y")]},
}
_MINIGRID = _actions(
    ("turn left", "left", 0), ("turn right", "right", 1), ("forward", "up", 2),
    ("pick up", "e pad-b", 3), ("drop", "q pad-x", 4), ("toggle", "space", 5),
    ("done", "f pad-y", 6), turn_based=True,
)  # fmt: skip
_META_WORLD = {
    "axes": [
        _axis("left, right", "left", "right", "left-x"),
        _axis("near, far", "down", "up", "left-y"),
        _axis("lower, raise", "s", "w", "right-y"),
        _axis("close the gripper", "", "space", rest=-1),
    ]
}


def default_controls(env: Env, name: str, has_frame_rate: bool) -> JsonObject:
    """Returns the controls of a known environment, or else plain ones for a small action space."""
    inner: Any = env.unwrapped
    space = env.action_space
    if space == inner.action_space:
        if known := next(
            filter(None, (_BY_CLASS.get(c.__name__) for c in type(inner).__mro__)), None
        ):
            return known
        if is_atari(env) and isinstance(space, spaces.Discrete):
            return _atari(inner.get_action_meanings())
        if inherits_from(inner, "minigrid"):
            return _MINIGRID
    if inherits_from(inner, "metaworld") and space.shape == (4,):
        return _META_WORLD
    if isinstance(space, spaces.Discrete) and space.n <= 10:
        buttons = (
            (f"action {space.start + n}", str(n), int(space.start + n)) for n in range(space.n)
        )
        return _actions(*buttons, turn_based=not has_frame_rate)
    if (
        isinstance(space, spaces.Box)
        and space.dtype.kind == "f"
        and space.low.size <= len(_KEY_PAIRS)
    ):
        axes = zip(range(space.low.size), _KEY_PAIRS, _STICKS)
        return {"axes": [_axis(f"action {n}", *keys, stick) for n, keys, stick in axes]}
    raise UsageError(
        f"rlrec has no controls for {name}, whose action is {space!s:.200}. Give --controls FILE."
    )


def _atari(meanings: list[str]) -> JsonObject:
    """Returns the joystick of a game whose actions have names such as UPLEFTFIRE."""
    buttons = [
        (" ".join(parts).lower(), "+".join(map(_ATARI_KEYS.__getitem__, parts)), action)
        for action, meaning in enumerate(meanings)
        if (parts := re.findall("|".join(_ATARI_KEYS), meaning))
    ]
    return _actions(*buttons, idle=meanings.index("NOOP") if "NOOP" in meanings else 0)
