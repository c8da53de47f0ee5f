"""Restoring MuJoCo's state with the function that the docs give."""

import numpy as np

from tests.support.pages import blocks_of


def restore(model, data, info):
    (code,) = [block for _, block in blocks_of("docs/pixels.md") if "def restore" in block]
    exec(code, names := {})
    names["restore"](model, data, info)


def assert_restores_exactly(episode, env, physics=None, compared=lambda observation: observation):
    """From the start and from the middle, every later step equals the stored one."""
    for first, info in ((0, episode.reset_info), (5, episode[4].info)):
        env.reset(seed=episode.seed)
        env.step(episode.actions[-1])  # so that nothing is right by being left alone
        restore(*(physics() if physics else (env.unwrapped.model, env.unwrapped.data)), info)
        for t in range(first, len(episode)):
            observation, reward, *_ = env.step(episode.actions[t])
            np.testing.assert_equal(compared(observation), compared(episode[t].next_observation))
            assert reward == episode.rewards[t]


def without_the_step_before(observation):
    """Meta-World's observation, less the copy of the one before that it keeps in Python."""
    return np.delete(observation, slice(18, 36))
