"""The references: an episode's keys as the manual gives them, and plain loops over one lane."""

import jax
import numpy as np

# With these options of XLA, compiling takes well under half the time.
QUICK_COMPILING = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0}


def key_at(episode, stream, step=None):
    """Returns an episode's key of "reset", or that of "step" or "policy" for one step."""
    keys = jax.random.split(jax.random.PRNGKey(episode.seed), 4)
    key = keys[["reset", "step", "policy"].index(stream)]
    return key if step is None else jax.random.fold_in(key, step)


def assert_close(found, wanted, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), found, wanted)


def assert_follows(episode, reset, step, tolerance=1e-5):
    """Plays an episode's actions, and compares all that comes back with what is stored.

    `reset` gives (state, observation), and `step` (state, observation, reward, terminated, info).
    """
    state, observation = reset(key_at(episode, "reset"))
    for index, stored in enumerate(episode):
        assert_close(stored.observation, observation, tolerance)
        key = key_at(episode, "step", index)
        state, observation, reward, terminated, info = step(state, stored.action, key)
        assert_close(stored.reward, reward, tolerance)
        assert stored.terminated == bool(terminated)
        assert_close(stored.info, info, tolerance)
    assert_close(episode.final_observation, observation, tolerance)
