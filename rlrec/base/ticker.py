"""Work that must happen on time, even while the main thread is stuck in a slow environment."""

import threading
from collections.abc import Callable


class Ticker:
    """Calls a function every so many seconds, until it is stopped."""

    def __init__(self, seconds: float, function: Callable[[], object]) -> None:
        self._stopped = threading.Event()
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(seconds, function), daemon=True)
        self._thread.start()

    def _run(self, seconds: float, function: Callable[[], object]) -> None:
        while not self._stopped.wait(seconds):
            try:
                function()
            except Exception as error:
                self.error = self.error or error

    def check(self) -> None:
        """Raise here, once, what the function raised there."""
        error, self.error = self.error, None
        if error:
            raise error

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
