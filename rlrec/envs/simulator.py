"""The MuJoCo simulator inside an environment: finding it, and recording its state."""

import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rlrec.base.errors import RlrecError, UsageError


def owner_of(env: gymnasium.Env, attribute: str) -> Any:
    """The environment that has `attribute`: this one, or one inside it, as a maze holds a robot."""
    outer = env.unwrapped
    inner = [each.unwrapped for each in vars(outer).values() if isinstance(each, gymnasium.Env)]
    return next((each for each in (outer, *inner) if hasattr(each, attribute)), None)


class Simulator:
    """The MuJoCo model and data of a Gymnasium or dm_control environment, as they are now."""

    def __init__(self, env: gymnasium.Env, flag: str) -> None:
        self._is_dm_control = is_dm_control(env)
        self._owner: Any = env.unwrapped if self._is_dm_control else owner_of(env, "data")
        if self._owner is None or not hasattr(self.data, "qpos"):
            raise UsageError(f"{flag} is for MuJoCo environments, and this is none. Drop it.")

    @property
    def model(self) -> Any:
        return self._owner.physics.model.ptr if self._is_dm_control else self._owner.model

    @property
    def data(self) -> Any:
        return self._owner.physics.data.ptr if self._is_dm_control else self._owner.data


def is_dm_control(env: gymnasium.Env) -> bool:
    return type(env.unwrapped).__module__.startswith("shimmy.dm_control")


def keep_log_out_of_working_folder() -> None:
    """Without a handler, MuJoCo also writes its warnings to MUJOCO_LOG.TXT."""
    import mujoco

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(lambda message: print(f"MuJoCo: {message}", file=sys.stderr))


class SimState(gymnasium.Wrapper, RecordConstructorArgs):
    """Adds `qpos` and `qvel` to each info: the state that goes with the observation beside it."""

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)
        self._simulator = Simulator(env, "--sim-state")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._with_state(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._with_state(info)

    def _with_state(self, info: dict[str, Any]) -> dict[str, Any]:
        data = self._simulator.data
        state = {"qpos": data.qpos.copy(), "qvel": data.qvel.copy()}
        for key, value in state.items():
            if key in info and not np.array_equal(info[key], value, equal_nan=True):
                raise RlrecError(f"The info has a different {key} of its own. Drop --sim-state.")
        return {**info, **state}
