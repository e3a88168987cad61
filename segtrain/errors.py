"""The failures that segtrain knows about. Each message gives the place, the cause and a remedy."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

MISSING_FILE = re.compile(r" (is missing|does not exist)\b")
LISTED_MISSING = 5


class SegtrainError(Exception):
    """The work failed, for a reason that the message explains."""

    exit_status = 1


class InputError(SegtrainError):
    """The config, the data or an argument is wrong."""

    exit_status = 2


class Interrupted(SegtrainError):
    """A signal stopped the work, after what it had done was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@dataclass(frozen=True)
class Finding:
    """One thing that a check found. Checks return these, so that one pass reports them all."""

    severity: Literal["error", "warning", "note"]
    message: str
    remedy: str = ""
    case: str | None = None

    def __str__(self) -> str:
        place = f"{self.case}: " if self.case else ""
        return f"{place}{self.message} {self.remedy}".rstrip()


def list_problems(problems: Sequence[str]) -> InputError:
    if len(problems) == 1:
        return InputError(problems[0])
    return InputError("\n- ".join([f"{len(problems)} problems:", *without_most_missing(problems)]))


def without_most_missing(problems: Sequence[str]) -> list[str]:
    """The problems, with a count in place of all but the first few missing files."""
    missing = [problem for problem in problems if MISSING_FILE.search(problem)]
    if len(missing) <= LISTED_MISSING + 1:
        return list(problems)
    hidden = set(missing[LISTED_MISSING:])
    shown = [problem for problem in problems if problem not in hidden]
    return [*shown, f"{len(missing) - LISTED_MISSING} more files are missing."]


def refuse_errors(findings: Iterable[Finding]) -> None:
    """Raise one error that lists every finding of that severity, if there is any."""
    if errors := [str(finding) for finding in findings if finding.severity == "error"]:
        raise list_problems(errors)


def join_truncated(names: Iterable[object], limit: int = 10) -> str:
    """A list for a message, cut short if it is long."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def deduplicated(findings: Iterable[Finding]) -> list[Finding]:
    """The findings, with those that differ only by their case made into one."""
    cases: defaultdict[Finding, list[str]] = defaultdict(list)
    for finding in findings:
        common = cases[replace(finding, case=None)]
        if finding.case:
            common.append(finding.case)
    return [replace(f, case=join_truncated(ids, 5) or None) for f, ids in cases.items()]
