"""Click flags made from declared options, and the flags that several commands share."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import click

from rlrec.base.types import Keywords
from rlrec.options.declare import Option, options_of
from rlrec.options.run import CollectOptions, OutputOptions

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
COLLECT_OPTIONS = {each.name: each for each in options_of(CollectOptions)}
_SHORT_FLAGS = {"output": ["-o"]}


def declared(options: Iterable[Option], required: Collection[str] = ()) -> Decorator:
    """Returns a decorator that gives a command a flag for each of these options."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(list(options)):
            function = _click_option(option, option.name in required)(function)
        return function

    return decorate


def _click_option(option: Option, required: bool) -> Decorator:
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


def of_collect(*names: str) -> Decorator:
    """Returns a decorator that gives a command the flags of `collect` that have these names."""
    return declared(option for name, option in COLLECT_OPTIONS.items() if name in names)


def parse(options: Keywords, *names: str) -> Keywords:
    """Returns `options` with the text under `names` parsed as `collect` parses those flags.

    A flag that was not given becomes None.
    """
    parsed = dict(options)
    for name in names:
        option, words = COLLECT_OPTIONS[name], options[name]
        parsed[name] = option.kind.parse(words, option.flag) if words else None
    return parsed


def count_or_fraction(word: str) -> float:
    """Parses the value of --sample. "1" is the count 1, and "1.0" is the fraction 1.0."""
    try:
        return float(word) if set(word) & set(".eE") else int(word)
    except ValueError:
        raise ValueError(f"Give a count or a fraction, as in 100 or 0.1, not {word!r}.") from None


inputs = click.argument("dataset", metavar="IN...", nargs=-1, required=True)
output = declared(options_of(OutputOptions), required=["output"])
credentials = click.option(
    "--env-arg",
    "env_args",
    metavar="K=V",
    multiple=True,
    help="Supply a credential that the environment needs and the dataset omits. Repeatable.",
)
trust_code = click.option(
    "--trust-code",
    is_flag=True,
    help="Allow rlrec to run the Python code that IN names, to rebuild its environment.",
)
cost_key = click.option(
    "--cost-key",
    metavar="KEY",
    help="The info that has each step's cost. By default the one that IN was recorded with.",
)
agent = click.option(
    "--agent", metavar="NAME", help="In a multi-agent dataset, take only this agent's steps."
)
expert_labels = click.option(
    "--expert-labels",
    is_flag=True,
    help="Put the actions of `collect --expert` in place of those that were taken, for imitation.",
)
allow_incomplete = click.option(
    "--allow-incomplete",
    is_flag=True,
    help="Accept an input that is a stopped run or lacks shards, and use the episodes that it has.",
)
sample_seed = click.option(
    "--seed", type=int, metavar="N", help="The seed of --sample. By default 0."
)
tolerance = click.option(
    "--tolerance",
    type=float,
    metavar="T",
    help="Treat floats as equal if they differ by at most T, or by T times their size above 1.",
)
