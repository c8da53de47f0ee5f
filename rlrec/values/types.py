"""The type names for what environments, policies and filters exchange."""

from typing import Any, SupportsFloat, TypeAlias

import gymnasium
import numpy as np

Space: TypeAlias = gymnasium.Space[Any]
Env: TypeAlias = gymnasium.Env[Any, Any]
Wrapper: TypeAlias = gymnasium.Wrapper[Any, Any, Any, Any]

Value: TypeAlias = Any
"""One observation or action. Its space decides whether it is an array, a dict, a tuple or text."""
Batch: TypeAlias = Any
"""Many values of one space, as dicts and tuples shaped like the space with an array at each leaf.

The arrays have a row for each value. A space that is neither a Dict nor a Tuple has a bare array.
"""
Info: TypeAlias = dict[Any, Any]
"""The info of a reset or a step. Environments use keys that are not text, too."""
Arrays: TypeAlias = dict[str, np.ndarray]
"""Arrays by their names or their columns' paths."""

ResetOptions: TypeAlias = dict[str, Any]
ResetResult: TypeAlias = tuple[Value, Info]
StepResult: TypeAlias = tuple[Value, SupportsFloat, bool, bool, Info]
"""What `Env.step` returns: the observation, the reward, terminated, truncated and the info."""

VectorEnvLike: TypeAlias = Any
"""A Gymnasium `VectorEnv`, or a batched simulator with the same calls, such as EnvPool's."""
VectorInfos: TypeAlias = Any
"""A vector environment's infos: a dict of arrays with `_key` masks, or a list of dicts."""
VectorReset: TypeAlias = tuple[Batch, VectorInfos]
VectorStep: TypeAlias = tuple[Batch, Any, Any, Any, VectorInfos]
"""The observations, rewards, terminations, truncations and infos of all a simulator's lanes."""
