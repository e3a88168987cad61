"""Cases as a layout, a pattern or a table proposes them, before exclusion and grouping."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segtrain.data.patterns import Fields

MAX_NAMED = 10


@dataclass
class Candidate:
    id: str
    fields: Fields = field(default_factory=dict)  # its table cells and matched fields
    images: tuple[Path, ...] = ()
    labels: Path | Mapping[str, Path] | None = None
    place: str = ""  # the table row, if any
    problems: list[str] = field(default_factory=list)  # errors, unless the case is excluded
    lacks: str | None = None  # "mask" or "image", of a file that only a pattern asked for


def some_of(names: Sequence[str]) -> str:
    """A list for a message, cut short if it is long."""
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
