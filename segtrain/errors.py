"""Expected failures and the findings of checks. A message gives the place, cause and remedy."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

_MISSING_FILE = re.compile(r" (is missing|does not exist)\b")
_MAX_LISTED_MISSING = 5


class SegtrainError(Exception):
    """The base class of every expected failure. Its text is what the command line would print.

    Attributes:
        exit_status: The command's exit status: 1 if the work failed, 2 if the config, the data or
            an argument is invalid, and 128 plus the signal's number after an interruption.

    Example:
        >>> try:
        ...     segtrain.load_config("config.yaml", ["train.time=soon"])
        ... except segtrain.SegtrainError as error:
        ...     print(error.exit_status)
        2
    """

    exit_status = 1


class InputError(SegtrainError):
    """The config, the data or an argument is invalid."""

    exit_status = 2


class Interrupted(SegtrainError):
    """A signal stopped the work. Its progress was saved first."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@dataclass(frozen=True)
class Finding:
    """One result of a check. Checks return findings, so that one pass can report every problem."""

    severity: Literal["error", "warning", "note"]
    message: str
    remedy: str = ""
    case: str | None = None

    def __str__(self) -> str:
        place = f"{self.case}: " if self.case else ""
        return f"{place}{self.message} {self.remedy}".rstrip()


def combined_error(problems: Sequence[str]) -> InputError:
    """Return one error whose message lists all the problems."""
    if len(problems) == 1:
        return InputError(problems[0])
    lines = [f"{len(problems)} problems:", *collapse_missing_files(problems)]
    return InputError("\n- ".join(lines))


def collapse_missing_files(problems: Sequence[str]) -> list[str]:
    """Return the problems, with all but the first few missing files replaced by a count."""
    missing = [problem for problem in problems if _MISSING_FILE.search(problem)]
    if len(missing) <= _MAX_LISTED_MISSING + 1:
        return list(problems)
    hidden = set(missing[_MAX_LISTED_MISSING:])
    shown = [problem for problem in problems if problem not in hidden]
    return [*shown, f"{len(missing) - _MAX_LISTED_MISSING} more files are missing."]


def refuse_errors(findings: Iterable[Finding]) -> None:
    """If any findings are errors, raise one `InputError` that lists them all."""
    errors = [str(finding) for finding in findings if finding.severity == "error"]
    if errors:
        raise combined_error(errors)


def join_truncated(names: Iterable[object], limit: int = 10) -> str:
    """Join names for a message. Those beyond `limit` are only counted."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def deduplicated(findings: Iterable[Finding]) -> list[Finding]:
    """Merge findings that differ only in their case into one that lists the cases."""
    cases: defaultdict[Finding, list[str]] = defaultdict(list)
    for finding in findings:
        case_ids = cases[replace(finding, case=None)]
        if finding.case:
            case_ids.append(finding.case)
    return [replace(f, case=join_truncated(ids, 5) or None) for f, ids in cases.items()]
