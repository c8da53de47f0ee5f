"""Which of a view's tables stay open between reads."""

from collections.abc import Sequence

from rlrec.datasets.table import Table

MAX_RECENT = 4
MAX_PARTLY_READ_BYTES = 1 << 28


class OpenTables:
    """Keeps the few tables used last, and as many of the partly read ones as fit in a budget.

    Episodes that ran side by side lie in many segments, which are then read in turns. Releasing
    one between its turns would mean reading its frame again.
    """

    def __init__(self) -> None:
        self._recent: dict[int, None] = {}
        self._partly_read: dict[int, int] = {}
        self._partly_read_bytes = 0

    def use(self, tables: Sequence[Table], index: int) -> Table:
        """The table at `index`. Others are released to make room for it."""
        self._partly_read_bytes -= self._partly_read.pop(index, 0)
        self._recent[index] = self._recent.pop(index, None)
        if len(self._recent) > MAX_RECENT:
            del self._recent[oldest := next(iter(self._recent))]
            if size := tables[oldest].partly_read_bytes:
                self._partly_read[oldest] = size
                self._partly_read_bytes += size
            else:
                tables[oldest].release()
        while self._partly_read_bytes > MAX_PARTLY_READ_BYTES:
            self._partly_read_bytes -= self._partly_read.pop(
                oldest := next(iter(self._partly_read))
            )
            tables[oldest].release()
        return tables[index]
