"""The thread in which buffered steps are encoded, filtered and passed on."""

import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rlrec.base.threads import thread_count

FLUSH_SECONDS = 1.0
_WAIT_AFTER_SIGNAL_SECONDS = 3.0


class PackingThread:
    """Does a buffer's work for the step loop, and flushes if the loop is slow to ask.

    Python raises signals in the main thread, so none leaves work here half done. The thread is a
    daemon, so that a filter or a condition that hangs cannot keep a stopped job alive.
    """

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._flushed_at = time.monotonic()
        self._work: queue.SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = (
            queue.SimpleQueue()
        )
        self.error: BaseException | None = None
        """The error of a flush that nobody waited for. The next `run` raises it."""
        self._overlaps = thread_count() > 1
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                work = self._work.get(timeout=FLUSH_SECONDS / 2)
            except queue.Empty:
                pass
            else:
                if work is None:
                    return
                _settle(*work)
            if time.monotonic() - self._flushed_at > FLUSH_SECONDS:
                self._flush_unwatched()

    def _flush_unwatched(self) -> None:
        _settle(done := Future[None](), self._flush_now)
        self.error = self.error or done.exception()

    def _flush_now(self) -> None:
        self._flushed_at = time.monotonic()
        self._flush()

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Calls a function in the thread, and waits until it has returned."""
        self._wait_for(functools.partial(function, *arguments), None)

    def flush(self) -> None:
        self.run(self._flush_now)

    def start_flush(self) -> None:
        """Starts a flush.

        With several cores it waits only for the one before, so stepping goes on.
        """
        if not self._overlaps:
            self.flush()
            return
        self.run(lambda: None)
        self._work.put((Future(), self._flush_unwatched))

    def _wait_for(self, function: Callable[[], None], seconds: float | None) -> None:
        self._work.put((done := Future[None](), function))
        done.result(seconds)
        error, self.error = self.error, None
        if error:
            raise error

    def close(self, error: BaseException | None) -> None:
        """Flushes once more and ends the thread, without hiding the `error` that ends the run."""
        is_signal = not isinstance(error, Exception | None)
        try:
            self._wait_for(self._flush_now, _WAIT_AFTER_SIGNAL_SECONDS if is_signal else None)
        except Exception:
            if error is None:
                raise
        finally:
            self._work.put(None)


def _settle(future: Future[None], function: Callable[[], None]) -> None:
    try:
        function()
        future.set_result(None)
    except BaseException as error:  # a user's sys.exit too, which would end only this thread
        future.set_exception(error)
