"""The contract that every row of the table of formats must meet."""

from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from segtrain import io
from segtrain.commands.convert import convert
from segtrain.geometry import Grid, Volume
from segtrain.io.formats import FORMATS, VOLUME_FORMATS
from segtrain.outputs import Tag, is_own, read_tag, write_tag
from tests.io.builders import AFFINE, exclusive_labels, ramp, save_series

GRID = Grid((5, 6, 4), AFFINE)
CODES = (ramp() % 3).astype(np.uint8)
VOLUME_SUFFIXES = [suffix for format in VOLUME_FORMATS.values() for suffix in format.written]
TAG = Tag("mask", frozenset(["0" * 16, "f" * 16]), "a" * 16)


def test_the_command_line_offers_every_format():
    assert get_args(io.MaskFormat) == tuple(FORMATS)


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
def test_a_converted_scan_is_found_and_read_back(tmp_path, suffix):
    source, output = tmp_path / "a.nii", tmp_path / "out" / f"b{suffix}"
    io.write_image(source, Volume(ramp(), GRID))
    assert convert(source, output) == [output]
    assert io.find_scans(output.parent) == io.scan_files(output) == [output]
    assert io.scan_stem(output) == "b"
    assert is_own(output, "convert")
    volume = io.read_scan(output).volume
    assert_array_equal(volume.array, ramp()[None], strict=True)
    assert_allclose(volume.grid.affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize("format", FORMATS)
def test_a_tagged_mask_is_read_back_and_an_edit_is_detected(tmp_path, format):
    save_series(tmp_path / "series", ramp())
    scan = io.read_scan(tmp_path / "series")
    path = tmp_path / f"mask{io.SUFFIXES[format]}"
    labels = exclusive_labels(CODES, scan.volume.grid, 2)
    io.write_mask(path, labels, [("a", 1), ("b", 7)], scan.source, format)
    write_tag(path, TAG)
    assert read_tag(path) == TAG
    assert is_own(path, "mask", TAG.origin)

    assert io.is_mask(path)
    mask = io.read_mask(path, scan.volume.grid, scan.source)
    if mask.values:
        assert_array_equal(mask.values.array, np.array([0, 1, 7])[CODES])
    else:
        assert_array_equal([segment.fill() for segment in mask.segments], [CODES == 1, CODES == 2])

    path.write_bytes(path.read_bytes() + b"\0")
    assert not is_own(path, "mask", TAG.origin)
