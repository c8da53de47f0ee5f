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
from scripts.benchmarks.rivals import bare_loop, batched_loop, minari_collector

EXPERT = Path(__file__).parents[2] / "examples/ppo-cartpole.zip"
FRAMES = """
import gymnasium, numpy as np
class Frames(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (1080, 1920, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, length):
        self.length = length
    def reset(self, seed=None, options=None):
        self.t = 0
        return np.full((1080, 1920, 3), seed % 255, np.uint8), {}
    def step(self, action):
        self.t += 1
        return np.full((1080, 1920, 3), self.t, np.uint8), 0.0, self.t == self.length, False, {}
"""


def recorder(env, path, clock=time.perf_counter, **options):
    """Returns a function that records, and returns its steps and its seconds without start-up."""

    def run():
        began = []
        steps = rlrec.collect(
            env,
            path,
            overwrite=True,
            progress=lambda *_: began.append(clock()),
            **options,
        ).steps
        return steps, clock() - began[0]

    return run


def past_start_up(env, path, at_once, **options):
    """Returns a `recorder` for a run that builds its workers or environments after it has begun.

    It subtracts the steps and the time of a run that has `at_once` episodes of one step.
    """
    short = recorder(env, path, **options | {"episodes": at_once, "max_episode_steps": 1})
    whole = recorder(env, path, **options)

    def run():
        (few, start_up), (steps, seconds) = short(), whole()
        return steps - few, seconds - start_up

    return run


def seeds_of(run, path):
    """Calls `run`, and returns the seeds of the dataset that it wrote to `path`."""
    run()
    return rlrec.open(path).seeds.tolist()


def random_policy():
    cases = [
        ("CartPole-v1", 8000, 0.85),
        ("Hopper-v5", 800, 1.1),
        ("HalfCheetah-v5", 30, 1.1),
    ]
    for name, episodes, target in cases:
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
        yield race.speed(f"random {name} / Minari", "ours", "minari")


def vector():
    with folder() as path:
        env = gymnasium.make("CartPole-v1")
        ours = recorder("CartPole-v1", path / "a.h5", episodes=80_000, vector=True)
        race = Race(ours=ours, bare=lambda: bare_loop(env, range(5000)))
    yield race.speed("random CartPole-v1, `--vector` / bare loop", "ours", "bare", 10)


def batched():
    import torch

    torch.manual_seed(0)
    sizes = (4, 64), (64, 64), (64, 2)
    first, second, last = (torch.nn.Linear(*each) for each in sizes)
    network = torch.nn.Sequential(first, torch.nn.Tanh(), second, torch.nn.Tanh(), last)

    def act(observations):
        with torch.inference_mode():
            logits = network(torch.from_numpy(observations))
            return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1).numpy()

    def loop(count, mode, steps):
        env = gymnasium.make_vec("CartPole-v1", count, mode)
        return lambda: batched_loop(env, steps, act)

    marked = rlrec.batched(lambda observations: act(observations))
    with folder() as path:

        def ours(**options):
            return recorder("CartPole-v1", path / "a.h5", **options)

        race = Race(
            wide=ours(policy=marked, vector=True, episodes=60_000),
            wide_loop=loop(1024, "vector_entry_point", 1300),
            narrow=ours(policy=marked, vector=True, num_envs=64, episodes=15_000),
            narrow_loop=loop(64, "vector_entry_point", 5000),
            single=ours(policy=marked, episodes=4000),
            single_loop=loop(64, "sync", 1500),
            rows=ours(policy=act, episodes=1000),
        )
    for title, ours, theirs, target in (
        ("`--vector`, 1,024 at once / a loop on that simulator", "wide", "wide_loop", 0.8),
        ("`--vector`, 64 at once / a loop on that simulator", "narrow", "narrow_loop", 0.8),
        ("`--vector`, 64 at once / a loop on `SyncVectorEnv`", "narrow", "single_loop", None),
        ("64 single environments / a loop on `SyncVectorEnv`", "single", "single_loop", None),
        ("row by row / a loop on `SyncVectorEnv`", "rows", "single_loop", None),
    ):
        yield race.speed(f"PyTorch script on CartPole-v1, {title}", ours, theirs, target)


def search():
    """Times runs with a condition against plain runs that take exactly the same steps."""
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
        yield race.time(title, "ours", "plain", 1.1)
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
            ("SAC", "Hopper-v5", SAC, path / "sac.zip", 640, 4, 3),
        ):
            ours = past_start_up(name, path / "a.h5", 32, episodes=episodes, policy=file)
            seeds, env = seeds_of(ours, path / "a.h5")[::share], gymnasium.make(name)
            model = kind.load(file, device="cpu")

            def act(observation, model=model):
                return model.predict(observation, deterministic=True)[0]

            race = Race(ours=ours, theirs=lambda: bare_loop(env, seeds, act))  # noqa: B023
            yield race.speed(f"{title} on {name} / SB3's `predict` loop", "ours", "theirs", target)


def replay():
    for name, episodes in (("Blackjack-v1", 10_000), ("CartPole-v1", 4000), ("Hopper-v5", 500)):
        with folder() as path:
            ours = recorder(name, path / "a.h5", episodes=episodes)
            steps = ours()[0]

            def again(path=path, steps=steps):
                assert rlrec.verify(path / "a.h5", replay=True)["ok"]
                return steps

            race = Race(recording=ours, replay=again)
        title = f"time of `verify --replay` on {name} / of recording"
        yield race.time(title, "replay", "recording")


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
            def run():
                subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
                return 1

            return run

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
    title = "time of a 10-episode job / of importing gymnasium and h5py"
    yield race.time(title, "job", "imports", 1.5, "run")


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
        job = "rlrec.collect(Frames, '{}/{}.zarr', episodes={}, env_args={{'length': {}}})"
        many, few = (
            in_a_process(job.format(path, count, count, 100 // count), FRAMES)[1]
            for count in (100, 2)
        )
        title = "peak memory, 100 one-step episodes of 1080p frames / two of 50 steps"
        yield Figure(title, many / few, 1.3, True, f"{many:.0f} MB against {few:.0f}")
        peaks = []
        for steps in (1_000_000, 100_000):
            file = path / f"pendulum{steps}.h5"
            rlrec.collect("Pendulum-v1", file, episodes=1, max_episode_steps=steps)
            batches = f"rlrec.open('{file}').transitions(4096, serve='stream', memory=16 << 20)"
            peaks.append(in_a_process(f"sum(1 for _ in zip(range(500), {batches}))")[1])
        title = "peak memory of a stream of 16 MiB, one episode of a million steps / of 100,000"
        detail = "{:.0f} MB against {:.0f}".format(*peaks)
        yield Figure(title, peaks[0] / peaks[1], 1.3, True, detail)
