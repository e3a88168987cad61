import numpy as np
import pytest
from numpy.testing import assert_array_equal

from segtrain.errors import InputError
from segtrain.geometry import Volume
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

SHAPE = (11, 9, 8)
NOISE = np.random.default_rng(0).random((2, *SHAPE)) < 0.4


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return read_scan(save_series(tmp_path_factory.mktemp("ct"), ramp(SHAPE)))


@pytest.fixture
def read(tmp_path, scan):
    return lambda dataset: read_mask(save(dataset, tmp_path / "m"), scan.volume.grid, scan.source)


def box(*index):
    mask = np.zeros(SHAPE, bool)
    mask[tuple(slice(*ends) for ends in index)] = True
    return mask


def frames_of(number, mask):
    return [(number, to_lps((0, 0, k)), plane) for k, plane in enumerate(mask.T) if plane.any()]


def test_contours_fill_even_odd_by_position(read):
    nested = [rectangle((n, 9 - n), (n, 9 - n), 2) for n in (1, 2, 4)]
    slivers = [to_lps([(1, 1, 5)]), to_lps([(1, 1, 5), (6, 6, 5)])]
    beyond = [rectangle((9, 40), (-5, 2), 7), rectangle((1, 4), (1, 4), 12)]
    mask = read(rtstruct({"GTV": nested + slivers + beyond, "empty": []}))
    expected = box((9, 11), (0, 2), (7, 8))
    for n in (1, 2, 4):
        expected ^= box((n, 9 - n), (n, 9 - n), (2, 3))
    assert [(s.name, s.number) for s in mask.segments] == [("GTV", 10), ("empty", 11)]
    assert_array_equal(mask.segments[0].fill(), expected)
    assert_array_equal(mask.segments[1].fill(), np.zeros(SHAPE))
    assert mask.warnings == mask.notes == ()


def test_a_slanted_edge_takes_the_voxel_centres_inside(read):
    triangle = to_lps([(-0.5, -0.5, 0), (7.9, -0.5, 0), (-0.5, 7.9, 0)])
    i, j, k = np.indices(SHAPE)
    assert_array_equal(
        read(rtstruct({"a": [triangle]})).segments[0].fill(), (i + j <= 7) & (k == 0)
    )


@pytest.mark.parametrize(
    ("heights", "slices"), [([1.2, 3.2, 5.2], (1, 7)), (np.arange(1.8, 4.4, 0.4), (2, 5))]
)
def test_contours_from_a_coarser_or_finer_scan_leave_no_gaps(read, heights, slices):
    mask = read(rtstruct({"a": [rectangle((2, 6), (1, 4), k) for k in heights]}))
    assert_array_equal(mask.segments[0].fill(), box((2, 6), (1, 4), slices))
    assert "resampled" in mask.notes[0]


def test_contours_across_the_slices_fill_a_sphere(read):
    normal, u, v = np.array([[1, 2, 2], [2, 1, -2], [2, -2, 1]]) / 3
    centre, radius_mm, angles = to_lps((5, 4, 4)), 2.6, np.linspace(0, 6.2, 60)
    circle = np.outer(np.cos(angles), u) + np.outer(np.sin(angles), v)
    contours = [
        centre + h * normal + np.sqrt(radius_mm**2 - h**2) * circle
        for h in np.arange(-2.5, 2.6, 0.2)
    ]
    filled = read(rtstruct({"a": contours})).segments[0].fill()
    distance = np.linalg.norm(to_lps(np.moveaxis(np.indices(SHAPE), 0, -1)) - centre, axis=-1)
    assert filled[distance < radius_mm - 0.25].all()
    assert not filled[distance > radius_mm + 0.25].any()


def test_contours_on_an_image_stored_in_another_axis_order(tmp_path, scan):
    path = save(rtstruct({"a": [rectangle((2, 6), (1, 4), 3)]}), tmp_path / "RS")
    expected = Volume(box((2, 6), (1, 4), (3, 4)), scan.volume.grid).oriented(("SI", "LR", "AP"))
    assert_array_equal(
        read_mask(path, expected.grid, ScanSource()).segments[0].fill(), expected.array
    )


def test_a_contour_on_a_missing_slice_is_kept(tmp_path):
    scan = read_scan(save_series(tmp_path / "ct", ramp((11, 9, 7)), [0, 2, 4, 8, 10, 12, 14]))
    path = save(rtstruct({"a": [rectangle((2, 6), (1, 4), k) for k in (3, 4)]}), tmp_path / "RS")
    [segment] = read_mask(path, scan.volume.grid, scan.source).segments
    assert_array_equal(segment.fill(), box((2, 6), (1, 4), (3, 5)))


def rtstruct_in_other_frame(k, series_uid):
    return rtstruct({"a": [rectangle((0, 11), (0, 9), k)]}, "1.8", series_uid)


def seg_in_other_frame(k, series_uid):
    frames, series = [(1, to_lps((0, 0, k)), np.ones((9, 11)))], item(SeriesInstanceUID=series_uid)
    return seg("a", frames, FrameOfReferenceUID="1.8", ReferencedSeriesSequence=[series])


@pytest.mark.parametrize("build", [rtstruct_in_other_frame, seg_in_other_frame])
def test_another_frame_of_reference(read, build):
    for mask in (read(build(2, "1.9")), read(build(2.3, SERIES_UID))):
        assert "another frame of reference" in mask.warnings[0]
        assert_array_equal(mask.segments[0].fill(), box((0, 11), (0, 9), (2, 3)))
    with pytest.raises(InputError, match="another frame of reference"):
        read(build(2.3, "1.9"))
    with pytest.raises(InputError, match="does not overlap"):
        read(build(50, SERIES_UID))


def test_seg_with_empty_frames_left_out_and_overlaps(read):
    first = NOISE[0] & (np.arange(8) % 2 == 0)
    mask = read(seg(["a", "b", "c"], frames_of(2, NOISE[1])[::-1] + frames_of(1, first)))
    assert_array_equal([s.fill() for s in mask.segments], [first, NOISE[1], np.zeros(SHAPE)])
    assert mask.notes == ()


def test_cropped_seg_with_a_flipped_column_direction(read):
    frames = [(1, to_lps((2, 6, k)), NOISE[0][2:9, 6:0:-1, k].T) for k in range(8)]
    [segment] = read(seg("a", frames, orientation=(1, 0, 0, 0, -1, 0))).segments
    assert_array_equal(segment.fill(), NOISE[0] & box((2, 9), (1, 7), (0, 8)))


def test_seg_from_a_coarser_scan_fills_its_thickness(read):
    frames = [(1, to_lps((0, 0, k)), NOISE[0][:, :, k].T) for k in (1, 4)]
    expected = NOISE[0][:, :, [1, 1, 1, 4, 4, 4, 4, 4]] & (np.arange(8) < 6)
    assert_array_equal(read(seg("a", frames, step_mm=6)).segments[0].fill(), expected)


@pytest.mark.parametrize(
    ("kind", "outside", "inside"), [("FRACTIONAL", 100, 140), ("LABELMAP", 2, 1)]
)
def test_seg_of_eight_bits(read, kind, outside, inside):
    pixels = np.where(NOISE[0].T, inside, outside).astype(np.uint8).tobytes()
    depth = {"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "MaximumFractionalValue": 255}
    dataset = seg("ab", frames_of(1, NOISE[0]), SegmentationType=kind, PixelData=pixels, **depth)
    assert_array_equal(read(dataset).segments[0].fill(), NOISE[0])


@pytest.mark.parametrize("undefined_lengths", [False, True])
@pytest.mark.parametrize("kind", ["seg", "rtstruct"])
def test_truncated_masks_are_refused(tmp_path, scan, kind, undefined_lengths):
    contours = [rectangle((2, 6), (1, 4), k) for k in range(8)]
    dataset = seg("a", frames_of(1, NOISE[0])) if kind == "seg" else rtstruct({"a": contours})
    for element in dataset.iterall():
        element.is_undefined_length = undefined_lengths and element.VR == "SQ"
    content = save(dataset, tmp_path / "m").read_bytes()
    for length in range(140, len(content) - 20, 53):
        (tmp_path / "m").write_bytes(content[:length])
        with pytest.raises(InputError, match="damaged"):
            read_mask(tmp_path / "m", scan.volume.grid, scan.source)


def test_a_folder_must_hold_one_mask(tmp_path, scan):
    with pytest.raises(InputError, match="holds no mask"):
        read_mask(save_series(tmp_path / "a", ramp()), scan.volume.grid, scan.source)
    save(rtstruct({"roi": []}), tmp_path / "a" / "RS")
    assert read_mask(tmp_path / "a", scan.volume.grid, scan.source).segments[0].name == "roi"
    save(seg(["segment"], frames_of(1, NOISE[0])), tmp_path / "a" / "SEG")
    with pytest.raises(InputError, match="several masks"):
        read_mask(tmp_path / "a", scan.volume.grid, scan.source)
    assert (
        read_mask(tmp_path / "a#seg", scan.volume.grid, scan.source).segments[0].name == "segment"
    )


@pytest.mark.parametrize("series_uid", ["1.9", SERIES_UID])
@pytest.mark.parametrize("heights", [(0, 2, 4, 6), (0, 3, 6), (0, 2, 5, 6), (0, 1, 2, 4, 5, 6)])
def test_slices_that_an_roi_skips_are_filled(read, heights, series_uid):
    rois = {"a": [rectangle((2, 6), (1, 4), k) for k in heights]}
    rois["dense"] = [rectangle((7, 9), (1, 4), k) for k in range(8)]
    mask = read(rtstruct(rois, series_uid=series_uid))
    assert_array_equal(mask.segments[0].fill(), box((2, 6), (1, 4), (0, 7)))
    assert mask.notes == ("The ROI a skips slices, which are filled by interpolation.",)


def test_skipped_slices_follow_the_shape_and_keep_its_hole(read):
    def ring(k):
        return [rectangle((k // 2, 11 - k // 2), (0, 9), k), rectangle((5, 6), (4, 5), k)]

    filled = read(rtstruct({"a": ring(0) + ring(4) + ring(8)})).segments[0].fill()
    assert_array_equal(filled[:, 4, 2], [0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 0])


def test_a_thin_oblique_structure_has_no_break(read):
    contours = [rectangle((k, k + 2), (3, 5), k) for k in (0, 2, 4, 6)]
    expected = sum(box((k, k + 2), (3, 5), (k, k + 1)) for k in range(7))
    assert_array_equal(read(rtstruct({"a": contours})).segments[0].fill(), expected)


@pytest.mark.parametrize(
    "places",
    [{0: 0, 1: 0, 5: 0, 6: 0}, {0: 0, 2: 9, 4: 0}, {0: 0, 5: 0}],
    ids=["one above the other", "side by side", "two slices"],
)
def test_separate_lesions_are_not_joined(read, places):
    mask = read(rtstruct({"a": [rectangle((i, i + 2), (1, 4), k) for k, i in places.items()]}))
    expected = sum(box((i, i + 2), (1, 4), (k, k + 1)) for k, i in places.items())
    assert_array_equal(mask.segments[0].fill(), expected)
    assert mask.notes == ()


def test_contours_that_segtrain_wrote_skip_no_slice(read):
    dataset = rtstruct({"a": [rectangle((2, 6), (1, 4), k) for k in (0, 2, 4)]})
    dataset.Manufacturer = "segtrain"
    assert read(dataset).segments[0].fill().sum() == 3 * 12


def test_thick_frames_of_a_seg_that_names_the_series_leave_no_stripes(read):
    frames = frames_of(1, box((2, 6), (1, 4), (0, 8)))[::2]
    series = [item(SeriesInstanceUID=SERIES_UID)]
    [segment] = read(seg("a", frames, step_mm=4, ReferencedSeriesSequence=series)).segments
    assert_array_equal(segment.fill(), box((2, 6), (1, 4), (0, 8)))
