"""Large datasets, many shards, and a cluster."""

import json
import os
import subprocess
from pathlib import Path

import rlrec
from rlrec.recording import run
from scripts.benchmarks.measuring import Figure, Race, folder, in_a_process
from scripts.benchmarks.phases import clocked

ROOT = Path(__file__).parents[2]


def rewriting():
    """Times extending, joining and annotating a dataset against the last phase of recording it."""
    breakout = {"env": "ALE/Breakout-v5", "preset": "atari", "overwrite": True}
    for store, suffix in (("HDF5", "h5"), ("Zarr", "zarr")):
        with folder() as path:
            large, small, out = (path / f"{name}.{suffix}" for name in ("large", "small", "out"))
            rlrec.collect(**breakout, output=small, episodes=1, seed=1)

            def finishing(seconds, **options):
                seconds.clear()
                with clocked(run, "finish", seconds), clocked(run, "find_earlier_run", seconds):
                    rlrec.collect(**breakout, **options)
                return 1, sum(seconds.values())

            def extend(large=large, out=out):
                rlrec.transform(large, out, meta={"copy": True}, overwrite=True)
                return finishing({}, output=out, episodes=101, resume=True)

            first = finishing({}, output=large, episodes=100, workers=2)
            race = Race(
                cores=len(os.sched_getaffinity(0)),
                first=lambda first=first: first,
                extend=extend,
                concat=lambda: bool(rlrec.concat([large, small], out, overwrite=True)),  # noqa: B023
                meta=lambda: bool(rlrec.transform(large, out, meta={"a": 1}, overwrite=True)),  # noqa: B023
            )
        for name, job, most in (
            ("extend", "extending Breakout by 1%", None),
            ("concat", "joining Breakout and 1% more", None),
            ("meta", "changing Breakout's `--meta`", 0.1),
        ):
            yield race.time(f"time of {job}, {store} / of finishing it", name, "first", most, "run")


def shards():
    for store in ("hdf5", "zarr"):
        with folder() as path:
            rlrec.collect("CartPole-v1", path, episodes=2000, shards=1000, store=store, workers=2)
            limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))"
            seconds, _ = in_a_process(f"rlrec.open('{path}')[1234].observations", limit)
        title = f"seconds to open 1,000 shards and read one episode, {store}"
        yield Figure(title, seconds, 5, True, "with a limit of 32 file handles")


def cluster():
    """Measures the traffic and CPU time of a Ray job's main process, as a test logs them."""
    packages = "-e", ".[test,ray,s3]", "aiobotocore", "s3fs", "moto[server]"
    subprocess.run([ROOT / "scripts/venv", ".venv-scale", *packages], check=True)
    with folder() as path:
        test = "tests/scale/test_ray.py::test_the_drivers_traffic_does_not_grow_with_the_steps"
        subprocess.run(
            [ROOT / ".venv-scale/bin/python", "-m", "pytest", test],
            cwd=ROOT, check=True, capture_output=True,
            env=os.environ | {"RLREC_DRIVER_COSTS": str(path / "costs.json")},
        )  # fmt: skip
        small, large, split = json.loads((path / "costs.json").read_text())
    for key, what, unit, scale in (
        ("bytes", "traffic", "kB", 1e-3),
        ("seconds", "CPU time", "ms", 1e3),
    ):
        detail = f"{large[key] * scale:,.0f} {unit} against {small[key] * scale:,.0f}"
        title = f"the driver's {what}, {large['steps']:,} steps / {small['steps']:,}"
        yield Figure(title, large[key] / small[key], 1.5, True, detail)
        more = (split[key] - small[key]) / (split["shards"] - small["shards"])
        yield Figure(f"the driver's {what} for each further shard, {unit}", more * scale)
