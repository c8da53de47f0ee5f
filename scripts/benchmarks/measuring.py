"""The tools with which the benchmark times and measures."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

SETTINGS = {"rounds": 5}


@dataclass
class Figure:
    """One measured value. It should reach `target`, or stay below it if `at_most` is set."""

    name: str
    value: float
    target: float | None = None
    at_most: bool = False
    detail: str = ""

    def row(self):
        """Formats the figure as a row of a Markdown table, and marks a missed target."""
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        if self.target is None:
            return f"| {self.name} | {value} | | {self.detail} |"
        met = self.value <= self.target if self.at_most else self.value >= self.target
        target = f"{'≤' if self.at_most else '≥'} {self.target:g}{'' if met else ', **missed**'}"
        return f"| {self.name} | {value} | {target} | {self.detail} |"


class Race:
    """A timing of several functions, which take turns for several rounds when the race is made.

    Each function returns how many things it did, or that count and the seconds that it timed
    itself.
    """

    def __init__(self, cores=1, warm_up=True, clock=time.perf_counter, **contenders):
        self.costs = {name: [] for name in contenders}
        with pinned(cores):
            for round_ in range(-1 if warm_up else 0, SETTINGS["rounds"]):
                for name in list(contenders)[:: 1 if round_ % 2 else -1]:
                    start = clock()
                    result = contenders[name]()
                    seconds = clock() - start
                    count, seconds = result if isinstance(result, tuple) else (result, seconds)
                    if round_ >= 0:
                        self.costs[name].append(seconds / count)

    def speed(self, title, ours, theirs, target=None, unit="step", power=1):
        """Returns how many times as fast `ours` is as `theirs`, as the median over the rounds."""
        ratios = [(b / a) ** power for a, b in zip(self.costs[ours], self.costs[theirs])]
        costs = [statistics.median(self.costs[name]) for name in (ours, theirs)]
        scale, symbol = (1e3, "ms") if min(costs) > 0.01 else (1e6, "µs")
        both = " against ".join(f"{each * scale:,.{1 + (each < 1e-5)}f}" for each in costs)
        detail = f"{min(ratios):.3g} to {max(ratios):.3g}; {both} {symbol} per {unit}"
        return Figure(title, statistics.median(ratios), target, power < 0, detail)

    def time(self, title, ours, theirs, most=None, unit="step"):
        """Returns how many times as long `ours` takes as `theirs`, as the rounds' median."""
        return self.speed(title, ours, theirs, most, unit, power=-1)


@contextlib.contextmanager
def pinned(cores):
    """Restricts this process to that many cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[-cores:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextlib.contextmanager
def folder():
    path = Path(tempfile.mkdtemp(prefix="rlrec-benchmark-"))
    try:
        yield path
    finally:
        shutil.rmtree(path)


def in_a_process(code, before="", python=sys.executable):
    """Runs `before` and `code` in a new process. Returns the seconds of `code`, and the peak MB."""
    program = (
        "import re, time, rlrec, rlrec.commands.collect, rlrec.stores.hdf5\n"
        f"{before}\nstart = time.perf_counter()\n{code}\n"
        "peak = re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]\n"
        "print(time.perf_counter() - start, int(peak) * 1024 / 1e6)"
    )
    done = subprocess.run([python, "-c", program], capture_output=True, text=True, check=True)
    seconds, megabytes = map(float, done.stdout.split()[-2:])
    return seconds, megabytes


def in_robots(module):
    """Yields the figures of a module that calls `serve_figures`, which runs in .venv-robots."""
    subprocess.run([".ci/robots"], check=True, stdout=subprocess.DEVNULL)
    command = [".venv-robots/bin/python", "-m", module, str(SETTINGS["rounds"])]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    yield from (Figure(**json.loads(line)) for line in printed.splitlines() if line[:1] == "{")


def serve_figures(figures):
    """Prints the figures for `in_robots`."""
    SETTINGS["rounds"] = int(sys.argv[1])
    for figure in figures():
        print(json.dumps(asdict(figure)), flush=True)
