"""What every command shares: --json, --debug, progress, warnings, signals and exit statuses."""

import contextlib
import functools
import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import click

from rlrec.base.errors import RlrecError, RlrecWarning, UsageError, describe_error
from rlrec.base.types import Progress
from rlrec.cli.progress import Reporter
from rlrec.cli.text import printable

Result = TypeVar("Result", bound=Mapping[str, Any])
_CLEAN_UP_SECONDS = 3
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
"""The last is Ctrl-Break on Windows, which lacks the one before."""


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def command(render: Callable[[Result], str]) -> Callable[[Callable[..., Result]], Any]:
    """Make a command's body of a function that takes `progress` and the options.

    Its result is printed as JSON, or as `render` words it. `"ok": false` in it means exit 1.
    """

    def decorate(job: Callable[..., Result]) -> Any:
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @click.option("--debug", is_flag=True, help="Show the traceback of an error.")
        @functools.wraps(job)
        def run(as_json: bool, debug: bool, **options: Any) -> None:
            debug = debug or click.get_current_context().find_root().params.get("debug", False)
            try:
                with _attended() as progress:
                    result = job(progress=progress, **options)
            except (Exception, Interrupted) as error:
                _fail(error, debug, as_json)
            click.echo(
                json.dumps(result, allow_nan=False) if as_json else printable(render(result))
            )
            if result.get("ok") is False:
                sys.exit(1)

        return run

    return decorate


@contextlib.contextmanager
def _attended() -> Iterator[Progress]:
    """While a job runs, signals raise, and all that is printed goes to standard error."""
    raised_at, received = -float("inf"), 0

    def interrupt(number: int, frame: object) -> None:
        nonlocal raised_at, received
        received = number
        # `timeout` and impatient people send two. The second must not cut the last commit short.
        if time.monotonic() > raised_at + _CLEAN_UP_SECONDS:
            raised_at = time.monotonic()
            raise Interrupted(number)

    with contextlib.ExitStack() as stack:
        for number in (each for each in signal.Signals if each.name in _STOP_SIGNALS):
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        reporter = stack.enter_context(contextlib.closing(Reporter()))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always", RlrecWarning)
        warnings.showwarning = lambda message, *_, **__: reporter.say(f"Warning: {message}")

        def progress(what: str, done: int, total: int) -> None:
            if received:  # a bare `except:` in the user's code swallowed it
                raise Interrupted(received)
            reporter(what, done, total)

        yield progress


def _fail(error: BaseException, debug: bool, as_json: bool) -> NoReturn:
    status = 2 if isinstance(error, UsageError) else 1
    if isinstance(error, Interrupted):
        status, message = 128 + error.number, f"Stopped by {signal.Signals(error.number).name}."
    elif isinstance(error, RlrecError):
        message = str(error)
    elif isinstance(error, OSError):
        reason = os.strerror(error.errno) if error.errno else error.strerror or error
        message = f"{reason}{f': {error.filename}' if error.filename else ''}."
    else:
        message = f"{describe_error(error)}. Run again with --debug to see where."
    message = " ".join([message, *getattr(error, "__notes__", [])])
    if debug:
        traceback.print_exception(error)
    click.echo(printable(message if status > 2 else f"Error: {message}"), err=True)
    if as_json:
        click.echo(json.dumps({"ok": False, "error": message}))
    sys.exit(status)
