"""The files that `predict` writes for each scan: which they are, and which names they get."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from segtrain.data.discovery.prediction_inputs import PredictionInput, ReservedPaths
from segtrain.errors import InputError
from segtrain.events import Event, WarningEvent
from segtrain.inference.folder_files import UNCERTAINTY
from segtrain.io import SUFFIXES, MaskFormat, VolumeFormat, class_paths, mask_format, read_scan
from segtrain.io.origins import is_mask_on_scan, location_and_content_digests
from segtrain.outputs import (
    Kind,
    Origin,
    Tag,
    choose_path,
    is_own,
    move_all,
    must_keep,
    numbered,
    read_tag,
    write_tag,
)
from segtrain.outputs.user_state import record_input, recorded_input
from segtrain.plan import LabelSchema

PROBABILITIES, PREVIEW, VOLUMES = ".probabilities.nii.gz", ".png", ".volumes.csv"
EXTRAS = (PROBABILITIES, UNCERTAINTY, PREVIEW, VOLUMES)


@dataclass(frozen=True)
class Outputs:
    """The options of `predict` that select the files to write."""

    format: MaskFormat = "nifti"
    probabilities: bool = False
    uncertainty: bool = False
    preview: bool = False
    frames: bool = False

    def __post_init__(self) -> None:
        if self.frames and not isinstance(mask_format(self.format), VolumeFormat):
            raise InputError(
                f"--frames writes a 4D mask, which segtrain cannot write as {self.format.upper()}. "
                "Use the format nifti or nrrd."
            )

    def endings(self, labelling: LabelSchema) -> dict[str, Kind]:
        """Map the ending of each output path, such as `.nii.gz`, to its kind. Masks come first."""
        suffix = SUFFIXES[self.format]
        endings: dict[str, Kind] = {suffix: "mask"}
        has_one_label_per_voxel = isinstance(mask_format(self.format), VolumeFormat)
        if labelling.arrangement == "overlapping" and has_one_label_per_voxel:
            paths = class_paths(Path(f"scan{suffix}"), labelling.names)
            endings = {f"/{path.name}": "class" for path in paths}
        extras = {
            PROBABILITIES: self.probabilities,
            UNCERTAINTY: self.uncertainty,
            PREVIEW: self.preview,
            VOLUMES: self.frames,
        }
        return endings | {ending: "extra" for ending, is_wanted in extras.items() if is_wanted}


class Destinations:
    """Moves each scan's files into the output folder, without overwriting a file that must be kept.

    A name is chosen only when the files are ready, because other jobs may write to the folder too.
    `endings` comes from `Outputs.endings`, and `extras` has the endings of all the files that can
    accompany a mask, requested or not. `model` is a digest of the models and their options.
    """

    def __init__(
        self,
        folder: Path,
        endings: Mapping[str, Kind],
        scans: Sequence[PredictionInput],
        model: str = "",
        extras: Sequence[str] = (),
    ) -> None:
        self._folder, self._endings, self._model = folder, endings, model
        self._unrequested = [ending for ending in extras if ending not in endings]
        self._scans = {scan.name: scan for scan in scans}
        self._reserved = ReservedPaths(image for scan in scans for image in scan.images)
        for scan in scans:
            self._reserved.add(self._paths(scan.name))
        # `deliver` runs in the writer's thread, so the main thread reports its warnings.
        self.warnings: deque[WarningEvent] = deque()

    def deliver(self, stage: Path, scan_name: str) -> str:
        """Move a scan's files from `stage` to the first usable name, and return that name."""
        scan = self._scans[scan_name]
        location, content = location_and_content_digests(scan.images)
        origin = frozenset([location, content])
        name_of_mask: dict[Path, str] = {}

        def candidates() -> Iterator[Path]:
            for name in self._candidate_names(scan_name):
                mask = next(iter(self._paths(name)))
                name_of_mask[mask] = name
                yield mask

        def files_to_keep(mask: Path) -> list[Path]:
            kinds = self._paths(name_of_mask[mask])
            for path in self._unrequested_paths(name_of_mask[mask]):
                if read_tag(path) or mask.exists():  # It would seem to belong to the new mask.
                    kinds[path] = "extra"
            return [path for path, kind in kinds.items() if must_keep(path, Tag(kind, origin))]

        def warn(event: Event) -> None:
            assert isinstance(event, WarningEvent)
            self.warnings.append(WarningEvent(f"{scan.images[0]}: {event.message}"))

        mask = choose_path(candidates(), files_to_keep, warn)
        name = name_of_mask[mask]
        files = {}
        for ending, kind in self._endings.items():
            staged = stage / (scan_name + ending)
            write_tag(staged, Tag(kind, origin, self._model))
            files[self._folder / (name + ending)] = staged
        outdated = [path for path in self._outdated(name, content, origin) if path not in files]
        move_all(files, outdated)
        record_input(mask, content)
        self._reserved.add(files)
        return name

    def existing_name(self, scan: PredictionInput) -> str | None:
        """Return the name under which all the scan's files exist, even if the mask was edited."""
        with suppress(InputError):  # Prediction reports this read error later.
            for name in self._candidate_names(scan.name):
                paths = self._paths(name)
                if not any(map(os.path.lexists, paths)):
                    break
                if all(map(os.path.lexists, paths)) and _is_mask_of(next(iter(paths)), scan):
                    return name
        return None

    def _outdated(self, name: str, content: str, origin: Origin) -> Iterator[Path]:
        """Yield the scan's unedited extras and class masks from another model or an older image."""
        kinds: dict[Path, Kind] = dict.fromkeys(self._unrequested_paths(name), "extra")
        suffix = next(iter(self._endings)).rpartition(".")[2]
        kinds |= dict.fromkeys((self._folder / name).glob(f"*.{suffix}"), "class")
        for path, kind in kinds.items():
            tag = read_tag(path)
            is_current = tag and tag.model == self._model and content in tag.origin
            if not is_current and is_own(path, kind, origin):
                yield path

    def _paths(self, name: str) -> dict[Path, Kind]:
        return {self._folder / (name + ending): kind for ending, kind in self._endings.items()}

    def _unrequested_paths(self, name: str) -> list[Path]:
        return [self._folder / (name + ending) for ending in self._unrequested]

    def _candidate_names(self, scan_name: str) -> Iterator[str]:
        """Yield the scan's name, and then its numbered variants that no other scan has reserved."""
        for name in numbered(scan_name):
            if name == scan_name or self._reserved.is_free(self._paths(name)):
                yield name


def _is_mask_of(path: Path, scan: PredictionInput) -> bool:
    """Return whether the mask was written for this scan as it is now."""
    _, content = location_and_content_digests(scan.images)
    tag = read_tag(path)
    if tag:
        return tag.kind in ("mask", "class") and content in tag.origin
    # A matching grid is not enough, since all scans that are registered to an atlas share one.
    refers_to_scan = path.suffix == ".dcm" or recorded_input(path) == content
    return refers_to_scan and is_mask_on_scan(path, read_scan(scan.images[0]))
