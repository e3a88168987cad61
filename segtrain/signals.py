"""Termination signals: raising them as exceptions, or deferring them until work is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

ALWAYS = (signal.SIGINT, signal.SIGTERM)
# Sent by a closed terminal, a cluster's scheduler or a resource limit. Windows lacks most.
OTHER_NAMES = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK")


class Signalled(BaseException):
    """Unwinds the stack, so that partial files are removed. `except Exception` lets it pass."""


def raise_signalled(number: int, _frame: object) -> NoReturn:
    raise Signalled(number)


def ending_signals() -> list[signal.Signals]:
    """Return the signals to handle, without those that nohup ignores or the caller handles."""
    others = (number for number in signal.Signals if number.name in OTHER_NAMES)
    ours = (signal.SIG_DFL, raise_signalled)
    return [*ALWAYS, *(number for number in others if signal.getsignal(number) in ours)]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect signals in the yielded list instead of stopping. A second Ctrl-C stops at once."""
    received: list[int] = []

    def remember(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            if before[signal.SIGINT] is raise_signalled:
                raise Signalled(number)
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, remember) for number in ending_signals() if is_main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
