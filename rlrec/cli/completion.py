"""What a shell offers for the value of a flag or an argument."""

import contextlib
import io
import pkgutil
from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

from rlrec.base.errors import RlrecError
from rlrec.formats.table import ENTRY_POINTS, FORMATS

_Names = Callable[[str], Iterable[str]]
_MAY_BE_PATHS = ("IN", "OUT", "A", "B", "FOLDER", "FILE", "RECIPE", "SPEC", "MODULE")
"""How the placeholders of such values begin."""


def _env_ids(typed: str) -> list[str]:
    """Other packages are slow to import, so that is done only for what Gymnasium's own lack."""
    from rlrec.envs.families import FAMILIES, recordable_ids

    has_own = any(each.startswith(typed) for each in recordable_ids())
    for family in FAMILIES:
        is_likely = typed and (family.example.startswith(typed) or family.claims(typed))
        if (is_likely or not (has_own or family.has_namespace)) and family.is_installed():
            with contextlib.suppress(RlrecError):
                family.register()
    return recordable_ids()


def _formats(typed: str) -> list[str]:
    from importlib.metadata import entry_points

    return [*FORMATS, *sorted(entry_points(group=ENTRY_POINTS).names)]


_NAMES: dict[str, _Names] = {
    "env": _env_ids,
    "format": _formats,
    "policy": lambda typed: ["random", "heuristic"],
    "preset": lambda typed: ["atari"],
    "filters": lambda typed: pkgutil.resolve_name("rlrec.filters.specs:FILTERS"),
}


class _Completed(click.types.StringParamType):
    """Text that completes to one of some names, or else to a path."""

    def __init__(self, names: _Names) -> None:
        self._names = names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        # Some packages print a greeting when they are imported.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            names = [each for each in self._names(incomplete) if each.startswith(incomplete)]
        return list(map(CompletionItem, names)) or [CompletionItem(incomplete, type="file")]


def add_completion(parameter: click.Parameter) -> None:
    name = parameter.name or ""
    may_be_path = (parameter.metavar or name.upper()).startswith(_MAY_BE_PATHS)
    if parameter.type is click.STRING and (name in _NAMES or may_be_path):
        parameter.type = _Completed(_NAMES.get(name, lambda typed: ()))
