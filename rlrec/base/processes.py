"""Child processes that end with their parent, and an ordered `map` over them."""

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
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import cloudpickle

from rlrec.base import windows
from rlrec.base.cpus import ONE_THREAD_EACH, become_worker
from rlrec.base.errors import USERS_ERRORS, RlrecError, WarnOnce, describe_error

_PR_SET_PDEATHSIG = 1
# A fresh interpreter, as with spawn, but one that does not run the caller's main module again.
_START = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "sys.path[:] = json.loads(sys.argv[1]); from rlrec.base.processes import _start; "
    "_start(*sys.argv[2:])"
)


class Child:
    """Runs `serve`, named as module:name, on its end of `connection`.

    An error there comes as the message ("error", the error, its traceback).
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

    def receive(self) -> bytes:
        """Raises EOFError once it has ended."""
        try:
            # A child of its own may hold the socket open after it has died.
            while not self.connection.poll(0.5):
                if self.process.poll() is not None and not self.connection.poll():
                    raise EOFError
            return self.connection.recv_bytes()
        except OSError as error:  # it died in the middle of a message
            raise EOFError from error

    def kill(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # so that its own status is not lost
            self.process.wait(0.05)
        self.process.kill()

    def how_it_ended(self) -> str:
        status = self.process.wait()
        return f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"


def _passing_on(handle: int) -> dict[str, Any]:
    """The arguments of `Popen` that let a child have this handle, and no other."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
    return {"pass_fds": [handle]}


def _start(serve: str, descriptor: str, parent: str) -> None:
    _die_with(int(parent))
    become_worker()
    kind = getattr(multiprocessing.connection, "PipeConnection", Connection)  # that of Windows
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
    """The traceback as text, for --debug."""
    return RlrecError("In a worker:\n" + "".join(traceback.format_exception(error)))


def _die_with(parent: int) -> None:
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


def in_processes(
    function: Callable[[Any], Iterable[Any]],
    items: Sequence[Any],
    count: int,
    in_order: bool = True,
) -> Generator[Any, None, None]:
    """All that `function` yields for each item. The processes take the items in turn.

    Each waits until its last result is taken, so memory does not grow with the items.
    """
    count, notify = min(count, len(items)), WarnOnce()
    if count == 1:
        yield from (result for item in items for result in function(item))
        return
    with contextlib.ExitStack() as stack:
        children = []
        for _ in range(count):
            children.append(child := Child(f"{__name__}:_serve_items"))
            for clean_up in (child.connection.close, child.process.wait, child.kill):
                stack.callback(clean_up)
        try:
            for index, child in enumerate(children):
                child.connection.send_bytes(cloudpickle.dumps((function, items[index::count])))
            turns = deque(children[index % count] for index in range(len(items)))
            while turns:
                if not in_order:
                    connections: list[Any] = [each.connection for each in turns]
                    turns.rotate(-max(map(connections.index, wait(connections, 1)), default=1))
                message = pickle.loads((child := turns[0]).receive())
                if message[0] == "error":
                    raise message[1] from message[2]
                if message[0] == "done":
                    turns.popleft()
                elif message[0] == "warning":
                    notify(message[1], message[1])
                else:
                    yield message[1]
        except (EOFError, ConnectionError):
            child.kill()
            raise RlrecError(
                f"A worker was ended {child.how_it_ended()}. If memory ran out, lower --workers."
            ) from None


def _serve_items(connection: Connection) -> None:
    warnings.showwarning = lambda message, *_, **__: connection.send(("warning", str(message)))
    function, items = pickle.loads(connection.recv_bytes())
    for item in items:
        for result in function(item):
            connection.send(("result", result))
        connection.send(("done",))
