"""The files that describe all the masks in `predict`'s folder: volumes.csv and labels.txt.

Each row of the table names its mask's file and that file's checksum. A row is reused while the file
is unchanged, and any other mask is counted again. So the table is whole after a rerun that skips
scans, after a correction, after a kill, and when several jobs share the folder.

uncertainty.csv: every scan that has a map in the output folder, least certain first.

A map's header holds its scan's row. The table is made from those alone, so it is whole after a
rerun that skips scans, after a kill, and when several jobs share the folder.
"""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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

VOLUMES, LABELS = "volumes.csv", "labels.txt"
COLUMNS = ("scan", "class", "volume_ml", "mask", "checksum")
TABLE_TAG = Tag("extra", frozenset([digest(VOLUMES)]))

Volumes = Mapping[str, float]  # millilitres, by class

UNCERTAINTY, TABLE = ".uncertainty.nii.gz", "uncertainty.csv"
UNCERTAINTY_COLUMNS = ("scan", "uncertainty", "least_certain_class", "measure")
DESCRIPTION = re.compile(r"(entropy|disagreement) (\d\.\d+) (.*)", re.DOTALL)


@dataclass(frozen=True)
class _Row:
    scan: str
    name: str
    volume_ml: float | str
    mask: str  # below the folder
    checksum: str


@dataclass(frozen=True)
class FolderFiles:
    """Describes a folder for one model.

    Attributes:
        folder: The output folder.
        labelling: The model's classes.
        endings: What follows a scan's name in its mask's file, or in that of each class.
        model: The digest in the tags of this model's masks.
    """

    folder: Path
    labelling: LabelSchema
    endings: Sequence[str]
    model: str

    def write_volumes(
        self,
        predicted: Mapping[str, Volumes],
        skipped: Sequence[str],
        count: Callable[[str, Sequence[Path]], Volumes],
        on_event: OnEvent,
    ) -> list[Path]:
        """Write the table, and return the masks that it lists.

        Args:
            predicted: By scan, the volumes of the masks that were just written.
            skipped: The scans whose masks were there already.
            count: Measures a scan's mask, given the file of each class.
            on_event: Hears of masks that cannot be measured.
        """
        rows: dict[str, list[_Row]] = {}
        files = {scan: self._files(scan) for scan in (*self._own_scans(), *skipped)}
        countable = {scan for scan in files if self._is_of_model(files[scan][0])}
        for scan, earlier in self._earlier_rows().items():
            paths = [self.folder / row.mask for row in earlier]
            if [row.checksum for row in earlier] == _checksums(paths):
                rows[scan] = earlier
            elif all(path.is_file() for path in paths):
                files[scan] = paths
                countable.discard(scan)
                has_classes = tuple(row.name for row in earlier) == self.labelling.names
                tag = read_tag(paths[0])
                if has_classes or (tag and tag.model == self.model):
                    countable.add(scan)
        rows |= {scan: self._rows(scan, self._files(scan), ml) for scan, ml in predicted.items()}
        for scan in countable - rows.keys():
            with suppress(InputError):
                rows[scan] = self._rows(scan, files[scan], count(scan, files[scan]))
        left_out = sorted(files.keys() - rows.keys())
        if left_out:
            found = f"{VOLUMES} leaves out {join_truncated(left_out, 5)}"
            why = "whose masks cannot be measured with this model and these scans"
            on_event(WarningEvent(f"{found}, {why}."))
        listed = [row for scan in sorted(rows) for row in rows[scan]]
        if listed:
            with staging_folder(self.folder) as stage:
                write_table_to_tag(stage / VOLUMES, COLUMNS, map(astuple, listed))
                deliver(
                    [stage / VOLUMES], stage, self.folder / VOLUMES, ".csv", TABLE_TAG, on_event
                )
        return [self.folder / mask for mask in {row.mask for row in listed}]

    def write_labels(self, masks: Sequence[Path], on_event: OnEvent) -> None:
        """Descriptions of other classes stay while any of the `masks` may need them."""
        text = label_descriptions(self.labelling)
        tag = Tag("extra", frozenset([digest(text)]))
        replaced = Tag("extra") if all(map(self._is_of_model, masks)) else tag
        places = (self.folder / f"{stem}.txt" for stem in numbered(Path(LABELS).stem))
        path = choose_path(places, lambda own: [own] if must_keep(own, replaced) else [], on_event)
        with staging_folder(self.folder) as stage:
            write_text(stage / LABELS, text)
            write_tag(stage / LABELS, tag)
            move_all({path: stage / LABELS})

    def _files(self, scan: str) -> list[Path]:
        """The file that holds each class."""
        paths = [self.folder / (scan + ending) for ending in self.endings]
        return paths * len(self.labelling.classes) if len(paths) == 1 else paths

    def _rows(self, scan: str, files: Sequence[Path], volumes: Volumes) -> list[_Row]:
        return [
            _Row(scan, name, volumes[name], file.relative_to(self.folder).as_posix(), own)
            for name, file, own in zip(self.labelling.names, files, _checksums(files), strict=True)
        ]

    def _is_of_model(self, mask: Path) -> bool:
        """A viewer that saves a mask drops its tag."""
        tag = read_tag(mask)
        return tag is None or tag.model == self.model

    def _own_scans(self) -> Iterator[str]:
        ending = self.endings[0]
        for path in self.folder.rglob(f"*{Path(ending).suffix}"):
            name = path.relative_to(self.folder).as_posix()
            is_unfinished = any(part.startswith(".") for part in name.split("/"))
            tag = read_tag(path) if name.endswith(ending) and not is_unfinished else None
            is_other_format = ending == ".nrrd" and name.endswith(".seg.nrrd")
            if tag and tag.kind != "extra" and tag.model == self.model and not is_other_format:
                yield name.removesuffix(ending)

    def _earlier_rows(self) -> dict[str, list[_Row]]:
        """By scan. An edited table still says which masks there are, but not their volumes."""
        rows: dict[str, list[_Row]] = {}
        for stem in numbered(Path(VOLUMES).stem):
            path, own = self.folder / f"{stem}.csv", dict[str, list[_Row]]()
            if not path.exists():
                break
            is_unchanged = is_own(path, TABLE_TAG.kind, TABLE_TAG.origin)
            with (
                suppress(OSError, KeyError, csv.Error),
                path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
            ):
                for cells in csv.DictReader(file, restval=""):
                    row = _Row(*(_unquoted(cells[column]) for column in COLUMNS))
                    row = row if is_unchanged else replace(row, checksum="edited")
                    own.setdefault(row.scan, []).append(row)
            rows |= own
            if is_unchanged:  # It is the one that each run replaces.
                break
        return rows


def _unquoted(cell: str) -> str:
    """Without the quote that keeps a spreadsheet from running it."""
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip().startswith(FORMULA_STARTS) else cell


def _checksums(files: Sequence[Path]) -> list[str]:
    """Empty for a file that has gone."""
    found = {}
    for file in set(files):
        with suppress(OSError, ValueError):
            found[file] = f"{checksum(file_chunks([file])):08x}"
    return [found.get(file, "") for file in files]


def describe(uncertainty: Uncertainty, measure: Measure, names: Sequence[str]) -> str:
    """A map's description. The class's name comes last, as the header may cut it short."""
    worst = uncertainty.by_class.index(max(uncertainty.by_class))
    return f"{measure} {uncertainty.score:.6f} {names[worst]}"


def write_uncertainty_table(folder: Path, on_event: OnEvent) -> Path | None:
    """The table's path, if there are any maps."""
    rows = []
    for path in folder.rglob(f"*{UNCERTAINTY}"):
        name = path.relative_to(folder).as_posix().removesuffix(UNCERTAINTY)
        is_unfinished = any(part.startswith(".") for part in name.split("/"))
        with suppress(InputError):  # Then it is no map.
            if not is_unfinished and (found := DESCRIPTION.fullmatch(read_description(path))):
                rows.append((name, float(found[2]), found[3], found[1]))
    table, tag = folder / TABLE, Tag("extra", frozenset([digest(TABLE)]))
    if not rows:
        move_all({}, [table] if is_own(table, tag.kind, tag.origin) else [])
        return None
    with staging_folder(folder) as stage:
        write_table_to_tag(
            stage / TABLE, UNCERTAINTY_COLUMNS, sorted(rows, key=lambda row: (-row[1], row[0]))
        )
        [path] = deliver([stage / TABLE], stage, table, ".csv", tag, on_event)
    return path
