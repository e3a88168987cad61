"""Working ahead in threads, in order, and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds a whole scan, so memory sets this limit and not the cores.
READERS = min(4, os.cpu_count() or 1)


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = READERS
) -> Generator[Result, None, None]:
    """`map`, which works on up to `ahead` further items while the caller uses a result."""
    pool = ThreadPoolExecutor(ahead)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
