"""The name that each scan's files take in `predict`'s output folder."""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from segtrain.discovery.inputs import PredictionInput, ReservedPaths
from segtrain.errors import InputError
from segtrain.events import WarningEvent
from segtrain.io import read_scan
from segtrain.io.marks import Kind, is_own, origin_of, place_and_content, read_mark, write_mark
from segtrain.io.replacing import in_the_way, kept, move_all, numbered
from segtrain.io.unmarked import is_old_twin, lies_on


class Destinations:
    """A name is settled only as its files arrive, since other jobs may write to the folder too.

    `endings` are what follows the name in each of a scan's files, with that file's kind.
    """

    def __init__(
        self, folder: Path, endings: Mapping[str, Kind], scans: Sequence[PredictionInput]
    ) -> None:
        self._folder, self._endings = folder, endings
        self._scans = {scan.name: scan for scan in scans}
        self._reserved = ReservedPaths(image for scan in scans for image in scan.images)
        for scan in scans:
            self._reserved.add(self._paths(scan.name))
        self.warnings: deque[WarningEvent] = deque()  # for the caller's thread to report

    def deliver(self, stage: Path, wanted: str) -> str:
        """Move a scan's files from `stage` to the first name at which nothing must be kept."""
        scan, files = self._scans[wanted], [stage / (wanted + end) for end in self._endings]
        origin = origin_of(scan.images)
        for file, kind in zip(files, self._endings.values(), strict=True):
            write_mark(file, kind, origin)

        def obstacle(name: str) -> Path | None:
            kinds = self._paths(name)
            new = dict(zip(kinds, files, strict=True))

            def is_replaceable(old: Path) -> bool:
                is_usual = name == wanted  # The first release knew no other name.
                return is_own(old, kinds[old], origin) or (is_usual and is_old_twin(old, new[old]))

            return in_the_way(kinds, is_replaceable)

        old = obstacle(wanted)
        name = next(name for name in self._names(wanted) if not obstacle(name)) if old else wanted
        move_all(files, paths := self._paths(name))
        self._reserved.add(paths)
        if old and name != wanted:
            self.warnings.append(kept(old, f"{next(iter(paths))}, for {scan.images[0]}"))
        return name

    def is_done(self, scan: PredictionInput) -> bool:
        """Whether all the scan's files exist. A mask that was corrected since still counts."""
        named = map(self._paths, self._names(scan.name))
        present = itertools.takewhile(lambda paths: any(map(os.path.lexists, paths)), named)
        with suppress(InputError):  # It fails again, and aloud, when it is predicted.
            return any(
                all(map(os.path.lexists, paths)) and _is_mask_of(next(iter(paths)), scan)
                for paths in present
            )
        return False

    def _paths(self, name: str) -> dict[Path, Kind]:
        return {self._folder / (name + ending): kind for ending, kind in self._endings.items()}

    def _names(self, wanted: str) -> Iterator[str]:
        for name in numbered(wanted):
            if name == wanted or self._reserved.is_free(self._paths(name)):
                yield name


def _is_mask_of(path: Path, scan: PredictionInput) -> bool:
    if mark := read_mark(path):
        return mark.kind in ("mask", "class") and place_and_content(scan.images)[1] in mark.origin
    return lies_on(path, read_scan(scan.images[0]))
