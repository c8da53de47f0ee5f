"""`collect` on JAX simulators, beside an expert's own loop: `vmap` inside `scan`.

The simulators need an environment of their own, so `jax_simulators` runs this module in that one.
"""

import functools
import json
import os
import subprocess
import sys
from dataclasses import asdict

from scripts.benchmarks.measuring import SETTINGS, Figure, Race, folder

# The name, the default lanes, the episodes of a lane, the peer's steps in a call, and the target.
CASES = (
    ("brax/hopper", 64, 128, 250, 0.8),
    ("playground/CartpoleBalance", 128, 16, 250, 0.7),
    ("gymnax/CartPole-v1", 1024, 256, 250, 0.5),
)


def jax_simulators():
    subprocess.run(["scripts/venv", ".venv-jax", "-r", ".ci/jax.txt"], check=True)
    for cores in (1, 2):
        command = [".venv-jax/bin/python", "-m", __name__, str(cores), str(SETTINGS["rounds"])]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        yield from (Figure(**json.loads(line)) for line in printed.splitlines() if line[:1] == "{")


def own_calls(name):
    """Returns a simulator's own reset, step and random action for one lane, and its time limit."""
    import jax

    family, task = name.split("/")
    if family == "gymnax":
        import gymnax

        env, parameters = gymnax.make(task)

        def step(key, state, action):
            observation, state, *rest = env.step_env(key, state[1], action, parameters)
            return (observation, state), observation, *rest

        def reset(key):
            begun = env.reset_env(key, parameters)
            return begun, begun[0]

        return reset, step, env.action_space(parameters).sample, parameters.max_steps_in_episode
    if family == "brax":
        from brax import envs

        env = envs.get_environment(task)
    else:
        from mujoco_playground import registry

        env = registry.load(task, config_overrides={"impl": "jax"})

    def reset(key):
        state = env.reset(key)
        return state, state.obs

    def step(key, state, action):
        state = env.step(state, action)
        return state, state.obs, state.reward, state.done > 0, (state.metrics, state.info)

    shape = (env.action_size,)
    return reset, step, lambda key: jax.random.uniform(key, shape, minval=-1, maxval=1), 1000


def expert_loop(name, lanes, steps_in_a_call, episodes):
    """Returns a function that runs about `episodes`, and counts the steps of those that ended.

    The loop works out resets only in steps in which an episode ends.
    """
    import jax
    import jax.numpy as jnp
    import numpy as np

    reset, step, sample, limit = own_calls(name)
    reset_all = jax.jit(lambda key: jax.vmap(reset)(jax.random.split(key, lanes)))

    def one_step(carry, key):
        (states, observations), lengths = carry
        keys = jax.random.split(key, 2 * lanes + 1)
        actions = jax.vmap(sample)(keys[:lanes])
        *after, rewards, ended, infos = jax.vmap(step)(keys[lanes:-1], states, actions)
        done = ended | (lengths + 1 >= limit)

        def with_resets():
            def pick(new, old):
                return jnp.where(done.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(
                    old.dtype
                )

            return jax.tree.map(pick, reset_all(keys[-1]), tuple(after))

        following = jax.lax.cond(done.any(), with_resets, lambda: tuple(after))
        row = done, lengths + 1, observations, actions, rewards, ended, after[1], infos
        return (following, jnp.where(done, 0, lengths + 1)), row

    @jax.jit
    def rollout(carry, key):
        return jax.lax.scan(one_step, carry, jax.random.split(key, steps_in_a_call))

    def run():
        key, kept, count = jax.random.PRNGKey(0), 0, 0
        carry = reset_all(key), jnp.zeros(lanes, int)
        while count < episodes:
            carry, rows = rollout(carry, key := jax.random.split(key)[0])
            done, lengths, *_ = jax.tree.map(np.asarray, rows)
            kept, count = kept + int(lengths[done].sum()), count + int(done.sum())
        return kept

    return run


def main(cores, rounds):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])  # before XLA starts threads
    SETTINGS["rounds"] = rounds
    import rlrec
    from rlrec.recording.vector import setup

    # Every run gets the simulator of the first, with its programs, so that no compiling is timed.
    built, make = {}, setup.make_vector_env
    setup.make_vector_env = lambda recipe, *rest: (
        built.get(recipe.env) or built.setdefault(recipe.env, make(recipe, *rest))
    )

    def ours(name, path, episodes):
        return int(rlrec.collect(name, path, episodes=episodes, overwrite=True).lengths.sum())

    for name, lanes, each, steps_in_a_call, target in CASES:
        if name not in (sys.argv[3:] or [name]):
            continue
        with folder() as path:
            race = Race(
                cores,
                ours=functools.partial(ours, name, path / "a.zarr", lanes * each),
                theirs=expert_loop(name, lanes, steps_in_a_call, lanes * each),
            )
        title = f"`{name}`, {lanes:,} lanes, {cores} core{'s' * (cores > 1)} / `vmap` in `scan`"
        print(json.dumps(asdict(race.speed(title, "ours", "theirs", target))), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]))
