"""Which scan a mask was made from, and whether a person has had a part in it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from segtrain.errors import InputError
from segtrain.hashing import checksum, digest, file_chunks
from segtrain.io.dicom.source import DicomSource
from segtrain.io.finding import scan_files
from segtrain.io.formats import read_scan, volume_format
from segtrain.io.mask_files import holds_labels
from segtrain.io.names import split_selector
from segtrain.io.scan import Scan, reading
from segtrain.outputs import Origin, is_own, read_tag
from segtrain.outputs.user_state import private_digest


def origin_of(paths: Iterable[Path]) -> Origin:
    """Scans are the same if they lie in the same place, or have the same content."""
    return frozenset(place_and_content(paths))


def place_and_content(paths: Iterable[Path]) -> tuple[str, str]:
    """A mask may replace another of the same place, but is up to date only for the same content."""
    places, contents = zip(*map(_place_and_content, paths), strict=True)
    return private_digest(*sorted(places)), digest(*sorted(contents))


def _place_and_content(path: Path) -> tuple[str, str]:
    base, selector = split_selector(path)
    place, files = digest(os.path.realpath(base), selector), scan_files(path)
    with reading(path):
        if not volume_format(path):
            from segtrain.io.dicom.datasets import read_instances
            from segtrain.io.dicom.series_selection import choose_series

            instances = choose_series(base, selector) if selector else read_instances(files)
            images = [each for each in instances if each.kind == "image"]
            if images:
                first = images[0]
                # A drive or an inbox holds one patient after another. A series arrives in parts.
                place = digest(place, first.series_uid, first.header.get("PatientID"))
                count = sum(each.series_uid == first.series_uid for each in images)
                return place, digest(checksum(file_chunks([first.path])), count)
        return place, digest(checksum(file_chunks(files)))


def is_draft(mask: Path) -> bool:
    """Whether segtrain predicted the mask, and nobody has changed it. It may be converted."""
    with suppress(InputError):  # Reading the mask reports this later.
        files = scan_files(mask)
        if len(files) > 1 and any(map(_is_draft_file, files)):
            from segtrain.io.dicom.series_selection import find_annotations

            files = [each.path for each in find_annotations(files, split_selector(mask)[1])]
        return bool(files) and all(map(_is_draft_file, files))
    return False


def _is_draft_file(path: Path) -> bool:
    tag = read_tag(path)
    if tag is None or not (tag.model or tag.kind in ("mask", "class", "validate")):
        return False
    return is_own(path, tag.kind)


def lies_on(path: Path, scan: Scan) -> bool:
    """Whether any program's file is a mask on this scan's own grid, or refers to its slices."""
    with suppress(InputError):
        if path.suffix == ".dcm":
            slices = scan.source.slices if isinstance(scan.source, DicomSource) else ()
            return bool(_referenced_images(path) & {each.instance_uid for each in slices})
        mask = read_scan(path)
        return holds_labels(mask) and mask.volume.reordered_like(scan.volume.grid) is not None
    return False


def _referenced_images(path: Path) -> set[str]:
    """The UIDs of the images that a SEG or an RTSTRUCT refers to."""
    from segtrain.io.dicom.datasets import items, parsing, read_dataset, text

    dataset = read_dataset(path)
    with parsing(path):
        images = items(dataset, "ReferencedSeriesSequence", "ReferencedInstanceSequence") + items(
            dataset,
            "ReferencedFrameOfReferenceSequence",
            "RTReferencedStudySequence",
            "RTReferencedSeriesSequence",
            "ContourImageSequence",
        )
        return {text(image, "ReferencedSOPInstanceUID") for image in images}
