"""Prefetching in threads: results come in order, and only a few are held at once."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds a whole scan, so memory sets this limit and not the cores.
READERS = min(4, os.cpu_count() or 1)


def submit_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = READERS
) -> Generator[Future[Result], None, None]:
    """Yield a future for each item, while up to `ahead` later items are already being worked on."""
    pool = ThreadPoolExecutor(ahead)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = READERS
) -> Generator[Result, None, None]:
    """Yield the results of `submit_ahead`. The first exception cancels the rest."""
    with closing(submit_ahead(function, items, ahead)) as futures:
        yield from map(Future.result, futures)
