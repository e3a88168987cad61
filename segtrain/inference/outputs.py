"""The name that each scan's files take in `predict`'s output folder.

Which files `predict` writes for a scan, and those that it gathers slab by slab.
"""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from segtrain.data.discovery.prediction_inputs import PredictionInput, ReservedPaths
from segtrain.errors import InputError
from segtrain.events import Event, WarningEvent
from segtrain.geometry import Array
from segtrain.inference.decoding import Callbacks
from segtrain.inference.folder_files import UNCERTAINTY, describe
from segtrain.inference.probabilities import LEVELS, Measure, StoredSlabs, Tallies
from segtrain.inference.resampling import ScanBox
from segtrain.io import (
    SUFFIXES,
    MaskFormat,
    Scan,
    VolumeFormat,
    class_paths,
    mask_format,
    read_scan,
    write_channels,
)
from segtrain.io.origins import lies_on, place_and_content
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


class Destinations:
    """A name is settled only as its files arrive, since other jobs may write to the folder too.

    Args:
        folder: The output folder.
        endings: What follows the name in each of a scan's files, and its kind. Masks come first.
        scans: All that may be delivered.
        model: A digest of the models and their options.
        extras: The endings of all files that can lie beside a mask, asked for or not.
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
        self._unasked = [ending for ending in extras if ending not in endings]
        self._scans = {scan.name: scan for scan in scans}
        self._reserved = ReservedPaths(image for scan in scans for image in scan.images)
        for scan in scans:
            self._reserved.add(self._paths(scan.name))
        self.warnings: deque[WarningEvent] = deque()  # for the caller's thread to report

    def deliver(self, stage: Path, wanted: str) -> str:
        """Move a scan's files from `stage` to the first name at which nothing must be kept."""
        scan = self._scans[wanted]
        place, content = place_and_content(scan.images)
        origin = frozenset([place, content])
        names: dict[Path, str] = {}  # by the mask's path

        def candidates() -> Iterator[Path]:
            for name in self._names(wanted):
                mask = next(iter(self._paths(name)))
                names[mask] = name
                yield mask

        def to_keep(mask: Path) -> list[Path]:
            kinds = self._paths(names[mask])
            for path in self._unasked_extras(names[mask]):
                if read_tag(path) or mask.exists():  # It would pass for the new mask's.
                    kinds[path] = "extra"
            return [path for path, kind in kinds.items() if must_keep(path, Tag(kind, origin))]

        def warn(event: Event) -> None:
            assert isinstance(event, WarningEvent)
            self.warnings.append(WarningEvent(f"{scan.images[0]}: {event.message}"))

        mask = choose_path(candidates(), to_keep, warn)
        name, files = names[mask], {}
        for ending, kind in self._endings.items():
            write_tag(stage / (wanted + ending), Tag(kind, origin, self._model))
            files[self._folder / (name + ending)] = stage / (wanted + ending)
        move_all(
            files, [path for path in self._outdated(name, content, origin) if path not in files]
        )
        record_input(mask, content)
        self._reserved.add(files)
        return name

    def done_as(self, scan: PredictionInput) -> str | None:
        """The name at which all the scan's files exist. A mask that was corrected still counts."""
        with suppress(InputError):  # Prediction reports this read error later.
            for name in self._names(scan.name):
                paths = self._paths(name)
                if not any(map(os.path.lexists, paths)):
                    break
                if all(map(os.path.lexists, paths)) and _is_mask_of(next(iter(paths)), scan):
                    return name
        return None

    def _outdated(self, name: str, content: str, origin: Origin) -> Iterator[Path]:
        """The scan's unchanged maps and class files from another model or an earlier content."""
        kinds: dict[Path, Kind] = dict.fromkeys(self._unasked_extras(name), "extra")
        suffix = next(iter(self._endings)).rpartition(".")[2]
        kinds |= dict.fromkeys((self._folder / name).glob(f"*.{suffix}"), "class")
        for path, kind in kinds.items():
            tag = read_tag(path)
            is_current = tag and tag.model == self._model and content in tag.origin
            if not is_current and is_own(path, kind, origin):
                yield path

    def _unasked_extras(self, name: str) -> list[Path]:
        return [self._folder / (name + ending) for ending in self._unasked]

    def _paths(self, name: str) -> dict[Path, Kind]:
        return {self._folder / (name + ending): kind for ending, kind in self._endings.items()}

    def _names(self, wanted: str) -> Iterator[str]:
        for name in numbered(wanted):
            if name == wanted or self._reserved.is_free(self._paths(name)):
                yield name


def _is_mask_of(path: Path, scan: PredictionInput) -> bool:
    """A shared grid proves nothing: all scans that are registered to one atlas have it."""
    _, content = place_and_content(scan.images)
    tag = read_tag(path)
    if tag:
        return tag.kind in ("mask", "class") and content in tag.origin
    names_its_scan = path.suffix == ".dcm" or recorded_input(path) == content
    return names_its_scan and lies_on(path, read_scan(scan.images[0]))


@dataclass(frozen=True)
class Outputs:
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
        """What follows a scan's name in each of its files, and that file's kind. Masks first."""
        suffix = SUFFIXES[self.format]
        endings: dict[str, Kind] = {suffix: "mask"}
        if labelling.arrangement == "overlapping" and isinstance(
            mask_format(self.format), VolumeFormat
        ):
            paths = class_paths(Path(f"scan{suffix}"), labelling.names)
            endings = {f"/{path.name}": "class" for path in paths}
        extras = {
            PROBABILITIES: self.probabilities,
            UNCERTAINTY: self.uncertainty,
            PREVIEW: self.preview,
            VOLUMES: self.frames,
        }
        return endings | {ending: "extra" for ending, is_wanted in extras.items() if is_wanted}


class SoftOutputs:
    """A scan's probabilities and uncertainty, for each of its frames, waiting in one file."""

    def __init__(
        self, outputs: Outputs, image: Scan, names: Sequence[str], file: IO[bytes]
    ) -> None:
        self._outputs, self._names, self._file = outputs, names, file
        self._grid, self._source = image.volume.grid, image.source
        self._probabilities: list[StoredSlabs] = []
        self._maps: list[StoredSlabs] = []
        self._tallies: list[Tallies] = []

    def next_frame(self) -> Callbacks:
        self._probabilities.append(probabilities := StoredSlabs(self._file))
        self._maps.append(voxels := StoredSlabs(self._file))
        self._tallies.append(tallies := Tallies())

        def on_uncertainty(place: ScanBox, levels: Array, own_tallies: Array) -> None:
            voxels.add(place, levels)
            tallies.add(place, own_tallies)

        return Callbacks(
            probabilities.add if self._outputs.probabilities else None,
            on_uncertainty if self._outputs.uncertainty else None,
        )

    def write_probabilities(self, path: Path) -> None:
        classes = range(len(self._names))
        volumes = (frame.volume(n, self._grid) for n in classes for frame in self._probabilities)
        further_axes = (*self._time_axis(), len(classes))
        write_channels(path, volumes, further_axes, self._grid, self._source, 1 / LEVELS)

    def write_uncertainty(self, path: Path, measure: Measure) -> float:
        """Write the map, and return the score of the least certain frame."""
        worst = max((own.uncertainty() for own in self._tallies), key=lambda own: own.score)
        volumes = (frame.volume(0, self._grid) for frame in self._maps)
        description = describe(worst, measure, self._names)
        write_channels(
            path, volumes, self._time_axis(), self._grid, self._source, 1 / LEVELS, description
        )
        return worst.score

    def _time_axis(self) -> tuple[int, ...]:
        return (len(self._maps),) if len(self._maps) > 1 else ()
