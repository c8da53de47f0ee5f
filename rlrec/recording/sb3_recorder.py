"""The `Recorder` of Stable-Baselines3's VecEnv.

It poses as the VecEnv itself, and not as one more wrapper, since EvalCallback refuses a training
environment whose wrappers are not those of the one that it evaluates in.
"""

import copy
from collections.abc import Callable
from typing import Any, Self, cast

from rlrec.envs.sb3_vec_env import AsVectorEnv, is_sb3, sb3_layers


class VecEnvProxy:
    """An object that has the class and the attributes of `venv`."""

    def __init__(self, venv: Any) -> None:
        vars(self)["_venv"] = venv

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return cast(type, self._venv.__class__)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_venv"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._venv, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles only the VecEnv, as a VecNormalize pickles only itself."""
        return self._venv.__reduce_ex__(protocol)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Recording(VecEnvProxy):
    """Poses as a Stable-Baselines3 VecEnv, and sends its resets and steps through a recorder.

    The recorder sees a Gymnasium adapter, whose `result` is what the VecEnv itself last returned.
    """

    def __init__(self, venv: Any, record: Callable[[AsVectorEnv], Any]) -> None:
        super().__init__(venv)
        adapter = AsVectorEnv(venv)
        vars(self).update(_adapter=adapter, _recorder=record(adapter))

    def reset(self) -> Any:
        self._recorder.reset()
        return self._adapter.result

    def step(self, actions: Any) -> Any:
        self._recorder.step(actions)
        return self._adapter.result

    def step_async(self, actions: Any) -> None:
        vars(self)["_actions"] = copy.copy(actions)

    def step_wait(self) -> Any:
        return self.step(self._actions)

    def close(self) -> None:
        self._recorder.close()


def record_vec_env(venv: Any, record: Callable[[AsVectorEnv], Any]) -> VecEnvProxy:
    """Returns a VecEnv that records, beneath any VecNormalize so that the values are raw."""
    normalizers = [layer for layer in sb3_layers(venv) if is_sb3(layer, "VecNormalize")]
    if not normalizers:
        return _Recording(venv, record)
    normalizers[-1].venv = _Recording(normalizers[-1].venv, record)
    return VecEnvProxy(venv)
