"""Flags made from declared options, and those that several commands share."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import click

from rlrec.options.declare import Option, options_of
from rlrec.options.run import CollectOptions, OutputOptions

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_SHORT_FLAGS = {"output": ["-o"]}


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


def collect_flags(*names: str) -> Decorator:
    """Some flags of `collect`, for a command that means the same by them."""
    return flags(each for each in options_of(CollectOptions) if each.name in names)


def parsed(name: str, words: Any) -> Any:
    """The argument for what one of those flags was given."""
    (option,) = (each for each in options_of(CollectOptions) if each.name == name)
    return option.kind.parse(words, option.flag) if words else None


def count_or_fraction(word: str) -> float:
    try:
        return float(word) if set(word) & set(".eE") else int(word)
    except ValueError:
        raise ValueError(f"Give a count or a fraction, as in 100 or 0.1, not {word!r}.") from None


input_argument = click.argument("dataset", metavar="IN...", nargs=-1, required=True)
credentials_option = click.option(
    "--env-arg",
    "env_args",
    metavar="K=V",
    multiple=True,
    help="Give again a credential that the dataset does not store. Repeatable.",
)
agent_option = click.option(
    "--agent", metavar="NAME", help="Of several agents, take only what this one saw and did."
)
incomplete_option = click.option(
    "--allow-incomplete",
    is_flag=True,
    help="Take what there is of a stopped run, or of a run that lacks shards.",
)
tolerance_option = click.option(
    "--tolerance",
    type=float,
    metavar="T",
    help="Let floats differ by T, or by T times their size if that is above 1.",
)
