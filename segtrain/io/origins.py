"""The provenance of a mask: which scan it was made from, and whether anyone has edited it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from segtrain.errors import InputError
from segtrain.hashing import checksum, digest, file_chunks
from segtrain.io.dicom.source import DicomSource
from segtrain.io.mask_files import holds_labels
from segtrain.io.names import split_selector
from segtrain.io.reading import read_scan, scan_files, volume_format
from segtrain.io.scan import Scan, reading
from segtrain.outputs import is_own, read_tag
from segtrain.outputs.user_state import private_digest


def location_and_content_digests(paths: Iterable[Path]) -> tuple[str, str]:
    """Return a digest of the scans' locations, and a digest of their contents.

    A new mask may replace an old one if either digest matches. The old mask is up to date only if
    the content matches.
    """
    places, contents = zip(*map(_location_and_content_digests, paths), strict=True)
    return private_digest(*sorted(places)), digest(*sorted(contents))


def _location_and_content_digests(path: Path) -> tuple[str, str]:
    base, selector = split_selector(path)
    place = digest(os.path.realpath(base), selector)
    files = scan_files(path)
    with reading(path):
        if not volume_format(path):
            from segtrain.io.dicom.datasets import read_instances
            from segtrain.io.dicom.series_selection import choose_series

            instances = choose_series(base, selector) if selector else read_instances(files)
            images = [instance for instance in instances if instance.kind == "image"]
            if images:
                first = images[0]
                # One folder, such as an inbox, may hold a different patient each time. The image
                # count is part of the content because a series may still be arriving.
                place = digest(place, first.series_uid, first.header.get("PatientID"))
                count = sum(image.series_uid == first.series_uid for image in images)
                return place, digest(checksum(file_chunks([first.path])), count)
        return place, digest(checksum(file_chunks(files)))


def is_draft(mask: Path) -> bool:
    """Whether the mask is an unedited segtrain prediction, or a conversion of one."""
    with suppress(InputError):  # The error is reported later, when the mask is read.
        files = scan_files(mask)
        if len(files) > 1 and any(map(_is_draft_file, files)):
            from segtrain.io.dicom.series_selection import find_annotations

            files = [
                annotation.path for annotation in find_annotations(files, split_selector(mask)[1])
            ]
        return bool(files) and all(map(_is_draft_file, files))
    return False


def _is_draft_file(path: Path) -> bool:
    tag = read_tag(path)
    if tag is None or not (tag.model or tag.kind in ("mask", "class", "validate")):
        return False
    return is_own(path, tag.kind)


def is_mask_on_scan(path: Path, scan: Scan) -> bool:
    """Whether a file from any program is a mask on this scan's grid, or refers to its slices."""
    with suppress(InputError):
        if path.suffix == ".dcm":
            slices = scan.source.slices if isinstance(scan.source, DicomSource) else ()
            return bool(_referenced_images(path) & {image.instance_uid for image in slices})
        mask = read_scan(path)
        return holds_labels(mask) and mask.volume.reordered_like(scan.volume.grid) is not None
    return False


def _referenced_images(path: Path) -> set[str]:
    """Return the UIDs of the images that a SEG or an RTSTRUCT refers to."""
    from segtrain.io.dicom.datasets import items, parsing, read_dataset, text

    dataset = read_dataset(path)
    with parsing(path):
        in_seg = items(dataset, "ReferencedSeriesSequence", "ReferencedInstanceSequence")
        in_rtstruct = items(
            dataset,
            "ReferencedFrameOfReferenceSequence",
            "RTReferencedStudySequence",
            "RTReferencedSeriesSequence",
            "ContourImageSequence",
        )
        return {text(image, "ReferencedSOPInstanceUID") for image in in_seg + in_rtstruct}
