"""Writes docs/cli.md from the help of the commands. Run it as `python -m scripts.cli_reference`.

It reads the texts that --help shows, and not click's layout of them, so that the page depends on
neither the terminal's width nor click's version.
"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import click

from rlrec.cli.command import Command
from rlrec.cli.main import SECTIONS

PAGE = Path(__file__).parents[1] / "docs/cli.md"
COMMANDS = [command for section in SECTIONS.values() for command in section]
_INTRODUCTION = """\
<!-- Do not edit this page. Change the help texts, and run `python -m scripts.cli_reference`. -->
# Commands and flags

This page lists every command with its flags. To see the same in a terminal:

```sh
rlrec collect --help
```

IN is a dataset to read, and OUT the path to write. Every command also takes `--json`, which prints
its result as JSON, and `--debug`, which shows the traceback of an error. The README explains
[recipe, source, condition, digest and manifest](../README.md#words-that-rlrec-uses)."""


def page() -> str:
    """Returns the text that docs/cli.md should have."""
    contents = " · ".join(f"[{each.name}](#rlrec-{each.name})" for each in COMMANDS)
    sections = [paragraph for each in COMMANDS for paragraph in _paragraphs(each)]
    return "\n\n".join([_INTRODUCTION, contents, *sections]) + "\n"


def _paragraphs(command: Command) -> Iterator[str]:
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    usage = " ".join(["rlrec", command.name, *map(_argument_usage, arguments), "[OPTIONS]"])
    yield f"## rlrec {command.name}"
    yield _escaped(inspect.cleandoc(command.help))
    examples = "".join(f"\n\n# {purpose}\n{line}" for purpose, line in command.examples.items())
    yield f"```text\n{usage}{examples}\n```"
    for title, options in command.grouped_flags(click.Context(command)).items():
        if title != "General":
            rows = (f"| `{_flag_usage(each)}` | {_escaped(each.help)} |" for each in options)
            yield "\n".join([f"| {title} | |", "|---|---|", *rows])


def _argument_usage(argument: click.Argument) -> str:
    return argument.metavar or f"[{argument.name.upper()}]"


def _flag_usage(option: click.Option) -> str:
    usage = " / ".join([", ".join(option.opts), *option.secondary_opts])
    if not option.is_flag:
        usage += f" {option.metavar or '|'.join(option.type.choices)}"
    return usage.replace("|", r"\|")


def _escaped(text: str) -> str:
    return re.sub(r"[|<*~$]", r"\\\g<0>", text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
