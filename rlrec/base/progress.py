"""Progress on standard error: a bar for a terminal, and a plain line now and then for a log."""

import sys
import time
from typing import TYPE_CHECKING, NoReturn

from rlrec.base.wording import printable

if TYPE_CHECKING:
    from tqdm import tqdm

LOG_EVERY_SECONDS = 10
_SECONDS_BEFORE_BAR = 0.5


class Reporter:
    """A progress callback that shows a bar in a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._next_at = time.monotonic() + (
            _SECONDS_BEFORE_BAR if self._is_terminal else LOG_EVERY_SECONDS
        )
        self._bar: tqdm[NoReturn] | None = None

    def __call__(self, what: str, done: int, total: int) -> None:
        if time.monotonic() < self._next_at:
            return
        if not self._is_terminal:
            self._next_at = time.monotonic() + LOG_EVERY_SECONDS
            self.say(f"{done:,} of {total:,} {what} ({done / max(total, 1):.0%})")
            return
        if self._bar is None or total != self._bar.total or done < self._bar.n:  # a new stage
            from tqdm import tqdm

            self.close()
            self._bar = tqdm(desc=what, initial=done, total=total, unit="", leave=False)
        self._bar.set_description_str(what, refresh=False)
        self._bar.update(done - self._bar.n)

    def say(self, line: str) -> None:
        """Prints a line to standard error, without breaking the bar."""
        write = print if self._bar is None else self._bar.write
        write(printable(line), file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
