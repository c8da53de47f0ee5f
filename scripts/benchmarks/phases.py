"""Where the time of a run goes."""

import time
from unittest import mock

import rlrec
from rlrec.recording import run
from rlrec.recording.scalar.buffer import ScalarBuffer
from scripts.benchmarks.measuring import Figure, folder, pinned

CASES = {
    "CartPole-v1": {"episodes": 8000},
    "Hopper-v5": {"episodes": 600},
    "ALE/Breakout-v5": {"episodes": 10, "preset": "atari"},
}


def clocked(owner, name, seconds):
    """Returns a patch that adds the time spent in `owner.name` to `seconds[name]`."""
    function = getattr(owner, name)

    def timed(*arguments, **options):
        start = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            seconds[name] = seconds.get(name, 0) + time.perf_counter() - start

    return mock.patch.object(owner, name, timed)


def phases():
    for name, options in CASES.items():
        seconds = {}
        with folder() as path, pinned(1):
            rlrec.collect(name, path / "warm.h5", **options | {"episodes": 2})
            with (
                clocked(run, "record", seconds),
                clocked(run, "finish", seconds),
                clocked(ScalarBuffer, "_pack", seconds),
            ):
                steps = rlrec.collect(name, path / "a.h5", **options).steps
        packing = seconds["_pack"]
        for phase, spent in (
            ("stepping", seconds["record"] - packing),
            ("packing", packing),
            ("finishing", seconds["finish"]),
        ):
            yield Figure(f"{name}, µs per step in {phase}", spent / steps * 1e6)
