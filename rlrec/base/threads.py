"""How many cores a job may use, and work in other threads."""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

# Each of these libraries would start a thread for every core, in every worker.
ONE_THREAD_EACH = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
MAX_THREADS = 16
"""The most threads for compression. One thread feeds them all, and can keep no more busy."""
_is_worker = False

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns how many cores this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, _container_cpu_quota(cgroups) or cores or 1))


@functools.cache
def _container_cpu_quota(cgroups: Path) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroups / name).is_file() for name in names):
            quota, period = " ".join((cgroups / name).read_text() for name in names).split()
            if quota.isdigit():  # "max" and -1 mean that there is no quota
                return math.ceil(int(quota) / int(period))
    return None


def thread_count() -> int:
    """Returns how many threads to use: one for each core, or only one in a worker process."""
    return 1 if _is_worker else min(usable_cpus(), MAX_THREADS)


def become_worker() -> None:
    global _is_worker
    _is_worker = True


class _InlineExecutor(Executor):
    """An executor that runs each function at once, in the caller's thread."""

    def submit(
        self, function: Callable[..., Result], /, *arguments: object, **options: object
    ) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_result(function(*arguments, **options))
        return future


def executor(threads: int | None = None) -> Executor:
    """Returns a pool of threads, by default one for each core. A single one is the caller's."""
    count = threads or thread_count()
    return ThreadPoolExecutor(count) if count > 1 else _InlineExecutor()


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Yields `function(item)` in order, computed in threads. It draws only a few items ahead."""
    under_way: deque[Future[Result]] = deque()
    most = 4 * (threads or thread_count())
    with executor(threads) as pool:
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) > most:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


class Ticker:
    """Calls a function at intervals in a thread of its own, even while an environment blocks."""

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
        """Raises here the error that the function raised in its thread, if any, and clears it."""
        error, self.error = self.error, None
        if error:
            raise error

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
