"""Scans and masks on disk. Only this package knows LPS or a file's axis order."""

from segtrain.io.finding import find_scans, is_annotation, is_mask, is_scan, scan_files
from segtrain.io.mask_files import holds_labels, read_mask
from segtrain.io.names import is_junk, scan_stem, split_selector
from segtrain.io.reading import read_scan
from segtrain.io.scan import Mask, Scan, ScanSource, Segment, is_invertible
from segtrain.io.writing import (
    SUFFIXES,
    MaskFormat,
    all_or_none,
    check_writable,
    class_paths,
    image_suffix,
    value_of_each_code,
    write_channels,
    write_image,
    write_mask,
)

__all__ = [
    "SUFFIXES",
    "Mask",
    "MaskFormat",
    "Scan",
    "ScanSource",
    "Segment",
    "all_or_none",
    "check_writable",
    "class_paths",
    "find_scans",
    "holds_labels",
    "image_suffix",
    "is_annotation",
    "is_invertible",
    "is_junk",
    "is_mask",
    "is_scan",
    "read_mask",
    "read_scan",
    "scan_files",
    "scan_stem",
    "split_selector",
    "value_of_each_code",
    "write_channels",
    "write_image",
    "write_mask",
]
