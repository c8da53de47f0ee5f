"""Noticing and preventing what the user's code does outside this process."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from rlrec.base import windows

_CHANGES = {"os.remove", "os.rename", "os.truncate", "shutil.rmtree", "subprocess.Popen"}
_read_only_threads: set[int] = set()


def open_file_count() -> int:
    return windows.open_file_count() if windows.IS_WINDOWS else len(os.listdir("/dev/fd"))


@contextlib.contextmanager
def files_read_only() -> Iterator[None]:
    """Makes Python code in this thread raise a `PermissionError` if it tries to change a file."""
    _install_hook()
    _read_only_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _read_only_threads.discard(threading.get_ident())


@functools.cache  # a hook cannot be removed
def _install_hook() -> None:
    sys.addaudithook(_refuse_changes)


def _refuse_changes(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that stops a read-only thread from changing files or starting processes."""
    if _read_only_threads and threading.get_ident() in _read_only_threads:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in _CHANGES:
            raise PermissionError("rlrec is only trying this environment out, and changes no file")
