"""Flags made from declared options, and the warning for a flag that is given twice."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import click

from rlrec.options.declare import Option, options_of
from rlrec.options.run import OutputOptions

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_SHORT_FLAGS = {"output": ["-o"]}


class Command(click.Command):
    """Click keeps the last value of a flag without a word. This says so."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(given).items():
            if times > 1 and isinstance(flag, click.Option) and _takes_one_value(flag):
                name = "/".join([flag.opts[-1], *flag.secondary_opts])
                click.echo(f"Warning: {name} is given {times} times. The last counts.", err=True)
        return super().parse_args(ctx, args)


def _takes_one_value(flag: click.Option) -> bool:
    return bool(flag.secondary_opts) if flag.is_flag else not flag.multiple


def flags(options: Iterable[Option], required: Collection[str] = ()) -> Decorator:
    """Give a command a flag for each option."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(list(options)):
            function = _flag(option, option.name in required)(function)
        return function

    return decorate


def _flag(option: Option, required: bool) -> Decorator:
    kind = option.kind
    names = [*_SHORT_FLAGS.get(option.name, []), option.flag, option.name]
    if option.off_flag:
        pair = f"{option.flag}/{option.off_flag}"
        return click.option(pair, option.name, default=None, help=option.help)
    if kind.word_type is bool:
        default = option.default
        return click.option(*names, flag_value=not default, default=default, help=option.help)
    return click.option(
        *names,
        type=click.Choice(kind.choices) if kind.choices else kind.word_type,
        metavar=kind.metavar or None,
        multiple=kind.repeatable,
        required=required,
        help=option.help + (" Repeatable." if kind.repeatable else ""),
    )


output_options = flags(options_of(OutputOptions), required=["output"])
