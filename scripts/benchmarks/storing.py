"""What storing costs beside batched simulators, in CPU time and in memory."""

import time

from scripts.benchmarks.free import FRAMES, STATES, FreeSimulator, floor
from scripts.benchmarks.measuring import Figure, Race, folder, in_a_process, pinned
from scripts.benchmarks.recording import recorder
from scripts.benchmarks.simulators import pool, random_loop

CPU = time.process_time
BUDGET_MB = 256


def free_recorder(env, path, episodes, clock):
    options = {"vector": True, "num_envs": env.num_envs, "episodes": episodes}
    return recorder(lambda num_envs: env, path, clock, **options)


def beside_the_floor():
    # Enough batches that no chunk of a dataset holds an observation twice.
    for title, lanes, space, batches, rounds, uneven, target in (
        ("1,024 lanes of states", 1024, STATES, 256, 8, False, 0.5),
        ("64 lanes of 96×96 frames", 64, FRAMES, 64, 2, False, 0.6),
        ("1,024 lanes of states, episodes of 1 to 200 steps", 1024, STATES, 256, 8, True, None),
    ):
        env = FreeSimulator(lanes, space, batches=batches, uneven=uneven)
        with folder() as path:
            race = Race(
                clock=CPU,
                ours=free_recorder(env, path / "a.zarr", lanes * rounds, CPU),
                floor=lambda: floor(env, 200 * rounds, path / "floor"),  # noqa: B023
            )
        yield race.speed(f"{title} / the floor", "ours", "floor", target)


def beside_envpool():
    name, lanes = "HalfCheetah-v4", 16
    with folder() as path, pinned(1):
        ours = recorder(f"envpool/{name}", path / "a.zarr", CPU, num_envs=lanes, episodes=6 * lanes)
        race = Race(clock=CPU, ours=ours, theirs=random_loop(pool(name, lanes), lanes, 6000))
    yield race.speed(f"recording from EnvPool's {name} / EnvPool", "ours", "theirs", 0.85)


def memory():
    before = "import rlrec.stores.zarr\nfrom scripts.benchmarks.free import FreeSimulator"
    with folder() as path:
        job = (
            f"rlrec.collect(FreeSimulator, '{path}/a.zarr', vector=True, num_envs=4096, "
            "episodes=4096, env_args=dict(length={}, batches=8), overwrite=True)"
        )
        (_, short), (seconds, long) = (in_a_process(job.format(n), before) for n in (1, 1000))
    detail = f"{long:.0f} MB against {short:.0f}; {seconds / 4.096:.1f} µs per step"
    title = "peak MB, 4,096 lanes of 1,000 steps, above that of one step"
    yield Figure(title, long - short, BUDGET_MB, True, detail)
