"""`collect` beside the simulators that are written in C++, which store nothing."""

import functools

import numpy as np

import rlrec
from scripts.benchmarks.measuring import Figure, Race, folder, pinned
from scripts.benchmarks.recording import past_start_up, recorder, seeds_of
from scripts.benchmarks.rivals import atari, bare_loop, batched_loop

LANES = 8


def random_loop(env, count, calls):
    """Returns a function that steps a vector environment with actions that were drawn beforehand.

    The reset is not timed, since it loads the games.
    """
    space = getattr(env, "single_action_space", env.action_space)
    actions = np.array([space.sample() for _ in range(count * 64)])
    rng, observations = np.random.default_rng(0), env.reset()[0]

    def run():
        drawn = iter(actions[rng.integers(len(actions), size=(calls, count))])
        return batched_loop(env, calls, lambda _: next(drawn), observations)

    return run


def pool(name, count, **options):
    import envpool

    return envpool.make_gymnasium(name, num_envs=count, num_threads=1, **options)


def pixels():
    from ale_py.vector_env import AtariVectorEnv

    for game, episodes in (("Breakout", 24), ("Pong", 5)):
        name, judged = f"ALE/{game}-v5", game == "Breakout"
        sticky = {"repeat_action_probability": 0.25}
        with folder() as path, pinned(1):  # simulators' threads inherit this one core
            h5, zarr = (
                recorder(name, path / file, episodes=episodes, preset="atari")
                for file in ("a.h5", "a.zarr")
            )
            seeds, env = seeds_of(zarr, path / "a.zarr"), atari(name)
            # The same actions give games of the same length, and so the same share of time in
            # resets.
            actions = rlrec.open(path / "a.zarr").column("actions").tolist()

            def bare(env=env, seeds=seeds[: episodes // 2], actions=actions):
                remaining = iter(actions)
                return bare_loop(env, seeds, lambda _: next(remaining))

            ale = AtariVectorEnv(game.lower(), LANES, num_threads=1, use_fire_reset=False, **sticky)
            race = Race(
                h5=h5,
                ale=random_loop(ale, LANES, 500),
                zarr=zarr,
                envpool=random_loop(pool(f"{game}-v5", LANES, **sticky), LANES, 400),
                bare=bare,
            )
            sizes = [rlrec.inspect(path / file) for file in ("a.zarr", "a.h5")]
        yield race.speed(f"{game}, Zarr / ALE's `AtariVectorEnv`", "zarr", "ale", 0.9)
        yield race.speed(f"{game}, HDF5 / ALE's `AtariVectorEnv`", "h5", "ale", 0.75)
        yield race.speed(f"{game}, Zarr / EnvPool", "zarr", "envpool")
        yield race.speed(f"{game}, Zarr / bare loop", "zarr", "bare", 0.9 if judged else None)
        yield race.speed(f"{game}, HDF5 / bare loop", "h5", "bare", 0.85 if judged else None)
        for store, summary, most in zip(("Zarr", "HDF5"), sizes, (150, 500)):
            size = summary["bytes"] / summary["steps"]
            yield Figure(f"{game}, bytes a step in {store}", size, most if judged else None, True)


def cnn():
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    name = "ALE/Breakout-v5"
    envs = DummyVecEnv([functools.partial(atari, name)] * 16)
    model, observations = PPO("CnnPolicy", envs, n_steps=8, seed=0, device="cpu"), envs.reset()

    def theirs(calls=200):
        nonlocal observations
        for _ in range(calls):
            observations = envs.step(model.predict(observations)[0])[0]
        return calls * 16

    with folder() as path:
        model.save(path / "cnn.zip")
        ours = past_start_up(
            name, path / "a.zarr", 16, episodes=64, num_envs=16, preset="atari",
            policy=path / "cnn.zip", trust_checkpoint=True, stochastic=True,
        )  # fmt: skip
        race = Race(warm_up=False, ours=ours, theirs=theirs)
    title = "CNN on Breakout, `--num-envs 16` / SB3's `predict` loop on 16"
    yield race.speed(title, "ours", "theirs", 1.1)


def envpool():
    for name, own, count, calls, options in (
        ("CartPole-v1", "CartPole-v1", 1024, 600, {"episodes": 80_000, "vector": True}),
        ("Hopper-v5", "Hopper-v4", 16, 600, {"episodes": 500}),
        ("HalfCheetah-v5", "HalfCheetah-v4", 16, 1500, {"episodes": 24}),
    ):
        with folder() as path, pinned(1):
            through = recorder(f"envpool/{own}", path / "b.h5", num_envs=count, steps=count * calls)
            race = Race(
                ours=recorder(name, path / "a.h5", **options),
                theirs=random_loop(pool(own, count), count, calls),
                through=through,
            )
        flag, target = (", `--vector`", 2) if "vector" in options else ("", None)
        yield race.speed(f"random {name}{flag} / EnvPool", "ours", "theirs", target)
        if own != "HalfCheetah-v4":  # the group `storing-envpool` measures it
            yield race.speed(f"recording from EnvPool's {own} / EnvPool", "through", "theirs")
