"""Functional environments and policies, as a user would write them."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import rlrec


class Drift(rlrec.FunctionalEnv):
    """A point that noise and actions push about, until it leaves a square."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)
    max_episode_steps = 12
    fps = 20

    def __init__(self, push=0.3):
        self.push = push

    def reset(self, key):
        position = jax.random.uniform(key, (2,), minval=-0.5, maxval=0.5)
        return {"position": position, "time": 0}, position, {"start": position[0]}

    def step(self, state, action, key):
        position = state["position"] + self.push * action + 0.2 * jax.random.normal(key, (2,))
        state = {"position": position, "time": state["time"] + 1}
        info = {"success": position[0] > 0.5, "deep": {"time": state["time"]}}
        return state, position, position.sum(), jnp.abs(position).max() > 1, False, info

    def render(self, state):
        return np.full((4, 6, 3), 10 * int(state["time"]), np.uint8)


def drift(push=0.3):
    return Drift(push)


class Doors(rlrec.FunctionalEnv):
    """Only some of four doors are open in each step. It observes a dict, and never terminates."""

    action_space = spaces.Discrete(4, start=-1)
    max_episode_steps = 30

    def reset(self, key):
        is_open = jax.random.bernoulli(key, 0.5, (4,)).at[1].set(True)
        return (), {"open": is_open, "pair": (jnp.ones(2), jnp.int32(3))}, {"action_mask": is_open}

    def step(self, state, action, key):
        state, observation, info = self.reset(key)
        return state, observation, action, False, False, info


class WrongInLateLanes(Drift):
    """Stands for a miscompiled simulator: batched, its reset is wrong from the ninth lane on."""

    def reset(self, key):
        @jax.custom_batching.custom_vmap
        def offset(key):
            return jnp.zeros(2)

        @offset.def_vmap
        def offsets(count, is_batched, keys):
            return jnp.zeros((count, 2)).at[8:].set(0.1), True

        state, position, info = super().reset(key)
        return state, position + offset(key), info


@rlrec.jitted
def homing(observations, key, gain=1.0):
    actions = jnp.clip(
        -gain * observations + 0.5 * jax.random.normal(key, observations.shape), -1, 1
    )
    return rlrec.Decision(actions, value=observations[:, 0], extras={"twice": 2 * observations})


@rlrec.batched
def homing_in_numpy(observations):
    return np.clip(np.random.normal(-observations), -1, 1).astype(np.float32)
