"""How an option is declared: as a field of a dataclass, made by `option`.

Its flag, its help, its key in a recipe file and its check all come from that field.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlrec.base.checks import as_tuple, check_flag, one_of, whole_number
from rlrec.base.literals import parse_pairs

Conversion = Callable[[Any, str], Any]
"""A function of a value and its flag, which normalises the value or raises a `UsageError`."""


def _unchanged(value: Any, flag: str) -> Any:
    return value


class Kind(NamedTuple):
    """What values an option takes, and how they are written."""

    metavar: str
    check: Conversion = _unchanged
    """Checks and normalises a value from any source. A default of None is not checked."""
    parse: Conversion = _unchanged
    """Turns the text of the flag into the value that `rlrec.collect` takes."""
    word_type: type = str
    """The type that click reads one word of the command line as."""
    toml_types: tuple[type, ...] = (object,)
    choices: Sequence[str] = ()
    repeatable: bool = False
    is_path: Callable[[str], bool] | None = None
    """Tells whether a value is a file's path. It is None for options that never name a file."""


def _switch(value: object, flag: str) -> bool:
    check_flag(flag, value)
    return bool(value)


SWITCH = Kind("", _switch, word_type=bool, toml_types=(bool,))
PAIRS = Kind(
    "K=V",
    lambda pairs, flag: dict(pairs or {}),
    parse_pairs,
    toml_types=(dict, list),
    repeatable=True,
)


def text(metavar: str, **more: Any) -> Kind:
    return Kind(metavar, toml_types=(str,), **more)


def choice(*choices: str) -> Kind:
    return text("", check=lambda value, flag: one_of(value, flag, choices), choices=choices)


def whole(least: int, most: int = 2**62) -> Kind:
    """Returns the kind of an option that takes a whole number from `least` to `most`."""
    return Kind("N", lambda value, flag: whole_number(value, flag, least, most), word_type=int)


def specs(metavar: str, paths_except: Sequence[str] | None = None) -> Kind:
    """Returns the kind of a repeatable option that takes `file.py:name`, `module:name` or objects.

    With `paths_except`, any value without a colon is a path, except those words.
    """
    return Kind(
        metavar,
        lambda value, flag: as_tuple(value),
        toml_types=(str, list),
        repeatable=True,
        is_path=lambda spec: (
            paths_except is not None and spec not in paths_except and ":" not in spec
        ),
    )


class Option(NamedTuple):
    """One declared option: its name, its flag, the values that it takes, and its help."""

    name: str
    """The name of the option in Python, in a recipe file and in the manifest."""
    flag: str
    kind: Kind
    help: str
    default: Any
    must_match: bool
    """Whether a resume or another shard must give this option of the recipe the same value."""
    off_flag: str
    """The flag that makes a switch false, if the switch can also be left unset."""


def option(
    kind: Kind,
    help: str,
    default: Any = None,
    *,
    flag: str = "",
    must_match: bool = True,
    off_flag: str = "",
) -> Any:
    """Returns a dataclass field that declares an option.

    The flag is --NAME unless `flag` is given, or --no-NAME for a switch that is on by default.
    """
    declared = Option("", flag, kind, help, default, must_match, off_flag)
    return dataclasses.field(default=default, metadata={"option": declared})


def options_of(group: "Options | type[Options]") -> list[Option]:
    """Returns the options that a class of `Options` declares or inherits, in order."""
    options = []
    for field in dataclasses.fields(group):
        declared: Option = field.metadata["option"]
        prefix = "--no-" if declared.default is True else "--"
        flag = declared.flag or prefix + field.name.replace("_", "-")
        options.append(declared._replace(name=field.name, flag=flag))
    return options


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of options. Making one checks each value, and a subclass adds checks among them."""

    def __post_init__(self) -> None:
        for each in options_of(self):
            value = getattr(self, each.name)
            if value is not None or each.default is not None or each.kind.repeatable:
                object.__setattr__(self, each.name, each.kind.check(value, each.flag))
