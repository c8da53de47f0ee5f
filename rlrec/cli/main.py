"""The `rlrec` command."""

import atexit
import gc
import os
import sys

import click

from rlrec.base.threads import ONE_THREAD_EACH
from rlrec.base.version import __version__
from rlrec.base.windows import IS_WINDOWS
from rlrec.cli import check, exchange, record, rework

SECTIONS = {
    "Record": [record.collect, record.replay, record.envs],
    "Look and check": [check.inspect, check.view, check.verify, check.diff],
    "Rework": [rework.concat, rework.select, rework.transform, rework.pad],
    "Other tools and training": [exchange.export, exchange.import_, exchange.cache],
}
_FIRST_STEPS = """\b
To start:
  rlrec collect CartPole-v1 --episodes 100 -o random.h5
  rlrec inspect random.h5

`rlrec COMMAND --help` shows a command's options and examples."""


class _Group(click.Group):
    """The `rlrec` command, whose help lists the subcommands in sections."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:9}", c.get_short_help_str(99)) for c in commands])


@click.group(
    cls=_Group,
    commands=[each for commands in SECTIONS.values() for each in commands],
    epilog=_FIRST_STEPS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="rlrec")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def cli(debug: bool) -> None:
    """Record reinforcement-learning datasets, and work on them."""


def _skip_garbage_collection_at_exit() -> None:
    """Freezes all objects, so that Python does not spend time collecting them at exit.

    It does nothing if nanobind is loaded, as it is by ale-py, which would report them as leaks.
    """
    if not any(each.__module__ == "nanobind" for each in type.__subclasses__(type)):
        gc.freeze()


def main() -> None:
    """Sets up the process for the command line, and runs the `rlrec` command."""
    os.environ.update(ONE_THREAD_EACH | os.environ)
    # Collecting garbage during imports and at exit would take a tenth of a short job's time.
    gc.set_threshold(20_000)
    atexit.register(_skip_garbage_collection_at_exit)
    # sys.stdout gets its own copy of descriptor 1, which is then pointed at standard error. So even
    # what C code prints cannot mix with the results. On Windows, redirected output would default to
    # a code page, in which a saved recipe could not be read back.
    encoding = "utf-8" if IS_WINDOWS else sys.stdout.encoding
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=encoding, errors="backslashreplace")
    os.dup2(2, 1)
    # rlrec expands its own globs. On Windows click would also change quoted ones, and `%x%`.
    cli(prog_name="rlrec", windows_expand_args=False)
