"""Pieces of the messages that jobs give."""

import itertools
from collections.abc import Iterable

MOST_LISTED = 8


def listed(things: Iterable[object]) -> str:
    """The first few, with commas between."""
    remaining = iter(things)
    first = ", ".join(map(str, itertools.islice(remaining, MOST_LISTED)))
    more = sum(1 for _ in remaining)
    return f"{first} and {more:,} more" if more else first
