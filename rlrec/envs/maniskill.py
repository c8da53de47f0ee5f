"""ManiSkill's environments, which give tensors with a batch axis even when there is only one."""

from collections.abc import Mapping
from typing import Any

from rlrec.base.errors import UsageError
from rlrec.base.loading import inherits_from
from rlrec.base.tree import Tree
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.values.snapshot import as_numpy
from rlrec.values.types import Env, ResetOptions, ResetResult, StepResult, Value


def unbatched(env: Env) -> Env:
    """Removes the batch axis from a ManiSkill environment, unless a wrapper changed its space.

    Any other environment is returned as it is.
    """
    inner: Any = env.unwrapped
    if not inherits_from(inner, "mani_skill", "BaseEnv"):
        return env
    if inner.num_envs != 1:
        env.close()
        raise UsageError(
            f"With num_envs={inner.num_envs}, ManiSkill gives a batch of environments and not one. "
            "Drop that argument."
        )
    return Unbatched(env) if env.observation_space == inner.observation_space else env


class Unbatched(RebuildableWrapper):
    """Returns the observations, rewards, infos and frames of a batch of one as plain values.

    Each reset rebuilds the scene, unless its options say otherwise. An ordinary one keeps the
    contacts of the episode before, so that a gripper seems to hold what it has let go of.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        inner: Any = env.unwrapped
        self.observation_space = inner.single_observation_space

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        options = {"reconfigure": True, **(options or {})}
        observation, info = self.env.reset(seed=seed, options=options)
        return _only_row(observation), _only_row(info)

    def step(self, action: Value) -> StepResult:
        observation, reward, terminated, truncated, info = map(_only_row, self.env.step(action))
        return observation, float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return _only_row(self.env.render())


def _only_row(value: Tree) -> Tree:
    """Returns a value with each tensor replaced by a NumPy copy of its one row."""
    if isinstance(value, Mapping):
        return {key: _only_row(member) for key, member in value.items()}
    if not hasattr(value, "detach"):
        return value
    array = as_numpy(value).copy()
    return array[0] if array.shape[:1] == (1,) else array
