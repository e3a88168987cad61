"""Which series are scans, and the volumes whose geometry is not in the usual place."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid

from segtrain import io
from segtrain.data.discovery.prediction_inputs import find_inputs
from segtrain.errors import InputError
from tests.commands.sites import Heard
from tests.io import builders
from tests.io.builders import images, item, ramp, save, save_all, save_series

VOLUME = ramp((3, 3, 8))
PLANES = (builders.AXIAL, (0, 1, 0, 0, 0, -1), (1, 0, 0, 0, 0, -1))
CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "SeriesInstanceUID": "1.5"}


def in_planes(counts, **attributes):
    return [
        image
        for plane, count in zip(PLANES, counts, strict=True)
        for image in images(
            ramp((2, 2, count)),
            direction=np.cross(plane[:3], plane[3:]),
            **{"ImageOrientationPatient": list(plane), "SeriesInstanceUID": "1.5"} | attributes,
        )
    ]


def spect(pixels, kind="RECON TOMO", **attributes):
    detector = item(
        ImagePositionPatient=builders.decimals(builders.ORIGIN_LPS),
        ImageOrientationPatient=list(builders.AXIAL),
    )
    defaults = {
        "SOPClassUID": uid.NuclearMedicineImageStorage,
        "Modality": "NM",
        "SeriesInstanceUID": "1.6",
        "ImageType": ["ORIGINAL", "PRIMARY", kind, "EMISSION"],
        "NumberOfFrames": len(pixels),
        "SpacingBetweenSlices": builders.STEP_MM,
        "DetectorInformationSequence": [detector],
        "ImagePositionPatient": None,
        "ImageOrientationPatient": None,
    }
    return builders.image(pixels, builders.ORIGIN_LPS, **defaults | attributes)


@pytest.mark.parametrize(
    "other",
    [
        in_planes((3, 3, 3)),
        in_planes((7, 1, 0), SeriesDescription="SURVEY"),
        in_planes((1, 1, 0), **CAPTURE),
        images(ramp((2, 2, 3)), [9, 9, 9], **CAPTURE),
        images(ramp((2, 2, 1)), ImageType=["DERIVED", "SECONDARY"], SeriesInstanceUID="1.5"),
        [spect(VOLUME.T, "TOMO")],
    ],
)
def test_a_series_that_is_not_a_volume_is_skipped_and_reported(tmp_path, other):
    save_series(tmp_path / "scan", VOLUME)
    save_all(other, tmp_path / "other")
    scan, heard = io.read_scan(tmp_path), Heard()
    assert_array_equal(scan.volume.array[0], VOLUME)
    assert scan.warnings == ()
    assert io.find_scans(tmp_path, heard) == [tmp_path / "scan"]
    assert len(heard) == len(heard.notes(str(tmp_path / "other"))) == 1


@pytest.mark.parametrize("other", [images(VOLUME, **CAPTURE), in_planes((8, 1, 1))])
def test_a_captured_volume_or_one_with_reference_images_counts_as_a_scan(tmp_path, other):
    save_all(other, save_series(tmp_path, VOLUME), "other")
    with pytest.raises(InputError, match="several series"):
        io.read_scan(tmp_path)


@pytest.mark.parametrize("description", ["Survey CT chest abdomen", "CT after scout"])
def test_a_volume_is_a_scan_whatever_it_is_called(tmp_path, description):
    folder = save_series(tmp_path / "a", VOLUME, SeriesDescription=description)
    save_all(in_planes((2, 2, 2), SeriesDescription=description), tmp_path / "b")
    assert io.find_scans(tmp_path) == [folder]
    assert_array_equal(io.read_scan(folder).volume.array[0], VOLUME)
    names = ("a", "a/0.dcm", "b", "b/0.dcm")
    assert [io.is_scan(tmp_path / name) for name in names] == [True, True, False, False]


@pytest.mark.parametrize(
    ("other", "name"),
    [
        (images(-VOLUME, SeriesDescription="Scout 3D", SeriesInstanceUID="1.5"), "Scout 3D"),
        ([spect(-VOLUME.T)], "NM"),
    ],
)
def test_a_spect_or_a_volume_called_scout_counts_as_a_scan(tmp_path, other, name):
    save_all(other, save_series(tmp_path / "study", VOLUME), "other")
    with pytest.raises(InputError, match=f"(?s)several series.*{name}"):
        io.read_scan(tmp_path / "study")
    assert_array_equal(io.read_scan(tmp_path / f"study#{name}").volume.array[0], -VOLUME)


def test_a_derived_slice_that_is_all_of_its_study_is_a_scan(tmp_path):
    for name, series_uid in (("a", "1.5"), ("b", "1.6")):
        save_series(tmp_path / name, ramp((2, 2, 1)), **CAPTURE | {"SeriesInstanceUID": series_uid})
    assert io.find_scans(tmp_path) == [tmp_path / "a", tmp_path / "b"]


@pytest.mark.parametrize("ending", ["", "/*", "/{patient}"])
def test_predict_is_warned_of_a_study_with_no_scan(tmp_path, ending):
    save_series(tmp_path / "first", VOLUME)
    save_all(in_planes((1, 0, 0), ImageType="LOCALIZER", PatientID="2"), tmp_path / "second")
    heard = Heard()
    scans = find_inputs([f"{tmp_path}{ending}"], {}, ["ct"], tmp_path / "out", ".nii", (), heard)
    assert [scan.images for scan in scans] == [(tmp_path / "first",)]
    assert heard.warnings(f"no scan in {tmp_path / 'second'}, only localisers")


@pytest.mark.parametrize("keyword", ["AcquisitionNumber", "StackID"])
@pytest.mark.parametrize(
    ("passes", "warned"), [([1, 2, 1, 2], True), ([1, 1, 2, 2], False), ([1, 3, 2, 4], False)]
)
def test_interleaved_acquisitions_give_a_warning(tmp_path, keyword, passes, warned):
    series = holders = images(ramp())
    if keyword == "StackID":
        series, holders = [builders.enhanced(ramp(), [0, 1, 2, 3])], [item() for _ in passes]
        for group, content in zip(series[0].PerFrameFunctionalGroupsSequence, holders, strict=True):
            group.FrameContentSequence = [content]
    for holder, number in zip(holders, passes, strict=True):
        setattr(holder, keyword, str(number))
    warnings = io.read_scan(save_all(series, tmp_path)).warnings
    assert [f"acquisitions (by {keyword})" in each for each in warnings] == [True] * warned


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 0, 3, 1]])
def test_spect_slices_are_stacked_by_their_signed_step(tmp_path, sign, order):
    vector, step_mm = [k + 1 for k in order], sign * builders.STEP_MM
    dataset = spect(ramp().T[order], SliceVector=vector, SpacingBetweenSlices=step_mm)
    volume = io.read_scan(save(dataset, tmp_path / "NM").parent).volume
    for index in ((0, 0, 0), (1, 4, 2), (4, 2, 3)):
        found = volume.grid.to_world(np.argwhere(volume.array[0] == ramp()[index])[0])
        assert_allclose(found * [-1, -1, 1], builders.to_lps(np.multiply(index, (1, 1, sign))))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"kind": "TOMO"}, "projections"),
        ({"kind": "RECON GATED TOMO", "SliceVector": [1, 2, 1, 2]}, "several images at one"),
        ({"SpacingBetweenSlices": None}, "no valid SpacingBetweenSlices"),
        ({"DetectorInformationSequence": []}, "no valid ImagePositionPatient"),
    ],
)
def test_spect_that_is_not_one_volume_is_refused_with_the_cause(tmp_path, attributes, cause):
    with pytest.raises(InputError, match=cause):
        io.read_scan(save(spect(ramp().T, **attributes), tmp_path / "NM"))


def test_interleaved_echoes_are_refused(tmp_path):
    series = images(ramp())
    for k, image in enumerate(series):
        image.EchoNumbers = 1 + k % 2
    with pytest.raises(InputError, match="several echoes"):
        io.read_scan(save_all(series, tmp_path))


def mr(array, word, **attributes):
    return images(array, Modality="MR", ImageType=["ORIGINAL", "PRIMARY", word], **attributes)


@pytest.mark.parametrize("as_time_series", [False, True])
@pytest.mark.parametrize("words", [("M", "P"), ("MAGNITUDE", "REAL"), ("M_FFE", "I")])
def test_only_the_magnitude_images_of_a_mixed_series_are_read(tmp_path, words, as_time_series):
    save_all(mr(-ramp(), words[1]) + mr(ramp(), words[0]), tmp_path)
    scan = io.read_scan(tmp_path, as_time_series=as_time_series)
    assert_array_equal(scan.volume.array, [ramp()])
    assert "Only the magnitude" in scan.warnings[0]


def test_ge_and_enhanced_images_say_their_kind_elsewhere(tmp_path):
    series = mr(np.dstack([-ramp(), ramp()]), "OTHER", heights_mm=[0, 2, 4, 6] * 2)
    for n, image in enumerate(series):
        image.Manufacturer = "GE MEDICAL SYSTEMS"
        image.add_new(0x0043102F, "SS", int(n < 4))
    assert_array_equal(io.read_scan(save_all(series, tmp_path / "ge")).volume.array, [ramp()])

    dataset = builders.enhanced(ramp(), [0, 1, 2, 3] * 2)
    dataset.Modality, dataset.PixelData = "MR", np.dstack([-ramp(), ramp()]).T.tobytes()
    for n, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        component = "PHASE" if n < 4 else "MAGNITUDE"
        group.MRImageFrameTypeSequence = [item(ComplexImageComponent=component)]
    assert_array_equal(io.read_scan(save(dataset, tmp_path / "IM")).volume.array, [ramp()])


@pytest.mark.parametrize(
    ("series", "found"),
    [
        (mr(ramp(), "M")[:3] + mr(ramp(), "P")[3:], "magnitude and phase"),
        (mr(ramp(), "WATER") + mr(ramp(), "FAT"), "fat and water"),
    ],
)
def test_kinds_of_image_are_never_stacked_together(tmp_path, series, found):
    with pytest.raises(InputError, match=f"mixes {found} images"):
        io.read_scan(save_all(series, tmp_path))


def as_time_series(folder, triggers_ms, has_clock=True, **attributes):
    """Frame n holds the value n, and was acquired n minutes after the first."""
    for n, trigger in enumerate(triggers_ms):
        timing = {"TriggerTime": trigger, "AcquisitionTime": f"100{n}00" if has_clock else None}
        save_all(images(np.full((2, 2, 2), n, np.int16), **timing, **attributes), folder, f"{n}_")
    return io.read_scan(folder, as_time_series=True)


@pytest.mark.parametrize(
    ("triggers_ms", "attributes"),
    [
        ([304, 297, 309, 301], {}),
        ([300, 302, 304, 306], {}),
        ([5, 0, 7.5, 2.5], {}),
        ([420, 250, 300, 280], {}),
        ([300, 100, 200, 0], {"SeriesType": ["DYNAMIC", "IMAGE"]}),
    ],
)
def test_a_jittering_trigger_does_not_order_a_dynamic_series(tmp_path, triggers_ms, attributes):
    scan = as_time_series(tmp_path, triggers_ms, **attributes)
    assert scan.volume.array[:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    assert scan.source.time_axis.step == 60_000


def test_a_trigger_orders_a_cycle_and_nothing_else(tmp_path):
    assert as_time_series(tmp_path / "a", [400, 0, 200]).volume.array[:, 0, 0, 0].tolist() == [
        1,
        2,
        0,
    ]
    with pytest.raises(InputError, match="in order"):
        as_time_series(tmp_path / "b", [304, 297, 309], has_clock=False)
