"""What rlrec raises and warns with. A message names the cause and the way out."""

import difflib
import warnings
from collections.abc import Iterable


class RlrecError(Exception):
    """A job failed for a reason that its message explains."""


class UsageError(RlrecError, ValueError):
    """An argument makes no sense, alone or beside another."""


class DamagedError(RlrecError):
    """Stored data is corrupt, cut off or missing."""


class RlrecWarning(UserWarning):
    """The job goes on, but its result may not be what was meant."""


def warn(message: str) -> None:
    warnings.warn(message, RlrecWarning, stacklevel=2)


def describe_error(error: BaseException) -> str:
    """One line for an exception that came from someone else's code."""
    if isinstance(error, RlrecError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def suggest(word: str, choices: Iterable[str]) -> str:
    """' Did you mean ...?' for the nearest choices, or nothing if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=3)
    return f" Did you mean {' or '.join(by_folded[name] for name in nearest)}?" if nearest else ""
