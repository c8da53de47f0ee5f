"""Work on all the job's cores, for functions that release the GIL."""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

# Each of these libraries would start a thread for every core, in every worker.
ONE_THREAD_EACH = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
MAX_THREADS = 16
"""One thread reads and hashes for them all, and keeps no more than this busy."""
_is_worker = False

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, _quota(cgroups) or cores or 1))


@functools.cache
def _quota(cgroups: Path) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroups / name).is_file() for name in names):
            quota, period = " ".join((cgroups / name).read_text() for name in names).split()
            if quota.isdigit():  # else "max" or -1
                return math.ceil(int(quota) / int(period))
    return None


def thread_count() -> int:
    """The one rule for threads: one for each core of the job, and one in each of its workers."""
    return 1 if _is_worker else min(usable_cpus(), MAX_THREADS)


def become_worker() -> None:
    global _is_worker
    _is_worker = True


class _AtOnce(Executor):
    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Future:
        future: Future = Future()
        future.set_result(function(*arguments, **options))
        return future


def executor() -> Executor:
    """With one core, it does the work in the caller's thread."""
    return ThreadPoolExecutor(count) if (count := thread_count()) > 1 else _AtOnce()


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`. The caller's thread draws the items, only a few ahead of the results."""
    under_way: deque[Future[Result]] = deque()
    most = 4 * thread_count()
    with executor() as pool:
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) > most:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


class Ticker:
    """Calls a function every so many seconds, until it is stopped."""

    def __init__(self, seconds: float, function: Callable[[], object]) -> None:
        self._stopped = threading.Event()
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(seconds, function), daemon=True)
        self._thread.start()

    def _run(self, seconds: float, function: Callable[[], object]) -> None:
        while not self._stopped.wait(seconds):
            try:
                function()
            except Exception as error:
                self.error = self.error or error

    def check(self) -> None:
        """Raise here, once, what the function raised there."""
        error, self.error = self.error, None
        if error:
            raise error

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
