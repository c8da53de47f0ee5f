"""What rlrec raises and warns with. A message names the cause and the way out."""

import contextlib
import contextvars
import difflib
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator


class RlrecError(Exception):
    """A job failed for a reason that its message explains."""


class UsageError(RlrecError, ValueError):
    """An argument makes no sense, alone or beside another."""


class DamagedError(RlrecError):
    """Stored data is corrupt, cut off or missing."""


class UnresumableError(RlrecError):
    """A run stopped for a reason that would stop it again if it were resumed."""


class BusyError(RlrecError):
    """Another process holds the output."""


class RlrecWarning(UserWarning):
    """The job goes on, but its result may not be what was meant."""


_is_muted = contextvars.ContextVar("is_muted", default=False)


def warn(message: str) -> None:
    if not _is_muted.get():
        warnings.warn(message, RlrecWarning, stacklevel=2)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drops rlrec's warnings in this thread, for work that repeats what has already warned."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


Notify = Callable[[str, str], None]
"""A callback for warnings, which takes a topic and a message."""


def ignore(topic: str, message: str) -> None:
    """A callback for warnings that drops them all."""


class WarnOnce:
    """A callback for warnings, which passes on only the first message of each topic."""

    def __init__(self, deliver: Notify = lambda topic, message: warn(message)) -> None:
        self._deliver = deliver
        self._seen: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._seen:
            self._seen.add(topic)
            self._deliver(topic, message)


USERS_ERRORS = (Exception, SystemExit)
"""The exceptions to catch around the user's code, whose `sys.exit()` is a failure too."""


@contextlib.contextmanager
def exits_as_errors() -> Iterator[None]:
    """Turns a `sys.exit()` in the user's code into an error, so that the job does not seem done."""
    try:
        yield
    except SystemExit as error:
        failure = RlrecError(f"The job is not done, since its code raised {describe_error(error)}.")
        failure.__notes__ = getattr(error, "__notes__", [])
        raise failure from error


def describe_error(error: BaseException) -> str:
    """Returns one line that describes an exception from someone else's code."""
    if isinstance(error, RlrecError):
        return str(error)
    if str(error) and not isinstance(error, SystemExit):
        return f"{type(error).__name__}: {error}"
    # Only the line of code tells the cause of `sys.exit(0)` or of a bare `assert`.
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    places = (
        f" from `{f.line}` ({os.path.basename(f.filename)}, line {f.lineno})"
        for f in frames
        if f.line
    )
    said = f": {error}" if str(error) else ""
    return type(error).__name__ + said + "".join(places)


def error_number(error: BaseException) -> int:
    """Returns the errno of an error, or 0. HDF5 gives it only inside a long text."""
    quoted = re.search(r"errno = (\d+)", str(error))
    return getattr(error, "errno", None) or (int(quoted[1]) if quoted else 0)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns ' Did you mean ...?' with the choices nearest to `word`, or '' if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=3)
    return f" Did you mean {' or '.join(by_folded[name] for name in nearest)}?" if nearest else ""
