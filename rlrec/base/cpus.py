"""How many cores there are to use."""

import functools
import math
import os
from pathlib import Path

# Each of these libraries would start a thread for every core, in every worker.
ONE_THREAD_EACH = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
MAX_THREADS = 16
"""One thread reads and hashes for them all, and keeps no more than this busy."""
_is_worker = False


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
