"""The segments that 3D Slicer lists in the header of a `.seg.nrrd`."""

import re
from dataclasses import dataclass
from pathlib import Path

from segtrain.io.itk import ItkSource
from segtrain.io.itk_header import ItkHeader, is_nrrd
from segtrain.io.scan import Scan, reading


@dataclass(frozen=True)
class SlicerSegment:
    name: str
    layer: int  # segments that overlap are in different layers, which are read as channels
    value: int


def slicer_segments(scan: Scan) -> list[SlicerSegment]:
    """Empty for any other file, or if another tool kept the header and merged the layers."""
    segments = _listed(scan.source.header) if isinstance(scan.source, ItkSource) else []
    return segments if all(0 <= s.layer < len(scan.volume.array) for s in segments) else []


def is_empty_segmentation(scan: Scan) -> bool:
    """NRRD cannot hold no voxels, so Slicer saves one, whose position means nothing."""
    is_slicers = isinstance(scan.source, ItkSource) and _is_slicers(scan.source.header)
    return is_slicers and scan.volume.grid.shape == (1, 1, 1) and not scan.volume.array.any()


def is_slicer_file(path: Path) -> bool:
    """Told from the header alone."""
    with reading(path):
        return is_nrrd(path) and path.is_file() and _is_slicers(ItkHeader.read(path))


def _is_slicers(header: ItkHeader) -> bool:
    return any(re.match(r"segment(ation|\d+)_", key) for key in header.custom)


def _listed(header: ItkHeader) -> list[SlicerSegment]:
    texts, segments = header.custom, []
    for key, name in texts.items():
        if match := re.fullmatch(r"segment(\d+)_name", key):
            prefix = f"segment{match[1]}_"
            # Before version 4.11, each segment had a layer of ones to itself.
            own_layer = 0 if prefix + "labelvalue" in texts else int(match[1])
            layer = header.number(texts, prefix + "layer", own_layer)
            value = header.number(texts, prefix + "labelvalue", 1)
            segments.append(SlicerSegment(name.strip() or f"Segment_{value}", layer, value))
    return [segment for segment in segments if segment.value > 0]
