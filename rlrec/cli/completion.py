"""Shell completion for the values of flags and arguments."""

import contextlib
import io
import pkgutil
from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

from rlrec.base.errors import RlrecError
from rlrec.formats.table import ENTRY_POINTS, FORMATS
from rlrec.options.checkpoint_series import BUILT_IN_POLICIES

_NameLister = Callable[[str], Iterable[str]]
"""A function from what has been typed so far to the names that could be meant."""
_PATH_METAVARS = ("IN", "OUT", "A", "B", "FOLDER", "FILE", "RECIPE", "SPEC", "MODULE")
"""A value may be a path if its placeholder in the help begins with one of these."""


def _env_ids(typed: str) -> list[str]:
    """Returns the environment ids to offer.

    Other packages are slow to import, so one is imported only if `typed` could be among its ids.
    """
    from rlrec.envs.families import FAMILIES, recordable_ids

    has_own = any(each.startswith(typed) for each in recordable_ids())
    for family in FAMILIES:
        is_likely = typed and (family.example.startswith(typed) or family.claims(typed))
        if (is_likely or not (has_own or family.has_namespace)) and family.is_installed():
            with contextlib.suppress(RlrecError):
                family.register()
    return recordable_ids()


def _format_names(typed: str) -> list[str]:
    from importlib.metadata import entry_points

    return [*FORMATS, *sorted(entry_points(group=ENTRY_POINTS).names)]


_NAMES: dict[str, _NameLister] = {
    "env": _env_ids,
    "format": _format_names,
    "policy": lambda typed: list(BUILT_IN_POLICIES),
    "preset": lambda typed: ["atari"],
    "filters": lambda typed: pkgutil.resolve_name("rlrec.filters.specs:FILTERS"),
}


class _CompletedText(click.types.StringParamType):
    """A text parameter that completes to one of the listed names, or else to a path."""

    def __init__(self, names: _NameLister) -> None:
        self._names = names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        # Some packages print a greeting when they are imported.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            names = [each for each in self._names(incomplete) if each.startswith(incomplete)]
        return list(map(CompletionItem, names)) or [CompletionItem(incomplete, type="file")]


def add_completion(parameter: click.Parameter) -> None:
    """Makes a text parameter complete to its known names or to paths, if it takes either."""
    name = parameter.name or ""
    may_be_path = (parameter.metavar or name.upper()).startswith(_PATH_METAVARS)
    if parameter.type is click.STRING and (name in _NAMES or may_be_path):
        parameter.type = _CompletedText(_NAMES.get(name, lambda typed: ()))
