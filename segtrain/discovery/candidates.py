"""Cases as a layout, a pattern or a table proposes them, before exclusion and grouping."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from segtrain.discovery.patterns import Fields


@dataclass
class Candidate:
    id: str
    fields: Fields = field(default_factory=dict)  # its table cells and matched fields
    images: tuple[Path, ...] = ()
    labels: Path | Mapping[str, Path] | None = None
    place: str = ""  # the table row, if any
    problems: list[str] = field(default_factory=list)  # errors, unless the case is excluded
    lacks: str | None = None  # "mask" or "image", of a file that only a pattern asked for
