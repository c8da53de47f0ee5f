"""The experts that come with Meta-World and BabyAI, as `--policy heuristic`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require
from rlrec.policies.policy import NO_OUTPUTS, Outputs, Policy, Task, Turn

_Expert = Callable[[Any], tuple[Any, Outputs]]
"""For one episode: from an observation to a decision."""


def _meta_world(env: Any) -> _Expert:
    tasks = require("metaworld", "Its experts").ALL_V3_ENVIRONMENTS
    name = next(name for name, kind in tasks.items() if isinstance(env, kind))
    expert = require("metaworld.policies", "Its experts").ENV_POLICY_MAP[name]()

    def act(observation: Any) -> tuple[Any, Outputs]:
        # It changes the observation in place, and warns of actions that the environment clips.
        with warnings.catch_warnings(action="ignore"):
            action = expert.get_action(observation.copy())
        return np.clip(action, -1, 1).astype(np.float32), NO_OUTPUTS

    return act


def _baby_ai(env: Any) -> _Expert:
    bot = require("minigrid.utils.baby_ai_bot", "BabyAI's bot").BabyAIBot(env)
    return lambda observation: (int(bot.replan()), {"log_probs": 0.0})


EXPERTS = {"Meta-World/": _meta_world, "BabyAI-": _baby_ai}
"""By the start of an environment's id."""


class ExpertPolicy(Policy):
    deterministic = True

    def __init__(self, task: Task) -> None:
        self._make = next(make for start, make in EXPERTS.items() if task.name.startswith(start))
        if self._make is _meta_world and task.observation_space.shape != (39,):
            raise RlrecError(
                f"Meta-World's experts need its 39 raw observations, not {task.observation_space}. "
                "Change what is stored with --filter, not --wrapper."
            )

    def start(self, turn: Turn) -> None:
        turn.state = self._make(turn.own_environment("The expert").unwrapped)

    def act(self, turns: Sequence[Turn]) -> Sequence[tuple[Any, Outputs]]:
        return [turn.state(turn.observation) for turn in turns]

    def describe(self) -> list[dict[str, Any]]:
        return [{"name": "heuristic", "kind": "heuristic"}]
