"""Scans and masks on disk. Only this package knows LPS or a file's axis order."""

from segtrain.io.finding import find_scans, is_annotation, is_mask, is_scan, scan_files
from segtrain.io.formats import (
    SUFFIXES,
    DicomFormat,
    MaskFormat,
    VolumeFormat,
    check_writable,
    class_paths,
    image_format,
    label_descriptions,
    label_warnings,
    mask_format,
    read_scan,
    save_labels,
    value_of_each_code,
    write_image,
    write_mask,
    write_named_mask,
)
from segtrain.io.mask_files import align_labels, holds_labels, is_label_map, read_mask
from segtrain.io.names import is_junk, scan_stem, split_selector
from segtrain.io.nifti import shear_warnings, write_channels
from segtrain.io.nrrd_segments import lists_segments
from segtrain.io.scan import Mask, Scan, ScanSource, Segment, is_invertible
