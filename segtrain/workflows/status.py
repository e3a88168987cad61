"""status.json: where a run's training stands, and every alarm that it has raised."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from pydantic import ValidationError

from segtrain.data.checks import said_once
from segtrain.errors import Finding, refuse_errors
from segtrain.events import Alarm, Event, Note, OnEvent
from segtrain.files import write_text
from segtrain.plan import Frozen
from segtrain.runs import Run


class Status(Frozen):
    steps: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0
    device: str = ""
    execution: str = ""
    alarms: tuple[str, ...] = ()

    @classmethod
    def read(cls, run: Run) -> Self:
        with suppress(OSError, ValidationError):
            return cls.model_validate_json(run.status.read_bytes())
        return cls()

    def write(self, run: Run) -> None:
        write_text(run.status, self.model_dump_json(indent=2) + "\n")


class AlarmLog:
    """An `on_event` that passes events on, and keeps the alarms for the report."""

    def __init__(self, on_event: OnEvent) -> None:
        self._on_event = on_event
        self.alarms: list[str] = []

    def __call__(self, event: Event) -> None:
        if isinstance(event, Alarm):
            if event.message in self.alarms:
                return
            self.alarms.append(event.message)
        self._on_event(event)


def announce(findings: Iterable[Finding], on_event: OnEvent) -> None:
    """Refuse the errors, all at once. Say each of the other findings once."""
    findings = said_once(findings)
    refuse_errors(findings)
    for finding in findings:
        on_event((Alarm if finding.severity == "warning" else Note)(str(finding)))
