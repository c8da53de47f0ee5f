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
    """A background thread in which a step loop's buffer encodes its steps and passes them on.

    It also calls `flush` by itself if the loop has not asked for that in `FLUSH_SECONDS`.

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
        """Runs queued work until told to stop, and flushes whenever a flush is overdue."""
        while True:
            try:
                work = self._work.get(timeout=FLUSH_SECONDS / 2)
            except queue.Empty:
                pass
            else:
                if work is None:
                    return
                _run_into_future(*work)
            if time.monotonic() - self._flushed_at > FLUSH_SECONDS:
                self._flush_in_background()

    def _flush_in_background(self) -> None:
        """Flushes with nobody waiting, and keeps any error for the next `run` to raise."""
        _run_into_future(done := Future[None](), self._flush_now)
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
        """Starts a flush. With one core it also waits for that flush to end.

        With several cores it waits only for earlier work, so that stepping goes on meanwhile.
        """
        if not self._overlaps:
            self.flush()
            return
        self.run(lambda: None)
        self._work.put((Future(), self._flush_in_background))

    def _wait_for(self, function: Callable[[], None], seconds: float | None) -> None:
        """Runs a function in the thread, waits up to `seconds`, and raises any pending error."""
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


def _run_into_future(future: Future[None], function: Callable[[], None]) -> None:
    """Calls a function, and completes `future` with its success or its exception."""
    try:
        function()
        future.set_result(None)
    except BaseException as error:  # a user's sys.exit too, which would end only this thread
        future.set_exception(error)
