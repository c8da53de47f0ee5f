"""The `rlrec` command."""

import atexit
import gc
import os
import sys

import click

from rlrec.base.cpus import ONE_THREAD_EACH
from rlrec.base.version import __version__
from rlrec.cli import collect, concat, export, import_, inspect, pad, replay, select, verify

COMMANDS = [
    collect.collect,
    export.export,
    import_.import_,
    inspect.inspect,
    concat.concat,
    select.select,
    pad.pad,
    replay.replay,
    verify.verify,
]


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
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
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    cli(prog_name="rlrec")
