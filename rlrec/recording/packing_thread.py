"""The thread in which buffered steps are encoded, filtered and passed on."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlrec.base.ticker import Ticker

FLUSH_SECONDS = 1.0


class PackingThread:
    """Does a buffer's work while the step loop waits, and flushes if the loop is slow to ask.

    Python raises signals in the main thread, so none leaves work here half done.
    """

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._flushed_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self.ticker = Ticker(FLUSH_SECONDS / 2, self._flush_if_late)

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._thread.submit(function, *arguments).result()
        self.ticker.check()

    def flush(self) -> None:
        self._flushed_at = time.monotonic()
        self.run(self._flush)

    def _flush_if_late(self) -> None:
        if time.monotonic() - self._flushed_at > FLUSH_SECONDS:
            self.flush()

    def close(self, error: BaseException | None) -> None:
        """Flush once more. A failure of that does not hide the `error` that is ending the run."""
        self.ticker.stop()
        with self._thread:
            try:
                self.flush()
            except Exception:
                if error is None:
                    raise
