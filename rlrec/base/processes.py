"""Child processes that end with their parent."""

import contextlib
import ctypes
import json
import multiprocessing.connection
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from rlrec.base import windows
from rlrec.base.errors import USERS_ERRORS, RlrecError, describe_error
from rlrec.base.threads import ONE_THREAD_EACH, become_worker
from rlrec.base.types import Keywords

_PR_SET_PDEATHSIG = 1
# A fresh interpreter, as with spawn, but one that does not run the caller's main module again.
_START = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "sys.path[:] = json.loads(sys.argv[1]); from rlrec.base.processes import _start; "
    "_start(*sys.argv[2:])"
)


class Child:
    """A child process that runs the function `serve`, named as module:name, on a connection.

    If the function raises, the child sends the message ("error", the error, its traceback).
    """

    def __init__(
        self, serve: str, folder: str | None = None, path: list[str] | None = None
    ) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = json.dumps(path or list(map(str, sys.path))), serve, theirs.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, arguments), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                cwd=folder,
                env=ONE_THREAD_EACH | os.environ,
                **_passing_on(theirs.fileno()),
            )

    def messages(self, first: bytes) -> Iterator[Any]:
        """Sends `first` to the child, and yields each message from it until it has ended."""
        with self.connection, contextlib.suppress(EOFError, ConnectionError):
            self.connection.send_bytes(first)
            while True:
                yield self._completed(pickle.loads(self.receive()))
        self.kill()
        self.process.wait()

    def _completed(self, message: Any) -> Any:
        """Returns the message. A subclass overrides this to receive data that follows a message."""
        return message

    def assign(self, unit: object) -> None:
        """Sends a piece of work to the child."""
        with contextlib.suppress(OSError):  # `messages` will report that the child died
            self.connection.send(unit)

    def receive(self) -> bytes:
        """Returns the child's next message, or raises EOFError once the child has ended."""
        try:
            # A process that the child started may hold the socket open after the child has died.
            while not self.connection.poll(0.5):
                if self.process.poll() is not None and not self.connection.poll():
                    raise EOFError
            return self.connection.recv_bytes()
        except OSError as error:  # the other process died in the middle of a message
            raise EOFError from error

    def kill(self) -> None:
        """Kills the child, after a moment in which it can end with its own exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):  # so that its own status is not lost
            self.process.wait(0.05)
        self.process.kill()

    def how_it_ended(self) -> str:
        status = self.process.wait()
        return f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"


def _passing_on(handle: int) -> Keywords:
    """Returns the arguments of `Popen` that let a child have this handle, and no other."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
    return {"pass_fds": [handle]}


def _start(serve: str, descriptor: str, parent: str) -> None:
    """Runs `serve` in the child process, and sends any error to the parent."""
    _die_with(int(parent))
    become_worker()
    # Windows has a class of its own
    kind = getattr(multiprocessing.connection, "PipeConnection", Connection)
    connection = kind(int(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            pkgutil.resolve_name(serve)(connection)
        except EOFError:
            pass
        except (RlrecError, OSError) as error:
            connection.send(("error", error, portable(error)))
        except USERS_ERRORS as error:
            problem = RlrecError(f"A worker raised {describe_error(error)}.")
            connection.send(("error", problem, portable(error)))


def portable(error: BaseException | None) -> RlrecError:
    """Returns an error that holds the traceback of `error` as text, so that it can be pickled."""
    return RlrecError("In a worker:\n" + "".join(traceback.format_exception(error)))


def _die_with(parent: int) -> None:
    """Makes this process exit once the process `parent` has ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> NoReturn:
        if windows.IS_WINDOWS:
            windows.has_ended(parent, waits=True)
        else:
            while os.getppid() == parent:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
