"""The files that describe a whole output folder: volumes.csv, labels.txt and uncertainty.csv.

Both tables are rebuilt from the files in the folder. They therefore stay complete after a rerun
that skips scans, after an interrupted run, and when several jobs write to the same folder.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from segtrain.errors import InputError, join_truncated
from segtrain.events import OnEvent, WarningEvent
from segtrain.hashing import checksum, digest, file_chunks
from segtrain.inference.probabilities import Measure, Uncertainty
from segtrain.io import label_descriptions
from segtrain.io.nifti import read_description
from segtrain.outputs import (
    Tag,
    choose_path,
    deliver,
    is_own,
    move_all,
    must_keep,
    numbered,
    read_tag,
    staging_folder,
    write_table_to_tag,
    write_tag,
    write_text,
)
from segtrain.outputs.staging import FORMULA_STARTS
from segtrain.plan import LabelSchema

LABELS = "labels.txt"
VOLUMES_TABLE = "volumes.csv"
VOLUMES_COLUMNS = ("scan", "class", "volume_ml", "mask", "checksum")
TABLE = "uncertainty.csv"
UNCERTAINTY_COLUMNS = ("scan", "uncertainty", "least_certain_class", "measure")
UNCERTAINTY = ".uncertainty.nii.gz"
MAP_DESCRIPTION = re.compile(r"(entropy|disagreement) (\d\.\d+) (.*)", re.DOTALL)

Volumes = Mapping[str, float]  # millilitres, by class name


@dataclass(frozen=True)
class _VolumeRow:
    scan: str
    class_name: str
    volume_ml: float | str
    mask: str  # relative to the output folder
    checksum: str


@dataclass(frozen=True)
class FolderFiles:
    """Writes volumes.csv and labels.txt for one model's output folder.

    Attributes:
        folder: The output folder.
        labelling: The model's classes.
        endings: What follows a scan's name in the path of its mask, or of each class's mask.
        model: The digest that identifies this model in its masks' provenance tags.
    """

    folder: Path
    labelling: LabelSchema
    endings: Sequence[str]
    model: str

    def write_volumes(
        self,
        predicted: Mapping[str, Volumes],
        skipped: Sequence[str],
        measure: Callable[[str, Sequence[Path]], Volumes],
        on_event: OnEvent,
    ) -> list[Path]:
        """Write volumes.csv, and return the masks that it lists.

        Each row holds its mask's checksum. An existing row is reused while its mask is unchanged,
        and any other mask, such as one that was corrected by hand, is measured again.

        `predicted` has the masks that were just written, by scan name, and `skipped` names the
        scans whose masks already existed. `measure` takes a scan's name and each class's file.
        """
        rows: dict[str, list[_VolumeRow]] = {}
        files = {scan: self._files(scan) for scan in (*self._scans_of_this_model(), *skipped)}
        measurable = {scan for scan in files if self._may_be_from_this_model(files[scan][0])}
        for scan, existing in self._existing_rows().items():
            paths = [self.folder / row.mask for row in existing]
            if [row.checksum for row in existing] == _checksums(paths):
                rows[scan] = existing
            elif all(path.is_file() for path in paths):
                files[scan] = paths
                has_same_classes = tuple(row.class_name for row in existing) == self.labelling.names
                tag = read_tag(paths[0])
                if has_same_classes or (tag and tag.model == self.model):
                    measurable.add(scan)
                else:
                    measurable.discard(scan)
        for scan, volumes in predicted.items():
            rows[scan] = self._rows(scan, self._files(scan), volumes)
        for scan in measurable - rows.keys():
            with suppress(InputError):
                rows[scan] = self._rows(scan, files[scan], measure(scan, files[scan]))
        left_out = sorted(files.keys() - rows.keys())
        if left_out:
            warning = (
                f"{VOLUMES_TABLE} leaves out {join_truncated(left_out, 5)}, whose masks cannot be "
                "measured with this model and these scans."
            )
            on_event(WarningEvent(warning))
        listed = [row for scan in sorted(rows) for row in rows[scan]]
        if listed:
            _write_table(
                self.folder / VOLUMES_TABLE, VOLUMES_COLUMNS, map(astuple, listed), on_event
            )
        return [self.folder / mask for mask in {row.mask for row in listed}]

    def write_labels(self, masks: Sequence[Path], on_event: OnEvent) -> None:
        """Write labels.txt. Keep another model's version if any of `masks` may still need it."""
        text = label_descriptions(self.labelling)
        tag = _tag_for(text)
        replaceable = Tag("extra") if all(map(self._may_be_from_this_model, masks)) else tag
        candidates = (self.folder / f"{stem}.txt" for stem in numbered(Path(LABELS).stem))
        chosen = choose_path(
            candidates, lambda path: [path] if must_keep(path, replaceable) else [], on_event
        )
        with staging_folder(self.folder) as stage:
            write_text(stage / LABELS, text)
            write_tag(stage / LABELS, tag)
            move_all({chosen: stage / LABELS})

    def _files(self, scan: str) -> list[Path]:
        """Return the file that holds each class. It is the same file unless classes overlap."""
        paths = [self.folder / (scan + ending) for ending in self.endings]
        return paths * len(self.labelling.classes) if len(paths) == 1 else paths

    def _rows(self, scan: str, files: Sequence[Path], volumes: Volumes) -> list[_VolumeRow]:
        return [
            _VolumeRow(scan, name, volumes[name], file.relative_to(self.folder).as_posix(), crc)
            for name, file, crc in zip(self.labelling.names, files, _checksums(files), strict=True)
        ]

    def _may_be_from_this_model(self, mask: Path) -> bool:
        tag = read_tag(mask)  # A mask loses its tag when a viewer saves it.
        return tag is None or tag.model == self.model

    def _scans_of_this_model(self) -> Iterator[str]:
        ending = self.endings[0]
        for scan, path in _files_ending_in(self.folder, ending):
            tag = read_tag(path)
            is_other_format = ending == ".nrrd" and path.name.endswith(".seg.nrrd")
            if tag and tag.kind != "extra" and tag.model == self.model and not is_other_format:
                yield scan

    def _existing_rows(self) -> dict[str, list[_VolumeRow]]:
        """Read the rows by scan name. An edited table is trusted for its paths, not its volumes."""
        rows: dict[str, list[_VolumeRow]] = {}
        tag = _tag_for(VOLUMES_TABLE)
        for stem in numbered(Path(VOLUMES_TABLE).stem):
            path = self.folder / f"{stem}.csv"
            if not path.exists():
                break
            is_unedited = is_own(path, tag.kind, tag.origin)
            table: dict[str, list[_VolumeRow]] = {}
            with (
                suppress(OSError, KeyError, csv.Error),
                path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
            ):
                for cells in csv.DictReader(file, restval=""):
                    row = _VolumeRow(*(_unquoted(cells[column]) for column in VOLUMES_COLUMNS))
                    row = row if is_unedited else replace(row, checksum="edited")
                    table.setdefault(row.scan, []).append(row)
            rows |= table
            if is_unedited:  # Each run replaces the first unedited table, so this is the latest.
                break
        return rows


def _unquoted(cell: str) -> str:
    """Remove the quote that stops a spreadsheet from evaluating a cell as a formula."""
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip().startswith(FORMULA_STARTS) else cell


def _checksums(files: Sequence[Path]) -> list[str]:
    """Return each file's checksum, or an empty string if it cannot be read."""
    by_file = {}
    for file in set(files):
        with suppress(OSError, ValueError):
            by_file[file] = f"{checksum(file_chunks([file])):08x}"
    return [by_file.get(file, "") for file in files]


def map_description(uncertainty: Uncertainty, measure: Measure, names: Sequence[str]) -> str:
    """Return the text for an uncertainty map's header, which holds its row of uncertainty.csv.

    The class name comes last, because the header may truncate the text.
    """
    worst = uncertainty.by_class.index(max(uncertainty.by_class))
    return f"{measure} {uncertainty.score:.6f} {names[worst]}"


def write_uncertainty_table(folder: Path, on_event: OnEvent) -> Path | None:
    """List the folder's uncertainty maps, least certain first, and return the table's path.

    If there are no maps, remove the table and return None.
    """
    rows = []
    for scan, path in _files_ending_in(folder, UNCERTAINTY):
        with suppress(InputError):  # An unreadable file is not one of the maps.
            match = MAP_DESCRIPTION.fullmatch(read_description(path))
            if match:
                measure, score, class_name = match.groups()
                rows.append((scan, float(score), class_name, measure))
    table, tag = folder / TABLE, _tag_for(TABLE)
    if rows:
        rows.sort(key=lambda row: (-row[1], row[0]))
        return _write_table(table, UNCERTAINTY_COLUMNS, rows, on_event)
    if is_own(table, tag.kind, tag.origin):
        move_all({}, [table])
    return None


def _files_ending_in(folder: Path, ending: str) -> Iterator[tuple[str, Path]]:
    """Yield each such file with its scan's name. Hidden paths are unfinished, and are skipped."""
    for path in folder.rglob(f"*{Path(ending).suffix}"):
        name = path.relative_to(folder).as_posix()
        if name.endswith(ending) and not any(part.startswith(".") for part in name.split("/")):
            yield name.removesuffix(ending), path


def _write_table(
    path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]], on_event: OnEvent
) -> Path:
    """Write a table, under a numbered name if the file at `path` must be kept. Return its path."""
    with staging_folder(path.parent) as stage:
        staged = stage / path.name
        write_table_to_tag(staged, columns, rows)
        return deliver([staged], stage, path, ".csv", _tag_for(path.name), on_event)[0]


def _tag_for(identity: str) -> Tag:
    return Tag("extra", frozenset([digest(identity)]))
