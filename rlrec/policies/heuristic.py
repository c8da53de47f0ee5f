"""`--policy heuristic`: controllers for classic control, and Meta-World's and BabyAI's experts."""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require
from rlrec.base.types import JsonObject
from rlrec.policies.policy import NO_OUTPUTS, Choice, Policy, Task, Turn
from rlrec.values.types import Env, Value

_Expert = Callable[[Value], Choice]
"""A function that acts in one episode."""


def _cart_pole(position: float, speed: float, angle: float, spin: float) -> int:
    """Returns CartPole's action, which pushes the cart under the pole."""
    return int(0.1 * position + 0.3 * speed + 3 * angle + spin > 0)


def _mountain_car(position: float, speed: float) -> int:
    """Returns MountainCar's action, which pushes along the car's motion."""
    # At rest, set off away from the nearer slope's foot: that saves a swing.
    rightwards = speed > 0 if abs(speed) > 1e-3 else position < -0.49
    return 2 if rightwards else 0


def _mountain_car_continuous(position: float, speed: float) -> np.ndarray:
    # Force costs its square, so a gentle push along the motion beats a full one.
    return np.array([math.copysign(min(1.0, 0.15 + 8 * abs(speed)), speed)], np.float32)


def _acrobot(*state: float) -> int:
    """Returns Acrobot's action, which pumps energy into the swing."""
    shoulder_spin, elbow_spin = state[4:]
    return 2 if elbow_spin - 2 * shoulder_spin > 0 else 0


def _pendulum(cos: float, sin: float, spin: float) -> np.ndarray:
    """Returns Pendulum's torque, which balances it near the top and else swings it up."""
    if cos > 0.85:
        torque = -10 * math.atan2(sin, cos) - 2 * spin
    else:
        missing_energy = 15 * (1 - cos) - spin**2 / 2
        torque = missing_energy * math.copysign(1, spin)
    return np.array([max(-2.0, min(2.0, torque))], np.float32)


# By the id without its version: the controller, and the length of its observation.
CONTROLLERS: dict[str, tuple[Callable[..., Value], int]] = {
    "CartPole": (_cart_pole, 4),
    "MountainCar": (_mountain_car, 2),
    "MountainCarContinuous": (_mountain_car_continuous, 2),
    "Acrobot": (_acrobot, 6),
    "Pendulum": (_pendulum, 3),
}


def has_heuristic(env_id: str) -> bool:
    return env_id.startswith(tuple(EXPERTS)) or env_id.rpartition("-v")[0] in CONTROLLERS


def heuristic_for(task: Task) -> Policy:
    return (PackagedExpert if task.name.startswith(tuple(EXPERTS)) else HeuristicPolicy)(task)


class HeuristicPolicy(Policy):
    """A hand-written controller for one of Gymnasium's classic control environments."""

    deterministic = True

    def __init__(self, task: Task) -> None:
        family = task.name.rpartition("-v")[0]
        if family not in CONTROLLERS:
            raise RlrecError(
                f"There is no heuristic for {task.name}, only for {', '.join(CONTROLLERS)}, "
                "Meta-World and BabyAI. Give a script of your own as --policy file.py:name."
            )
        self._control, size = CONTROLLERS[family]
        if task.observation_space.shape != (size,):
            raise RlrecError(
                f"The heuristic for {family} needs its {size} raw observations, not "
                f"{task.observation_space}. Change what is stored with --filter, not --wrapper."
            )
        certain = isinstance(task.action_space, spaces.Discrete)
        self._outputs = {"log_probs": 0.0} if certain else NO_OUTPUTS

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        control, outputs = self._control, self._outputs
        return [(control(*np.asarray(turn.observation).tolist()), outputs) for turn in turns]

    def describe(self) -> list[JsonObject]:
        return [{"name": "heuristic", "kind": "heuristic"}]


def _meta_world_expert(env: Env) -> _Expert:
    tasks = require("metaworld", "Its experts").ALL_V3_ENVIRONMENTS
    name = next(name for name, kind in tasks.items() if isinstance(env, kind))
    expert = require("metaworld.policies", "Its experts").ENV_POLICY_MAP[name]()

    def act(observation: Value) -> Choice:
        # The expert changes the observation in place, and warns of actions that are clipped.
        with warnings.catch_warnings(action="ignore"):
            action = expert.get_action(observation.copy())
        return np.clip(action, -1, 1).astype(np.float32), NO_OUTPUTS

    return act


def _baby_ai_expert(env: Env) -> _Expert:
    bot = require("minigrid.utils.baby_ai_bot", "BabyAI's bot").BabyAIBot(env)
    return lambda observation: (int(bot.replan()), {"log_probs": 0.0})


EXPERTS = {"Meta-World/": _meta_world_expert, "BabyAI-": _baby_ai_expert}
"""Maps the start of an environment's id to the function that makes its expert."""


class PackagedExpert(Policy):
    """The expert that comes with a Meta-World or BabyAI environment."""

    deterministic = True

    def __init__(self, task: Task) -> None:
        self._make = next(make for start, make in EXPERTS.items() if task.name.startswith(start))
        if self._make is _meta_world_expert and task.observation_space.shape != (39,):
            raise RlrecError(
                f"Meta-World's experts need its 39 raw observations, not {task.observation_space}. "
                "Change what is stored with --filter, not --wrapper."
            )

    def start(self, turn: Turn) -> None:
        turn.state = self._make(turn.own_environment("The expert").unwrapped)

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        return [turn.state(turn.observation) for turn in turns]

    def describe(self) -> list[JsonObject]:
        return [{"name": "heuristic", "kind": "heuristic"}]
