"""Stable-Baselines3's VecEnv as a vector environment of Gymnasium."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import batch_space

from rlrec.base.errors import RlrecError
from rlrec.base.loading import inherits_from
from rlrec.values.types import Batch, Info, ResetOptions, VectorReset, VectorStep

_FINAL, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


def is_sb3(env: object, name: str = "VecEnv") -> bool:
    """Returns whether `env` is of the class of Stable-Baselines3 that has this name."""
    return inherits_from(env, "stable_baselines3", name)


def sb3_layers(venv: Any) -> list[Any]:
    """Returns a VecEnv's wrappers, outermost first, and then the VecEnv itself."""
    return [venv, *(sb3_layers(venv.venv) if is_sb3(venv, "VecEnvWrapper") else [])]


class AsVectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Adapts a Stable-Baselines3 VecEnv to Gymnasium's vector API, with same-step autoreset.

    `result` keeps what the VecEnv itself last returned.
    """

    def __init__(self, venv: Any) -> None:
        self._venv, self._innermost, self.num_envs = venv, sb3_layers(venv)[-1], venv.num_envs
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        self.observation_space = batch_space(venv.observation_space, self.num_envs)
        self.action_space = batch_space(venv.action_space, self.num_envs)
        self.metadata = {"autoreset_mode": "SameStep"}
        self.result: Any = None
        self.single_spec = self._shared_spec()
        """The spec that all its environments share, if they are Gymnasium's own and unwrapped."""

    def _shared_spec(self) -> EnvSpec | None:
        """Returns the spec that all sub-environments share, if they are plain Gymnasium ones."""
        names = {type(layer).__name__ for layer in sb3_layers(self._venv)}
        if not names <= {"DummyVecEnv", "SubprocVecEnv", "VecMonitor"}:
            return None
        # A subprocess dies if it is asked for what it cannot pickle, so the id comes first.
        for text in self._venv.env_method("__str__"):
            registered = gymnasium.registry.get(text.split("<")[-1].rstrip(">"))
            if not str(registered and registered.entry_point).startswith("gymnasium.envs."):
                return None
        first, *others = self._venv.get_attr("spec")
        is_plain = first and all(each.name == "Monitor" for each in first.additional_wrappers)
        return first if is_plain and all(repr(each) == repr(first) for each in others) else None

    def reset(self, *, seed: Any = None, options: ResetOptions | None = None) -> VectorReset:
        self.result = self._venv.reset()
        return self.result, self._reset_infos()

    def step(self, actions: Batch) -> VectorStep:
        observations, rewards, dones, sb3_infos = self.result = self._venv.step(actions)
        dones = np.asarray(dones, bool)
        truncateds = dones & np.array([info.get(_TRUNCATED, False) for info in sb3_infos], bool)
        infos = [
            {k: v for k, v in info.items() if k not in (_FINAL, _TRUNCATED)} for info in sb3_infos
        ]
        for lane in np.flatnonzero(dones):
            if _FINAL not in sb3_infos[lane]:
                raise RlrecError(
                    f"The VecEnv ended an episode without info[{_FINAL!r}], so its last "
                    "transition is unknown. Mend it, or record the environments inside it."
                )
            ending = {"final_obs": sb3_infos[lane][_FINAL], "final_info": infos[lane]}
            infos[lane] = self._reset_infos()[lane] | ending
        return observations, rewards, dones & ~truncateds, truncateds, infos

    def _reset_infos(self) -> list[Info]:
        return list(getattr(self._innermost, "reset_infos", [{}] * self.num_envs))

    def close(self, **options: Any) -> None:
        self._venv.close()

    def __del__(self) -> None:
        """Does nothing. Gymnasium 1.0 would close the environment here."""
