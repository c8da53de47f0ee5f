"""Streamed chunks of frames, beside LeRobot's loader and Lance. All run in .venv-robots."""

import functools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import rlrec
from rlrec.base.tree import flatten
from scripts.benchmarks.measuring import (
    Figure,
    Race,
    folder,
    in_a_process,
    in_robots,
    serve_figures,
)

BATCH, HORIZON = 32, 16
# Their workers start, and open their files, before the timing does. Neither loader survives a fork.
WORKERS = {"persistent_workers": True, "multiprocessing_context": "spawn"}
LANCE = Path(sys.prefix, "lance")
# Without their own dependencies, which would replace PyTorch and PyArrow.
LANCE_PACKAGES = (
    "stable-worldmodel==0.1.1", "lancedb", "pylance", "lance-namespace",
    "lance-namespace-urllib3-client", "deprecation", "loguru", "tabulate",
)  # fmt: skip


def beside_other_loaders():
    return in_robots(__name__)


def megabytes(path):
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file()) / 1e6


def our_epoch(path, horizon, history):
    """Draws every sample once, in a tenth of the memory that the dataset's frames take."""
    with rlrec.open(path) as dataset:
        memory = frame_bytes(dataset) // 10
        sampler = dataset.chunks(BATCH, horizon, history, epochs=1, memory=memory)
        assert sampler.served_from == "stream"
        return sum(len(batch["actions"]) for batch in sampler)


def frame_bytes(dataset):
    return dataset.steps * sum(
        each.nbytes for each in flatten(dataset[0][0].observation, "").values()
    )


def race(title, path, open_theirs, target, horizon, history):
    """Yields each store's speed beside a map-style dataset's, at its best number of workers."""
    import torch

    cores, contenders = len(os.sched_getaffinity(0)), {}
    for workers in (0, cores):
        loader = torch.utils.data.DataLoader(
            open_theirs(), BATCH, shuffle=True, num_workers=workers, **(WORKERS if workers else {})
        )
        contenders[f"{workers} workers"] = lambda loader=loader: sum(
            len(b["action"]) for b in loader
        )
    stores = {name: path / f"a.{ending}" for name, ending in (("HDF5", "h5"), ("Zarr", "zarr"))}
    ours = {
        name: functools.partial(our_epoch, file, horizon, history) for name, file in stores.items()
    }
    timed = Race(cores=cores, **contenders, **ours)
    best = min(contenders, key=lambda name: sorted(timed.costs[name])[len(timed.costs[name]) // 2])
    for name, file in stores.items():
        figure = timed.speed(f"{title.format(name)}, {best}", name, best, target, "sample")
        sizes = f"{megabytes(file):.3g} against {megabytes(path / 'theirs'):.3g} MB"
        yield replace(figure, detail=f"{figure.detail}; {sizes}")


def two_cameras(path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = rlrec.collect(
        "Meta-World/MT1", path / "a.zarr", env_args={"env_name": "reach-v3", "num_goals": 2},
        policy="heuristic", action_noise=0.3, task="reach", episodes=6, max_episode_steps=150,
        cameras=["corner", "gripperPOV"], pixel_size="256x256", fast_frames=True, workers=2,
    )  # fmt: skip
    rlrec.concat([dataset], path / "a.h5")
    rlrec.export(dataset, path / "theirs", format="lerobot")
    fps = dataset.manifest["sources"][0]["fps"]
    samples = functools.partial(
        LeRobotDataset, "local/dataset", path / "theirs", return_uint8=True,
        delta_timestamps={"action": [step / fps for step in range(HORIZON)]},
    )  # fmt: skip
    yield from race("chunks of two cameras, {} / LeRobot's loader", path, samples, 3, HORIZON, 1)
    rlrec.concat([dataset] * 10, path / "ten.zarr")
    draw = "sum(1 for _ in zip(range(200), rlrec.open({!r}).chunks(32, 16, memory=100 << 20)))"
    small, large = (in_a_process(draw.format(str(path / n)))[1] for n in ("a.zarr", "ten.zarr"))
    title = "peak memory of a stream of 100 MiB, 3.5 GB of frames / 0.35 GB"
    yield Figure(title, large / small, 1.2, True, f"{large:.0f} MB against {small:.0f}")


def push_t(path):
    if not LANCE.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", LANCE]
        subprocess.run([*install, "--no-deps", *LANCE_PACKAGES], check=True)
        subprocess.run([*install, "pydantic"], check=True)
    sys.path.append(str(LANCE))
    from stable_worldmodel.data import LanceDataset, LanceWriter

    dataset = rlrec.collect(
        "gym_pusht/PushT-v0", path / "a.zarr", env_args={"obs_type": "pixels_agent_pos"},
        episodes=30, infos=False, workers=2,
    )  # fmt: skip
    rlrec.concat([dataset], path / "a.h5")
    with LanceWriter(path / "theirs/pusht.lance") as writer:
        writer.write_episodes(
            {
                name: list(rows)
                for name, rows in {**each.observations, "action": each.actions}.items()
            }
            for each in dataset
        )
    for steps in (1, 4):
        samples = functools.partial(LanceDataset, path / "theirs/pusht.lance", num_steps=steps)
        yield from race(f"PushT, {steps} frame(s), {{}} / Lance", path, samples, 1, steps, steps)


def figures():
    for case in (two_cameras, push_t):
        with folder() as path:
            yield from case(path)


if __name__ == "__main__":
    serve_figures(figures)
