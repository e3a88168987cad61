"""What is kept of a DICOM series: where its slices really lie, and what identifies them."""

from dataclasses import dataclass

from segtrain.io.scan import Source


@dataclass(frozen=True, eq=False)
class DicomSource(Source):
    """The series that a scan was read from."""
