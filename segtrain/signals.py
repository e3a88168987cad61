"""The signals that would end the process: made into exceptions, or put off until work is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

ALWAYS = (signal.SIGINT, signal.SIGTERM)
# From a closed terminal, a scheduler's notice or a limit. Not every system has each.
OTHER_NAMES = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK")


class Signalled(BaseException):
    """Unwinds the work, so that partial files are removed. No handler of failures catches it."""


def raise_signalled(number: int, _frame: object) -> NoReturn:
    raise Signalled(number)


def ending_signals() -> list[signal.Signals]:
    """One that is ignored, as under nohup, or that the calling program handles, ends nothing."""
    others = (number for number in signal.Signals if number.name in OTHER_NAMES)
    ours = (signal.SIG_DFL, raise_signalled)
    return [*ALWAYS, *(number for number in others if signal.getsignal(number) in ours)]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield the list of signals that have come. A second Ctrl-C does not wait."""
    received: list[int] = []

    def remember(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise (
                Signalled(number) if before[signal.SIGINT] is raise_signalled else KeyboardInterrupt
            )
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, remember) for number in ending_signals() if is_main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
