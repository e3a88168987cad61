"""RTSTRUCT and SEG files as other programs write them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from segtrain.errors import InputError
from segtrain.io import ScanSource, read_mask, read_scan
from tests.io.builders import (
    SERIES_UID,
    item,
    ramp,
    rectangle,
    rtstruct,
    save,
    save_series,
    seg,
    to_lps,
)

SHAPE = (64, 60, 4)
I, J, K = np.indices(SHAPE)  # noqa: E741


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return read_scan(save_series(tmp_path_factory.mktemp("ct"), ramp(SHAPE)))


@pytest.fixture
def read(tmp_path, scan):
    def read(dataset, source=scan.source):
        return read_mask(save(dataset, tmp_path / "m"), scan.volume.grid, source)

    return read


def square(start, stop, k=1):
    return (start <= I) & (stop > I) & (start <= J) & (stop > J) & (k == K)


def edges(start, stop, k=1):
    return rectangle((start, stop), (start, stop), k)


def through(*centres, k=1):
    return to_lps([(i, j, k) for i, j in centres])


def typed(contours, kind):
    dataset = rtstruct({"a": contours})
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        contour.ContourGeometricType = kind
    return dataset


@pytest.mark.parametrize("rounding_mm", [0, 0.02])
def test_points_on_the_path_are_in_the_roi(read, rounding_mm):
    box = through((2, 4), (4, 4), (4, 8), (2, 8))
    diamond = through((10, 4), (14, 8), (10, 12), (6, 8), k=2)
    contours = [box, diamond, through((20, 20)), through((30, 4), (34, 8))]
    noise = [rounding_mm * np.cos(np.arange(c.size)).reshape(c.shape) for c in contours]
    mask = read(rtstruct({"a": [c + n * [1, 1, 0] for c, n in zip(contours, noise, strict=True)]}))
    expected = (abs(I - 10) + abs(J - 8) <= 4) & (K == 2)
    expected[2:5, 4:9, 1] = expected[20, 20, 1] = expected[range(30, 35), range(4, 9), 1] = True
    assert_array_equal(mask.segments[0].fill(), expected)


def test_a_wall_of_one_voxel_traced_through_its_centres_keeps_its_hole(read):
    outer = through((1, 1), (1, 58), (58, 58), (58, 1))
    inner = through((1, 2), (2, 1), (57, 1), (58, 2), (58, 57), (57, 58), (2, 58), (1, 57))
    filled = read(rtstruct({"a": [outer, inner]})).segments[0].fill()
    assert_array_equal(filled, square(1, 59) & ~square(2, 58))


@pytest.mark.parametrize(
    ("contours", "expected"),
    [
        ([edges(2, 6), edges(2, 6)[::-1]], square(2, 6)),
        ([edges(2, 8), edges(5, 11)], square(2, 8) | square(5, 11)),
        ([edges(2, 50), edges(3, 51)], square(2, 50) | square(3, 51)),
        ([edges(4, 6), edges(2, 9)] * 2, square(2, 9) & ~square(4, 6)),
        (
            [edges(2, 20), edges(4, 9), edges(7, 14), edges(10, 12)],
            square(2, 20) & ~square(4, 9) & ~square(7, 14) | square(10, 12),
        ),
        (
            [edges(2, 50), rectangle((1, 40), (9, 40), 1)],
            square(2, 50) ^ ((I >= 1) & (I < 40) & (J >= 9) & (J < 40) & (K == 1)),
        ),
    ],
    ids=["repeated", "crossing", "redrawn", "hole repeated", "holes cross", "hole strays"],
)
def test_only_a_contour_within_another_is_a_hole(read, contours, expected):
    filled = read(rtstruct({"a": contours})).segments[0].fill()
    assert_array_equal(filled[2:], expected[2:])
    assert not filled[:2].any()


def test_xor_contours_cancel_where_they_cross(read):
    [segment] = read(typed([edges(2, 8), edges(5, 11)], "CLOSEDPLANAR_XOR")).segments
    assert_array_equal(segment.fill(), square(2, 8) ^ square(5, 11))


def test_an_open_contour_that_returns_to_its_start_is_closed(read):
    mask = read(typed([edges(2, 8)[[0, 1, 2, 3, 0]]], "OPEN_PLANAR"))
    assert_array_equal(mask.segments[0].fill(), square(2, 8))
    assert mask.warnings == ()


@pytest.mark.parametrize(
    ("dataset", "warning"),
    [
        (typed([edges(2, 8)], "OPEN_PLANAR"), "no contour that encloses an area"),
        (rtstruct({"a": [edges(2.7, 3.3)]}), "no voxel centre"),
    ],
)
def test_an_annotated_roi_that_comes_out_empty_gives_a_warning(read, dataset, warning):
    mask = read(dataset)
    assert not mask.segments[0].fill().any()
    assert warning in mask.warnings[0]


def in_two_frames(k):
    dataset = rtstruct({"ours": [edges(2, 6)], "theirs": [edges(8, 12, k)]}, series_uid=SERIES_UID)
    dataset.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = "1.8"
    dataset.ReferencedFrameOfReferenceSequence.append(item(FrameOfReferenceUID="1.8"))
    return dataset


def test_an_roi_of_another_frame_that_lies_on_the_slices_is_named(read):
    mask = read(in_two_frames(2))
    assert_array_equal([s.fill() for s in mask.segments], [square(2, 6), square(8, 12, 2)])
    [warning] = mask.warnings
    assert "ROIs theirs: The mask is in another frame of reference" in warning
    assert "more than one frame of reference" in read(in_two_frames(2), ScanSource()).warnings[0]


def test_of_several_frames_an_image_that_names_none_takes_only_those_on_its_slices(read):
    ours, theirs = read(in_two_frames(2.3), ScanSource()).segments
    assert_array_equal(ours.fill(), square(2, 6))
    with pytest.raises(InputError, match="several frames of reference"):
        theirs.fill()


def test_an_roi_of_another_frame_is_refused_only_if_it_is_wanted(read):
    mask = read(in_two_frames(2.3))
    assert_array_equal(mask.segments[0].fill(), square(2, 6))
    assert mask.warnings == mask.notes == ()
    with pytest.raises(InputError, match=r"theirs: .*another frame of reference"):
        mask.segments[1].fill()


def seg_of_bytes(kind, values, names, **attributes):
    frames = [(1, to_lps((0, 0, k)), plane) for k, plane in enumerate(values.T)]
    return seg(
        "a",
        frames,
        SegmentationType=kind,
        SegmentSequence=[item(SegmentNumber=n, SegmentLabel=name) for n, name in names.items()],
        PixelData=values.T.astype(np.uint8).tobytes(),
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        MaximumFractionalValue=255,
        **attributes,
    )


@pytest.mark.parametrize(
    ("levels", "inside", "warned"),
    [((1, 1), (1, 2), 0), ((9, 9), (1, 2), 1), ((1, 200), (2,), 0), ((20, 90), (), 1)],
)
def test_a_fractional_seg_that_is_a_plain_mask(read, levels, inside, warned):
    values = levels[0] * square(2, 6, 1) + levels[1] * square(2, 6, 2)
    mask = read(seg_of_bytes("FRACTIONAL", values, {1: "a"}))
    assert_array_equal(mask.segments[0].fill(), (values > 0) & np.isin(K, inside))
    assert len(mask.warnings) == warned


@pytest.mark.parametrize(
    ("names", "padding", "kept", "warned"),
    [
        ({0: "liver", 1: "tumour", 255: "Other"}, 255, [0, 1], 0),
        ({0: "liver", 1: "tumour"}, 255, [0, 1], 0),
        ({0: "liver", 1: "tumour", 255: "Background"}, None, [0, 1], 0),
        ({0: "Background", 1: "tumour", 255: "rest"}, None, [1, 255], 0),
        ({1: "tumour", 255: "background"}, 0, [1, 255], 0),
        ({0: "Unlabelled", 1: "tumour", 255: "rest"}, None, [1, 255], 1),
        ({0: "liver", 1: "tumour", 255: "rest"}, None, [0, 1, 255], 0),
    ],
)
def test_a_label_maps_background_is_the_one_that_it_names(read, names, padding, kept, warned):
    values = np.select([square(2, 6), square(8, 13)], [0, 1], 255)
    dataset = seg_of_bytes("LABELMAP", values, names)
    if padding is not None:
        dataset.add_new("PixelPaddingValue", "US", padding)
    mask = read(dataset)
    assert [segment.name for segment in mask.segments] == [names[n] for n in kept]
    assert_array_equal([s.fill() for s in mask.segments], [values == n for n in kept])
    assert len(mask.warnings) == warned
