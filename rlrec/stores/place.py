"""A file or folder, with the few operations that storing safely needs."""

import contextlib
import errno
import functools
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, Self

from rlrec.base.errors import RlrecError
from rlrec.base.windows import IS_WINDOWS, once_closed


@dataclass(frozen=True)
class Place(ABC):
    """A file or folder, on a disk or on S3.

    A change is durable when its method returns, so a power cut keeps the order of changes.
    """

    path: str
    reads_at_once: ClassVar[int | None] = None
    """How many reads to have under way, if they mostly wait for a network."""

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.path}/{name}")

    def beside(self, ending: str) -> Self:
        """Returns the place whose name is this one's with `ending` added."""
        return type(self)(self.path + ending)

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.path)[1].lower()

    def write(self, content: bytes, scratch: str, durable: bool = True) -> None:
        """Writes this file so that it appears whole or not at all. `scratch` is a local folder."""
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            with open(f"{folder}/file", "wb") as file:
                file.write(content)
            self.receive(file.name, durable)

    @abstractmethod
    def resolved(self) -> Self:
        """Returns this place under a name that has no links and needs no working folder."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """Returns the sorted names in this folder, or an empty list if it is missing."""

    @abstractmethod
    def size(self) -> int:
        """Returns the bytes in this file, or in all the files under this folder."""

    @abstractmethod
    def version(self) -> Hashable:
        """Returns a value that changes when the dataset here is replaced."""

    @abstractmethod
    def read(self, offset: int = 0, size: int = -1) -> bytes: ...

    def uncache(self, offset: int, size: int) -> None:  # noqa: B027
        """Tells the system that these bytes of the file need not stay in its memory."""

    @abstractmethod
    def receive(self, local_file: str, durable: bool = True) -> None:
        """Moves a local file here in one step. Without `durable`, the caller must `sync` later."""

    @abstractmethod
    def sync(self) -> None:
        """Makes this file or folder durable, with all that lies inside, whoever wrote it."""

    @abstractmethod
    def remove(self) -> None:
        """Deletes this file or folder, if it is there."""

    @abstractmethod
    def replace(self, target: Self, trash: Self) -> None:
        """Moves this over `target`, which may first be moved aside to `trash`.

        If the move is cut short, calling it again completes it.
        """

    @abstractmethod
    def lock(self) -> Callable[[], None] | None:
        """Locks this file and returns the function that releases it, or None if it is held."""

    @abstractmethod
    def scratch(self) -> str:
        """Returns a local folder for files on their way into this folder."""


# Syncs that wait together share one write of the file system's own journal.
_SYNC_THREADS = 16
_NO_SUCH_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.ENOSYS)
_held_locks: set[int] = set()


def _let_go_of_locks() -> None:
    """Closes the locks in a forked child, which would hold them after its parent is killed."""
    while _held_locks:
        os.close(_held_locks.pop())


if not IS_WINDOWS:
    os.register_at_fork(after_in_child=_let_go_of_locks)


@dataclass(frozen=True)
class LocalPlace(Place):
    """A file or folder on a local disk. Changes are synced, so that they survive a power cut."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", self.path.replace(os.sep, "/"))

    def resolved(self) -> Self:
        """Returns the absolute path with links resolved, unless that would change its ending."""
        target = type(self)(os.path.realpath(self.path))
        if target.suffix == self.suffix:
            return target
        # The ending picks the store, and a link's target may have none, as in a download cache.
        folder, name = os.path.split(self.path)
        return type(self)(os.path.join(os.path.realpath(folder), name))

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path)) if self.is_folder() else []

    def size(self) -> int:
        if not self.is_folder():
            return os.path.getsize(self.path)
        files = (f"{folder}/{name}" for folder, _, names in os.walk(self.path) for name in names)
        return sum(map(os.path.getsize, files))

    def version(self) -> Hashable:
        status = os.stat(self.path)
        return status.st_ino, status.st_mtime_ns

    def read(self, offset: int = 0, size: int = -1) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def uncache(self, offset: int, size: int) -> None:
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError), open(self.path, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)

    def receive(self, local_file: str, durable: bool = True) -> None:
        """Moves a local file to this path in one step, and syncs it if `durable`."""
        if durable:
            _make_folder(os.path.dirname(self.path))
            _sync(local_file)
            _rename(local_file, self.path)
        else:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            _change_files(os.replace, local_file, self.path)

    def sync(self) -> None:
        to_drive = functools.partial(_sync, empties_cache=False)
        with ThreadPoolExecutor(_SYNC_THREADS) as pool:
            for folder, folders, files in os.walk(self.path):
                list(pool.map(to_drive, (f"{folder}/{name}" for name in folders + files)))
        _sync(self.path)
        _sync(os.path.dirname(self.path))

    def remove(self) -> None:
        if self.exists():
            _change_files(shutil.rmtree if self.is_folder() else os.unlink, self.path)
            _sync(os.path.dirname(self.path))

    def replace(self, target: Self, trash: Self) -> None:
        # A rename swaps files in one step, but cannot replace a folder.
        if target.exists() and (target.is_folder() or self.is_folder()):
            trash.remove()
            _rename(target.path, trash.path)
        _rename(self.path, target.path)

    def lock(self) -> Callable[[], None] | None:
        """Locks this file, and returns the function that releases it, or None if it is held."""
        from filelock import lock_descriptor  # a job that only reads need not wait for it

        _make_folder(os.path.dirname(self.path))
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not (os.environ.get("RLREC_NO_LOCK") or lock_descriptor(descriptor, blocking=False)):
                raise BlockingIOError
            # The last holder may have deleted the file between our opening and locking it.
            if not os.path.samestat(os.fstat(descriptor), os.stat(self.path)):
                raise FileNotFoundError
        except (BlockingIOError, FileNotFoundError):
            os.close(descriptor)
            return None
        except OSError as error:
            os.close(descriptor)
            raise RlrecError(
                f"The disk of {self} cannot lock files ({error.strerror}), so two jobs could write "
                "one output. Mount it with flock, write elsewhere, or set RLREC_NO_LOCK=1 if only "
                "one job will."
            ) from error
        _held_locks.add(descriptor)

        def release() -> None:
            try:
                if not IS_WINDOWS:
                    self.remove()
            finally:
                _held_locks.discard(descriptor)
                os.close(descriptor)
            # Windows deletes no open file, so the file stays if the next holder has it
            if IS_WINDOWS:
                with contextlib.suppress(PermissionError, FileNotFoundError):
                    os.unlink(self.path)

        return release

    def scratch(self) -> str:
        os.makedirs(f"{self.path}/scratch", exist_ok=True)
        return f"{self.path}/scratch"


def _make_folder(path: str) -> None:
    if path and not os.path.exists(path):
        _make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        _sync(os.path.dirname(path))


def _change_files(change: Callable[..., object], *paths: str) -> None:
    """Calls a rename or a deletion. On Windows it retries while the file is held open."""
    if IS_WINDOWS:
        once_closed(change, *paths)
    else:
        change(*paths)


def _rename(source: str, target: str) -> None:
    _change_files(os.replace, source, target)
    _sync(os.path.dirname(target))


def _sync(path: str, empties_cache: bool = True) -> None:
    """Flushes a file or a folder to the disk.

    On macOS that takes emptying the drive's whole cache, which is slow. Of several syncs in a row,
    only the last needs `empties_cache`.
    """
    # Windows cannot open a folder, and syncs only a file that is open for writing.
    if IS_WINDOWS:
        if os.path.isfile(path):
            with open(path, "r+b") as file:  # `os.open` would cut off a last byte of Ctrl-Z
                os.fsync(file)
        return
    descriptor = os.open(path or ".", os.O_RDONLY)
    try:
        if not (empties_cache and _synced_fully(descriptor)):
            os.fsync(descriptor)
    except OSError as error:
        # Some network mounts have no sync for folders. Nothing more can be done for those.
        if error.errno not in _NO_SUCH_SYNC or not os.path.isdir(path or "."):
            raise
    finally:
        os.close(descriptor)


def _synced_fully(descriptor: int) -> bool:
    """Syncs with F_FULLFSYNC. Returns False if this is not macOS, or the file system lacks it."""
    import fcntl  # Windows has none

    if not hasattr(fcntl, "F_FULLFSYNC"):
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in _NO_SUCH_SYNC:
            raise
        return False
    return True


def local_path(place: Place, purpose: str) -> str:
    """Returns the path of a place on a disk, or raises an error that says `purpose` needs one."""
    if not isinstance(place, LocalPlace):
        raise RlrecError(f"{purpose} needs a local path, not {place}. Only .zarr works on S3.")
    return place.path
