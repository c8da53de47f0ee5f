"""The `rlrec` command."""

import atexit
import gc
import os
import sys

import click

from rlrec.base.threads import ONE_THREAD_EACH
from rlrec.base.version import __version__
from rlrec.base.windows import IS_WINDOWS
from rlrec.cli import (
    cache,
    collect,
    concat,
    diff,
    envs,
    export,
    import_,
    inspect,
    pad,
    replay,
    select,
    transform,
    verify,
)

_SECTIONS = {
    "Record": [collect.collect, replay.replay, envs.envs],
    "Look and check": [inspect.inspect, verify.verify, diff.diff],
    "Rework": [concat.concat, select.select, transform.transform, pad.pad],
    "Other tools and training": [export.export, import_.import_, cache.cache],
}
_FIRST_STEPS = """\b
To start:
  rlrec collect CartPole-v1 --episodes 100 -o random.h5
  rlrec inspect random.h5

`rlrec COMMAND --help` has a command's options, and examples."""


class _Group(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:9}", c.get_short_help_str(99)) for c in commands])


@click.group(
    cls=_Group,
    commands=[each for commands in _SECTIONS.values() for each in commands],
    epilog=_FIRST_STEPS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="rlrec")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def cli(debug: bool) -> None:
    """Record reinforcement-learning datasets, and work on them."""


def _skip_last_collection() -> None:
    """Unless nanobind is loaded, as under ale-py, which reports all that is left as a leak."""
    if not any(each.__module__ == "nanobind" for each in type.__subclasses__(type)):
        gc.freeze()


def main() -> None:
    os.environ.update(ONE_THREAD_EACH | os.environ)
    # Collecting garbage while importing, and again at exit, is a tenth of a short job.
    gc.set_threshold(20_000)
    atexit.register(_skip_last_collection)
    # Results get a descriptor of their own, so that even what C code prints goes to stderr.
    # Redirected on Windows, they would be in a code page, in which a saved recipe cannot be read.
    encoding = "utf-8" if IS_WINDOWS else sys.stdout.encoding
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=encoding, errors="backslashreplace")
    os.dup2(2, 1)
    # rlrec expands its own globs. On Windows click would also change quoted ones, and `%x%`.
    cli(prog_name="rlrec", windows_expand_args=False)
