"""Taking a recipe's files to the nodes of a cluster, and removing them there afterwards."""

import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rlrec.base.checks import as_tuple
from rlrec.base.errors import RlrecError
from rlrec.base.loading import file_of
from rlrec.base.types import Keywords, Spec
from rlrec.datasets.dataset import contents_of
from rlrec.options.declare import options_of
from rlrec.options.recipe import Recipe, split_agent
from rlrec.options.run import CollectOptions
from rlrec.policies.make import files_of
from rlrec.stores.place import LocalPlace

MAX_BYTES = 2 << 30
_PATH_OPTIONS = [each.name for each in options_of(Recipe) if each.kind.is_path]

_IN_USE = ".in-use"
"""A file in a job's folder once that is whole. Each of its actors holds a shared lock on it."""


class ShippedFiles(NamedTuple):
    """The user's files that a run needs on the nodes of a cluster."""

    files: dict[str, bytes]
    """Each file's content by its absolute path. A node lays them out alike under a new root."""
    working_folder: str
    import_folders: list[str]


def rooted(recipe: CollectOptions, root: str) -> CollectOptions:
    """Returns the options with their paths pointing at the copies under `root`."""

    def moved(spec: Spec) -> Spec:
        is_path = isinstance(spec, str | os.PathLike) and os.fspath(spec).startswith("/")
        return root + os.fspath(spec) if is_path else spec

    return _map_specs(recipe, moved)


def pack(recipe: CollectOptions) -> tuple[ShippedFiles, CollectOptions]:
    """Returns the files that a run needs on other machines, and its options with `~` expanded."""
    recipes = [source.recipe for source in recipe.planned_sources]
    values = [getattr(each, name) for each in recipes for name in _PATH_OPTIONS]
    specs = [split_agent(spec)[1] for value in values for spec in as_tuple(value)]
    named = [file for spec in specs if isinstance(spec, str) and (file := file_of(spec))]
    paths = {os.path.abspath(file) for file in [*named, *chain(*map(files_of, recipes))]}
    paths.update(*map(_files_of_dataset, {each.start_from for each in recipes if each.start_from}))
    folders = [os.getcwd(), *(os.path.dirname(path) for path in paths if path.endswith(".py"))]
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], vars(module).get("__file__") if module else None
        homes = tuple(os.path.join(folder, top) for folder in folders)
        if top != "rlrec" and file and file.endswith(".py") and file.startswith(homes):
            paths.add(file)
    if sum(map(os.path.getsize, paths)) > MAX_BYTES:
        raise RlrecError(
            "The run's files pass 2 GiB, too much to send. Name a policy as hf://..., and put the "
            "dataset of --start-from on S3."
        )
    files = {path: Path(path).read_bytes() for path in paths}

    def expanded(spec: Spec) -> Spec:
        return os.path.expanduser(spec) if isinstance(spec, str | os.PathLike) else spec

    return ShippedFiles(files, os.getcwd(), folders), _map_specs(recipe, expanded)


def _files_of_dataset(dataset: str) -> Iterator[str]:
    """Yields the absolute path of each file of a dataset, unless it is on S3."""
    for place in contents_of(dataset).places:
        if isinstance(place, LocalPlace):
            path = Path(os.path.abspath(str(place)))
            yield from (str(each) for each in (path, *path.rglob("*")) if each.is_file())


def _map_specs(options: CollectOptions, change: Callable[[Spec], Spec]) -> CollectOptions:
    """Returns the options with `change` applied to every value that can name a file."""

    def changed(value: Spec) -> Spec:
        if isinstance(value, tuple | list):
            return tuple(map(changed, value))
        agent, spec = split_agent(value)
        return f"{agent}={change(spec)}" if agent else change(value)

    def in_table(table: Keywords) -> Keywords:
        own = {name: changed(table[name]) for name in _PATH_OPTIONS if name in table}
        if of_expert := table.get("expert_options"):
            own["expert_options"] = of_expert | in_table(of_expert)
        return own

    sources = tuple(source | in_table(source) for source in options.sources)
    return replace(options, sources=sources, **in_table(vars(options)))


class NodeFiles(NamedTuple):
    """A run's files on a Ray node: one copy for all its actors, removed when the last has ended."""

    job: str
    fetch: Callable[[], dict[str, bytes]]
    """A function that returns the files by their absolute paths on the driver's machine."""
    working_folder: str
    import_folders: list[str]

    def hold(self) -> str:
        """Unpacks the files if needed, and returns their root. They last as long as this actor."""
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
    """Deletes the files of jobs that have ended, waiting up to `seconds` for actors to end."""
    deadline = time.monotonic() + seconds
    while True:
        with _jobs_folder() as jobs:
            _remove_unused(jobs)
            if not any(jobs.iterdir()) or time.monotonic() > deadline:
                return
        time.sleep(0.1)


def _remove_unused(jobs: Path) -> None:
    """Deletes each job's folder in `jobs` on which no process holds a lock."""
    for root in jobs.iterdir():
        with open(root / _IN_USE, "a") as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(root, ignore_errors=True)


@contextlib.contextmanager
def _jobs_folder() -> Iterator[Path]:
    """Locks and gives the folder in which this user's jobs keep their files on this node."""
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
