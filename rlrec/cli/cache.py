"""`rlrec cache`."""

from typing import Any

import click

import rlrec
from rlrec.base.types import Progress
from rlrec.base.wording import counted, size
from rlrec.cli.command import command
from rlrec.cli.help import Command
from rlrec.cli.text import table

_EXAMPLES = {"See what it holds": "rlrec cache", "Free the disk": "rlrec cache --clear"}


def _render(cache: dict[str, Any]) -> str:
    if not cache["datasets"]:
        return f"{cache['path']} is empty."
    rows = [
        (size(each["bytes"]), counted(each["files"], "file"), each["dataset"] or "unknown")
        for each in cache["datasets"]
    ]
    verb = "Deleted" if cache["cleared"] else "There are"
    return f"{verb} {size(cache['bytes'])} in {cache['path']}:\n{table(rows, (0,))}"


@click.command(cls=Command, examples=_EXAMPLES)
@click.argument("folder", required=False)
@click.option("--clear", is_flag=True, help="Delete the files. A sampler makes them again.")
@command(_render)
def cache(folder: str | None, clear: bool, progress: Progress) -> dict[str, Any]:
    """List or clear the samplers' cache.

    The samplers keep uncompressed copies of large datasets there. FOLDER is by default
    $RLREC_CACHE, or else ~/.cache/rlrec.
    """
    return {**(rlrec.clear_cache if clear else rlrec.list_cache)(folder), "cleared": clear}
