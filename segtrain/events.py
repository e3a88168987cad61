"""What the work tells its caller while it runs, through one `on_event` callback."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from segtrain.errors import Finding, deduplicated, refuse_errors


@dataclass(frozen=True)
class Note:
    """Something worth knowing that is not a problem."""

    message: str


@dataclass(frozen=True)
class WarningEvent:
    """Something that may spoil the result. The work goes on."""

    message: str


@dataclass(frozen=True)
class Progress:
    """How far a task has come. It is finished when `done` reaches `total`."""

    task: str
    done: float
    total: float
    detail: str = ""


Event = Note | WarningEvent | Progress
OnEvent = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """The callback of a caller that does not listen."""


def log_event(event: Event) -> None:
    """The Python API's default, so that no warning passes in silence."""
    if not isinstance(event, Progress):
        level = logging.WARNING if isinstance(event, WarningEvent) else logging.INFO
        logging.getLogger("segtrain").log(level, "%s", event.message)


class WarningLog:
    """An `on_event` that passes events on, and keeps the warnings for the report."""

    def __init__(self, on_event: OnEvent) -> None:
        self._on_event = on_event
        self.warnings: list[str] = []

    def __call__(self, event: Event) -> None:
        if isinstance(event, WarningEvent):
            if event.message in self.warnings:
                return
            self.warnings.append(event.message)
        self._on_event(event)


def announce(findings: Iterable[Finding], on_event: OnEvent) -> None:
    """Refuse the errors, all at once. Say each of the other findings once."""
    findings = deduplicated(findings)
    refuse_errors(findings)
    for finding in findings:
        on_event((WarningEvent if finding.severity == "warning" else Note)(str(finding)))
