"""The speed and memory of `collect`."""

import compileall
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

import rlrec
from scripts.benchmarks.measuring import Figure, Race, folder, in_a_process
from scripts.benchmarks.rivals import atari, bare_loop, minari_collector

EXPERT = Path(__file__).parents[2] / "examples/ppo-cartpole.zip"


def recorder(env, path, **options):
    """Times a run from its first episode to its published file, which leaves out start-up."""

    def run():
        began = []
        steps = rlrec.collect(
            env,
            path,
            overwrite=True,
            progress=lambda *_: began.append(time.perf_counter()),
            **options,
        ).steps
        return steps, time.perf_counter() - began[0]

    return run


def past_start_up(env, path, at_once, **options):
    """Likewise for a run that builds workers or environments late. The steps and time of a run
    with one step in each of its first `at_once` episodes are taken off."""
    short = recorder(env, path, **options | {"episodes": at_once, "max_episode_steps": 1})
    whole = recorder(env, path, **options)

    def run():
        (few, start_up), (steps, seconds) = short(), whole()
        return steps - few, seconds - start_up

    return run


def seeds_of(run, path):
    run()
    return rlrec.open(path).seeds.tolist()


def random_policy():
    cases = [
        ("CartPole-v1", 8000, 0.85, 25),
        ("Hopper-v5", 800, 1.1, None),
        ("HalfCheetah-v5", 30, 1.1, None),
    ]
    for name, episodes, target, over_minari in cases:
        with folder() as path:
            ours, env = recorder(name, path / "a.h5", episodes=episodes), gymnasium.make(name)
            seeds = seeds_of(ours, path / "a.h5")
            few = seeds[: max(4, min(200, episodes // 4))]
            race = Race(
                ours=ours,
                bare=lambda: bare_loop(env, seeds),  # noqa: B023
                minari=lambda: minari_collector(env, few, path)[:2],  # noqa: B023
            )
        yield race.speed(f"random {name} / bare loop", "ours", "bare", target)
        yield race.speed(f"random {name} / Minari", "ours", "minari", over_minari)


def vector():
    with folder() as path:
        env = gymnasium.make("CartPole-v1")
        ours = recorder("CartPole-v1", path / "a.h5", episodes=80_000, vector=True)
        race = Race(ours=ours, bare=lambda: bare_loop(env, range(5000)))
    yield race.speed("random CartPole-v1, `--vector` / bare loop", "ours", "bare", 10)


def search():
    """Against a plain run of all its attempts, which takes the very same steps."""
    for name, attempts, kind in (
        ("CartPole-v1", 8000, "min_return"),
        ("CartPole-v1", 8000, "where"),
        ("Hopper-v5", 800, "min_return"),
    ):
        with folder() as path:
            plain = recorder(name, path / "a.h5", episodes=attempts)
            steps, returns = plain()[0], rlrec.open(path / "a.h5").returns
            least = float(np.median(returns)) + 1e-9
            condition = {"min_return": least, "where": lambda e, r=least: e.rewards.sum() >= r}
            kept = int((returns >= least).sum())
            ours = recorder(name, path / "b.h5", episodes=kept, **{kind: condition[kind]})
            race = Race(plain=plain, ours=lambda ours=ours, steps=steps: (steps, ours()[1]))
        flag = kind.replace("_", "-")
        title = f"time of a step of {name}, half rejected by `--{flag}` / none"
        figure = race.speed(title, "plain", "ours", 1.1)
        figure.at_most = True
        yield figure
    with folder() as path:
        job = (
            "rlrec.collect('CartPole-v1', '{}/{}.h5', episodes=99, min_length={}, "
            "max_attempts=2**30)"
        )
        few, many = (in_a_process(job.format(path, least, least))[1] for least in (55, 85))
        counts = [rlrec.inspect(path / f"{least}.h5")["attempts"] for least in (85, 55)]
    title = "peak memory, {:,} attempts / {:,}".format(*counts)
    yield Figure(title, many / few, 1.1, True, f"{many:.0f} MB against {few:.0f}")


def checkpoints():
    from stable_baselines3 import PPO, SAC

    with folder() as path:
        # What a network costs does not depend on its weights, so this one is left untrained.
        SAC("MlpPolicy", "Hopper-v5", buffer_size=1, seed=0).save(path / "sac.zip")
        for title, name, kind, file, episodes, share, target in (
            ("PPO", "CartPole-v1", PPO, EXPERT, 192, 24, 15),
            ("SAC", "Hopper-v5", SAC, path / "sac.zip", 640, 4, 3.5),
        ):
            ours = past_start_up(name, path / "a.h5", 32, episodes=episodes, policy=file)
            seeds, env = seeds_of(ours, path / "a.h5")[::share], gymnasium.make(name)
            model = kind.load(file, device="cpu")

            def act(observation, model=model):
                return model.predict(observation, deterministic=True)[0]

            race = Race(ours=ours, theirs=lambda: bare_loop(env, seeds, act))  # noqa: B023
            yield race.speed(f"{title} on {name} / SB3's `predict` loop", "ours", "theirs", target)


def pixels():
    for game, episodes in (("Breakout", 14), ("Pong", 2), ("MsPacman", 3)):
        name, judged = f"ALE/{game}-v5", game == "Breakout"
        with folder() as path:
            h5, zarr = (
                recorder(name, path / file, episodes=episodes, preset="atari")
                for file in ("a.h5", "a.zarr")
            )
            seeds, env = seeds_of(zarr, path / "a.zarr"), atari(name)
            # The same actions, since games of other lengths would share the reset's cost otherwise.
            actions = rlrec.open(path / "a.zarr").column("actions").tolist()

            def bare(env=env, seeds=seeds, actions=actions):
                remaining = iter(actions)
                return bare_loop(
                    env, seeds, lambda _: (env.action_space.sample(), next(remaining))[1]
                )

            unseeded = lambda: bare_loop(env, [None] * episodes)  # noqa: B023, E731
            race = Race(warm_up=False, h5=h5, zarr=zarr, bare=bare, unseeded=unseeded)
            sizes = [rlrec.inspect(path / file) for file in ("a.zarr", "a.h5")]
        yield race.speed(f"{game}, Zarr / bare loop", "zarr", "bare", 0.9 if judged else None)
        yield race.speed(f"{game}, HDF5 / bare loop", "h5", "bare", 0.85 if judged else None)
        yield race.speed(f"{game}, Zarr / loop with unseeded resets", "zarr", "unseeded")
        for store, summary, most in zip(("Zarr", "HDF5"), sizes, (150, 500)):
            size = summary["bytes"] / summary["steps"]
            yield Figure(f"{game}, bytes a step in {store}", size, most if judged else None, True)


def workers():
    for name, options in (
        ("Hopper-v5", {"episodes": 2000}),
        ("ALE/Breakout-v5", {"episodes": 28, "preset": "atari"}),
    ):
        with folder() as path:
            one, two = (
                past_start_up(name, path / "a.h5", count, workers=count, **options)
                for count in (1, 2)
            )
            race = Race(cores=2, warm_up=False, one=one, two=two)
        yield race.speed(f"{name}, two workers / one", "two", "one", 1.7)


def start_up():
    compileall.compile_dir(Path(rlrec.__file__).parent, quiet=1)  # as an install does
    with folder() as path:

        def timed(*arguments):
            return lambda: (
                subprocess.run([sys.executable, *arguments], capture_output=True, check=True) and 1
            )

        job = timed(
            "-m",
            "rlrec",
            "collect",
            "CartPole-v1",
            "--episodes=10",
            "--overwrite",
            f"-o{path}/a.h5",
        )
        race = Race(cores=2, job=job, imports=timed("-c", "import gymnasium, h5py"))
    figure = race.speed(
        "time of a 10-episode job / of importing gymnasium and h5py", "imports", "job", 1.5, "run"
    )
    figure.at_most = True
    yield figure


def memory():
    with folder() as path:
        small, large = (
            in_a_process(f"rlrec.collect('CartPole-v1', '{path}/{steps}.h5', steps={steps})")[1]
            for steps in (300_000, 3_000_000)
        )
        detail = f"{large:.0f} MB against {small:.0f}"
        yield Figure(
            "peak memory, 3 million CartPole steps / 0.3 million", large / small, 1.2, True, detail
        )
        # Breakout never ends if the ball is never served.
        _, peak = in_a_process(
            f"assert rlrec.collect('ALE/Breakout-v5', '{path}/long.h5', episodes=1, "
            "preset='atari', policy=lambda observation: 0).steps == 27_000"
        )
        yield Figure("peak MB, recording one Atari episode of 27,000 steps", peak, 400, True)
        _, peak = in_a_process(f"rlrec.open('{path}/long.h5')[0][13_500]")
        yield Figure("peak MB, reading one step from its middle", peak)
