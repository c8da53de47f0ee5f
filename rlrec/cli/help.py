"""A command whose help has groups of options and examples, and whose words can be completed."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from rlrec.cli.completion import add_completion

_GENERAL = ("--json", "--debug", "--help")


class Command(click.Command):
    """`examples` maps a purpose to a command line, and `groups` a heading to some flags."""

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

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {
            max(each.opts, key=len): row
            for each in self.get_params(ctx)
            if isinstance(each, click.Option) and (row := each.get_help_record(ctx))
        }
        groups = {title: flags.split() for title, flags in self.groups.items()}
        groups["General"] = list(_GENERAL)
        sections = {title: [rows.pop(flag) for flag in flags] for title, flags in groups.items()}
        for title, section in ({"Options": list(rows.values())} | sections).items():
            if section:
                with formatter.section(title):
                    formatter.write_dl(section)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write("\nExamples:")
        for purpose, line in self.examples.items():  # not wrapped, so that it can be copied
            formatter.write(f"\n  # {purpose}\n  {line}\n")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click keeps the last value of a flag without a word. This says so."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(() if ctx.resilient_parsing else given).items():
            if times > 1 and isinstance(flag, click.Option) and _takes_one_value(flag):
                name = "/".join([flag.opts[-1], *flag.secondary_opts])
                click.echo(f"Warning: {name} is given {times} times. The last counts.", err=True)
        return super().parse_args(ctx, args)


def _takes_one_value(flag: click.Option) -> bool:
    return bool(flag.secondary_opts) if flag.is_flag else not flag.multiple
