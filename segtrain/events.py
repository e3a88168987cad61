"""What the work tells its caller while it runs, through one `on_event` callback."""

import logging
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """Something worth knowing that is not a problem."""

    message: str


@dataclass(frozen=True)
class Alarm:
    """Something that may spoil the result. The work goes on."""

    message: str


@dataclass(frozen=True)
class Progress:
    """How far a task has come. It is finished when `done` reaches `total`."""

    task: str
    done: float
    total: float
    detail: str = ""


Event = Note | Alarm | Progress
OnEvent = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """The callback of a caller that does not listen."""


def log_event(event: Event) -> None:
    """The Python API's default, so that no alarm passes in silence."""
    if not isinstance(event, Progress):
        level = logging.WARNING if isinstance(event, Alarm) else logging.INFO
        logging.getLogger("segtrain").log(level, "%s", event.message)
