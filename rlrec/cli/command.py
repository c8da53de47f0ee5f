"""What all commands share: their help, --json, --debug, progress, signals and exit statuses."""

import contextlib
import functools
import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import click

from rlrec.base.errors import RlrecError, RlrecWarning, UsageError, describe_error
from rlrec.base.progress import Reporter
from rlrec.base.types import Progress
from rlrec.base.wording import printable
from rlrec.cli.completion import add_completion

Result = TypeVar("Result", bound=Mapping[str, Any])
_GENERAL_FLAGS = ("--json", "--debug", "--help")
_CLEAN_UP_SECONDS = 3
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
"""SIGBREAK is Ctrl-Break on Windows, which has no SIGHUP."""


class Command(click.Command):
    """A command with grouped flags and examples in its help, and with shell completion.

    `examples` maps a purpose to a command line. `groups` maps a heading to the flags under it,
    separated by spaces.
    """

    def __init__(
        self,
        *arguments: Any,
        examples: Mapping[str, str],
        groups: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(*arguments, **settings)
        self.examples, self.groups = examples, groups or {}
        for parameter in self.params:
            add_completion(parameter)

    def grouped_flags(self, ctx: click.Context) -> dict[str, list[click.Option]]:
        """Returns the flags under each heading of the help, in the order that they are shown."""
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        by_flag = {max(each.opts, key=len): each for each in options}
        groups = {title: flags.split() for title, flags in self.groups.items()}
        groups["General"] = list(_GENERAL_FLAGS)
        grouped = {title: [by_flag.pop(flag) for flag in flags] for title, flags in groups.items()}
        return {"Options": list(by_flag.values())} | grouped if by_flag else grouped

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in self.grouped_flags(ctx).items():
            with formatter.section(title):
                formatter.write_dl([row for each in options if (row := each.get_help_record(ctx))])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write("\nExamples:")
        for purpose, line in self.examples.items():  # not wrapped, so that it can be copied
            formatter.write(f"\n  # {purpose}\n  {line}\n")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parses the arguments, and warns of a repeated flag whose earlier values are ignored."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(() if ctx.resilient_parsing else given).items():
            if times > 1 and isinstance(flag, click.Option) and _takes_one_value(flag):
                name = "/".join([flag.opts[-1], *flag.secondary_opts])
                click.echo(f"Warning: {name} is given {times} times. The last counts.", err=True)
        return super().parse_args(ctx, args)


def _takes_one_value(flag: click.Option) -> bool:
    return bool(flag.secondary_opts) if flag.is_flag else not flag.multiple


class Interrupted(BaseException):
    """The exception that a stop signal raises. `number` is the signal's."""

    def __init__(self, number: int) -> None:
        self.number = number


def printed_as(
    render: Callable[[Result], str],
) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """Returns a decorator that makes a command of a function of `progress` and the options.

    The body prints the function's result with `render`, or as JSON with --json. It exits with 1 if
    the result has `"ok": False`, and turns an exception into a message and an exit status.
    """

    def decorate(job: Callable[..., Result]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @click.option("--debug", is_flag=True, help="Show the traceback of an error.")
        @functools.wraps(job)
        def run(as_json: bool, debug: bool, **options: Any) -> None:
            debug = debug or click.get_current_context().find_root().params.get("debug", False)
            try:
                with _running_job() as progress:
                    result = job(progress=progress, **options)
            except (Exception, Interrupted) as error:
                _exit_with_error(error, debug, as_json)
            click.echo(
                json.dumps(result, allow_nan=False) if as_json else printable(render(result))
            )
            if result.get("ok") is False:
                sys.exit(1)

        return run

    return decorate


def go_on_until_stopped(wait: Callable[[], None]) -> None:
    """Has the current command call `wait` after it has printed its result. A signal ends it."""

    def wait_for_signal() -> None:
        with contextlib.suppress(Interrupted), _running_job():
            wait()

    click.get_current_context().call_on_close(wait_for_signal)


@contextlib.contextmanager
def _running_job() -> Iterator[Progress]:
    """Yields a progress callback for a running command, and sends its printing to standard error.

    A signal to stop, such as Ctrl-C, raises `Interrupted` inside the command.
    """
    raised_at, received = -float("inf"), 0

    def interrupt(number: int, frame: object) -> None:
        nonlocal raised_at, received
        received = number
        # `timeout` and users often send two signals. The second must not interrupt the last save.
        if time.monotonic() > raised_at + _CLEAN_UP_SECONDS:
            raised_at = time.monotonic()
            raise Interrupted(number)

    with contextlib.ExitStack() as stack:
        for number in (each for each in signal.Signals if each.name in _STOP_SIGNALS):
            is_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not is_nohup:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        reporter = stack.enter_context(contextlib.closing(Reporter()))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always", RlrecWarning)
        warnings.showwarning = lambda message, *_, **__: reporter.say(f"Warning: {message}")

        def progress(what: str, done: int, total: int) -> None:
            if received:  # a bare `except:` in the user's code swallowed the Interrupted
                raise Interrupted(received)
            reporter(what, done, total)

        yield progress


def _exit_with_error(error: BaseException, debug: bool, as_json: bool) -> NoReturn:
    """Prints an error, and exits with 2 for wrong usage, 128 + N for signal N, and otherwise 1."""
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
