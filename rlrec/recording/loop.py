"""The base class of the step loops."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any, Self

from rlrec.recording.schedule import EpisodeQueue


class Loop(ABC):
    """A step loop: it runs the episodes that a queue hands out, and passes on their steps.

    The steps go to a `Segmenter`, which gathers them into whole episodes for storage.
    """

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        """What the loop closes on exit, such as its buffer."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @abstractmethod
    def run(self, queue: EpisodeQueue) -> None:
        """Records episodes until the queue has no more, and reports each result to the queue."""

    @abstractmethod
    def flush(self) -> None:
        """Returns once the segmenter has every episode that has ended."""

    # Only the loop of single environments has these two checks. A batched simulator's reset is
    # tried when its adapter is chosen, and its constructor only by the trials of workers and
    # shards. Each step of a rerun is compared with the dataset.
    def warn_if_reset_differs(self) -> None:  # noqa: B027
        """Warns if a seed and the same actions do not give the same episode again."""

    def warn_if_rebuilding_differs(self) -> None:  # noqa: B027
        """Warns, after the run, if a newly built environment gives other episodes."""
