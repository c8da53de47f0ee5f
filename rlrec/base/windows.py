"""What Windows needs in place of POSIX's calls. Nothing here is called on another system."""

import ctypes
import sys
import time
from collections.abc import Callable
from typing import Any

IS_WINDOWS = sys.platform == "win32"
BUSY_SECONDS = 5
_SYNCHRONIZE, _INFINITE, _INVALID_PARAMETER = 0x100000, 0xFFFFFFFF, 87


def once_closed(change: Callable[..., object], *paths: str) -> None:
    """Calls `change`, a rename or a deletion, again for some seconds while a file is held open.

    On Windows these fail while a reader or a virus scanner has the file open.
    """
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            change(*paths)
            return
        except PermissionError as error:
            if time.monotonic() > deadline:
                error.add_note("If another program has it open, close it there and run this again.")
                raise
            time.sleep(0.05)


def has_ended(process: int, waits: bool = False) -> bool:
    """Returns whether a process has ended, or waits until it has.

    The POSIX ways fail here: `os.kill(process, 0)` sends Ctrl-C, and `os.getppid` never changes.
    """
    api: Any = __import__("_winapi")
    try:
        handle = api.OpenProcess(_SYNCHRONIZE, False, process)
    except OSError as error:
        return getattr(error, "winerror", 0) == _INVALID_PARAMETER
    try:
        return bool(api.WaitForSingleObject(handle, _INFINITE if waits else 0) == api.WAIT_OBJECT_0)
    finally:
        api.CloseHandle(handle)


def open_file_count() -> int:
    """Returns how many files, pipes and sockets are open. Handles are multiples of four."""
    file_type = vars(ctypes)["windll"].kernel32.GetFileType
    return sum(file_type(handle) > 0 for handle in range(4, 1 << 13, 4))
