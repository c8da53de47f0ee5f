"""Work on all the job's cores, for functions that release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rlrec.base.cpus import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")


class _AtOnce(Executor):
    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Future:
        future: Future = Future()
        future.set_result(function(*arguments, **options))
        return future


def executor() -> Executor:
    """With one core, it does the work in the caller's thread."""
    return ThreadPoolExecutor(count) if (count := thread_count()) > 1 else _AtOnce()


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`. The caller's thread draws the items, only a few ahead of the results."""
    under_way: deque[Future[Result]] = deque()
    most = 4 * thread_count()
    with executor() as pool:
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) > most:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
