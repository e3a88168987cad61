"""Reading and writing scans and masks. Every grid that leaves this package is in RAS mm."""

from segtrain.io.formats import SUFFIXES, MaskFormat, VolumeFormat, mask_format
from segtrain.io.mask_files import align_labels, holds_labels, is_label_map, read_mask
from segtrain.io.names import is_junk, scan_stem, split_selector
from segtrain.io.nifti import write_channels
from segtrain.io.nrrd_segments import lists_segments
from segtrain.io.reading import find_scans, is_annotation, is_mask, is_scan, read_scan, scan_files
from segtrain.io.scan import Mask, Scan, ScanSource, Segment, is_invertible
from segtrain.io.writing import (
    check_writable,
    class_paths,
    image_format,
    label_descriptions,
    label_warnings,
    save_labels,
    shear_warnings,
    value_of_each_code,
    write_image,
    write_mask,
    write_named_mask,
)
