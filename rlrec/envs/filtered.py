"""An environment that looks like a filtered dataset, to evaluate what was trained on one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlrec.base.tree import KeyPath
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.filters.chain import FilterChain
from rlrec.values.types import Env, Info, ResetOptions, ResetResult, StepResult, Value


class FilteredEnv(RebuildableWrapper):
    """Shows observations, rewards and infos as they were stored, and takes actions as stored."""

    def __init__(self, env: Env, chain: FilterChain | Sequence[str]) -> None:
        if not isinstance(chain, FilterChain):  # as when `env.spec` rebuilds this wrapper
            chain = FilterChain(chain, env.observation_space, env.action_space)
        super().__init__(env, chain=chain.settings)
        self.chain = chain
        self.observation_space = chain.observation_space
        self.action_space = chain.action_space
        self._filters = chain.start()

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        observation, info = self.env.reset(seed=seed, options=options)
        self._filters = self.chain.start()
        return self._filters.observation(observation), self._info(info)

    def step(self, action: Value) -> StepResult:
        action = self._filters.restore_action(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = self._filters.reward(reward)
        observation = self._filters.observation(observation)
        return observation, reward, terminated, truncated, self._info(info)

    def _info(self, info: Info) -> Info:
        return _kept(info, self.chain.keeps_info, ()) if "infos" in self.chain.changes else info


def _kept(info: Mapping[Any, Any], keeps: Callable[[KeyPath], bool], parents: KeyPath) -> Info:
    """Returns a nested info with only the values whose key paths `keeps` accepts."""
    kept = {}
    for key, value in info.items():
        if isinstance(value, Mapping) and value:
            if members := _kept(value, keeps, (*parents, key)):
                kept[key] = members
        elif keeps((*parents, key)):
            kept[key] = value
    return kept
