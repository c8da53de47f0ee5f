"""A job's files on a node: one copy for all of its actors, which goes when the last has ended."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rlrec.base.errors import RlrecError

_IN_USE = ".in-use"
"""In a job's folder, once that is whole. Each of its actors holds a shared lock on it."""


class NodeFiles(NamedTuple):
    job: str
    fetch: Callable[[], dict[str, bytes]]
    """Gives the files by their absolute paths on the driver's machine."""
    working_folder: str
    import_folders: list[str]

    def hold(self) -> str:
        """The root that they lie under, for as long as this process lives."""
        with _jobs_folder() as jobs:
            if not ((root := jobs / self.job) / _IN_USE).exists():
                _remove_unused(jobs)
                Path(f"{root}{self.working_folder}").mkdir(parents=True, exist_ok=True)
                for path, content in self.fetch().items():
                    (file := Path(f"{root}{path}")).parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(content)
            fcntl.flock(os.open(root / _IN_USE, os.O_RDWR | os.O_CREAT), fcntl.LOCK_SH)
        return str(root)


def remove_unused(seconds: float) -> None:
    """It waits that long for actors that are ending."""
    deadline = time.monotonic() + seconds
    while True:
        with _jobs_folder() as jobs:
            _remove_unused(jobs)
            if not any(jobs.iterdir()) or time.monotonic() > deadline:
                return
        time.sleep(0.1)


def _remove_unused(jobs: Path) -> None:
    for root in jobs.iterdir():
        with open(root / _IN_USE, "a") as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(root, ignore_errors=True)


@contextlib.contextmanager
def _jobs_folder() -> Iterator[Path]:
    """One process at a time has it."""
    jobs = Path(tempfile.gettempdir(), f"rlrec-jobs-{os.getuid()}")
    jobs.mkdir(0o700, exist_ok=True)
    if jobs.lstat().st_uid != os.getuid():  # code is run from it
        raise RlrecError(f"{jobs} belongs to another user. Remove it, or set TMPDIR.")
    descriptor = os.open(jobs, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield jobs
    finally:
        os.close(descriptor)
