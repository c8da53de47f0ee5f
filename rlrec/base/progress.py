"""How a job reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being counted (such as "steps written"), how many are done, and the total."""


def silent(what: str, done: int, total: int) -> None:
    """The progress callback that reports nothing."""
