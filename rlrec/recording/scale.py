"""How a run is spread over processes and machines. None of this changes its episodes."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from rlrec.base.checks import whole_number
from rlrec.base.errors import UsageError

MAX_WORKERS = 4096
MAX_ENVS = 65_536


@dataclass(frozen=True)
class Scale:
    workers: int | str | None = None
    num_envs: int | None = None
    ray: str | None = None
    episode_timeout: float | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if self.workers not in (None, "auto"):
            whole_number(self.workers, "--workers, unless it is auto,", 1, MAX_WORKERS)
        if self.num_envs is not None:
            whole_number(self.num_envs, "--num-envs", 1, MAX_ENVS)
        if (timeout := self.episode_timeout) is not None:
            if not isinstance(timeout, int | float) or not 0 < timeout < 1e8:
                raise UsageError(f"--episode-timeout is a number of seconds, not {timeout!r}.")
            if (self.num_envs or 1) > 1:
                raise UsageError("--episode-timeout times one episode at a time. Drop --num-envs.")

    @property
    def processes(self) -> int:
        """How many to use on this machine."""
        if self.ray or self.workers == "auto":
            return usable_cpus()
        return int(self.workers or 1)

    @property
    def in_workers(self) -> bool:
        return bool(self.ray or self.episode_timeout or self.processes > 1)


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroups / name).is_file() for name in names):
            quota, period = " ".join((cgroups / name).read_text() for name in names).split()
            if quota.isdigit():  # else "max" or -1
                return max(1, min(cores or 1, math.ceil(int(quota) / int(period))))
    return cores or 1


def parse_shard(shard: str | tuple[int, int]) -> tuple[int, int]:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--shard is I/N with I from 0 to N-1, as in 0/4, not {text!r}.")
    return int(match[1]), int(match[2])


def shard_range(shard: tuple[int, int], episodes: int) -> range:
    index, count = shard
    if count > episodes:
        raise UsageError(f"{episodes} episodes cannot fill {count} shards. Use fewer shards.")
    return range(episodes * index // count, episodes * (index + 1) // count)
