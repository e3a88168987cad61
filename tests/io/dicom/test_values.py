"""Padding, value mappings and SUV."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from segtrain.errors import InputError
from segtrain.io import read_scan
from segtrain.plan import TRUE_READING, FileReading
from tests.io import builders
from tests.io.builders import images, item, pet_attributes, ramp, save, save_all, save_series

FIRST_RELEASE = FileReading(true_values=False, true_positions=False, true_decay=False)
AS_SUV = TRUE_READING.replace(suv=True)
CORNER = np.indices(ramp().shape)[:2].sum(axis=0) < 2


def values(path, reading=TRUE_READING):
    return read_scan(path, reading).volume.array[0]


def padded(folder, stored, ends, vr="SS", **attributes):
    series = images(stored, **attributes)
    for image in series:
        for keyword, end in zip(
            ("PixelPaddingValue", "PixelPaddingRangeLimit"), ends, strict=False
        ):
            image.add_new(keyword, vr, end)
    return save_all(series, folder)


@pytest.mark.parametrize(
    ("padding", "ends", "vr"),
    [
        (32767, [32767], "SS"),
        (-32768, [-32768], "SS"),
        (-2000, [63536], "US"),
        (-2000 - ramp(), [-3000, -2000], "SS"),
    ],
)
def test_padding_in_a_ct_is_air(tmp_path, padding, ends, vr):
    stored = np.where(CORNER, padding, ramp() + 1000).astype(np.int16)
    padded(tmp_path, stored, ends, vr, RescaleIntercept=-1000)
    assert_array_equal(values(tmp_path), np.where(CORNER, -1024, ramp()))
    assert values(tmp_path).dtype == np.int16
    assert_array_equal(values(tmp_path, FIRST_RELEASE), stored.astype(int) - 1000)


@pytest.mark.parametrize(("modality", "blank"), [("MR", 0), ("CT", -1024)])
def test_padding_in_unsigned_pixels(tmp_path, modality, blank):
    stored = np.where(CORNER, 65535, ramp(dtype=np.uint16))
    padded(tmp_path, stored, [65535], "US", Modality=modality)
    assert_array_equal(values(tmp_path), np.where(CORNER, blank, ramp()))


def test_water_is_kept_though_the_header_calls_it_padding(tmp_path):
    assert_array_equal(values(padded(tmp_path, ramp() - 60, [0])), ramp() - 60)


def mapping(slope=None, intercept=0.0, units="mm2/s", ends=None, **attributes):
    made = item(MeasurementUnitsCodeSequence=[item(CodeValue=units)], **attributes)
    if slope:
        made.RealWorldValueSlope, made.RealWorldValueIntercept = slope, intercept
    for name, end in zip(("First", "Last"), ends or (), strict=False):
        made.add_new(f"RealWorldValue{name}ValueMapped", "SS", end)
    return made


def test_each_frame_has_its_own_mapping(tmp_path):
    dataset = builders.enhanced(ramp(), [2, 0, 3, 1])
    for k, group in zip([2, 0, 3, 1], dataset.PerFrameFunctionalGroupsSequence, strict=True):
        group.RealWorldValueMappingSequence = [mapping(k + 1.0, -k / 2)]
    scan = read_scan(save(dataset, tmp_path / "map"))
    assert_array_equal(scan.volume.array[0], ramp() * [1, 2, 3, 4] - np.arange(4) / 2)
    assert (scan.units, scan.warnings) == (("mm2/s",), ())
    assert_array_equal(values(tmp_path, FIRST_RELEASE), ramp())


@pytest.mark.parametrize(
    ("found", "slope", "expected", "warned"),
    [
        ([mapping(2.0)], 2, 2 * ramp(), 0),
        ([mapping(3.0)], 2, 2 * ramp(), 1),
        ([mapping(3.0), mapping(3000.0, units="um2/ms")], 1, 3 * ramp(), 1),
        (
            [mapping(2.0, ends=(0, 49)), mapping(5.0, ends=(50, 200))],
            1,
            ramp() * np.where(ramp() < 50, 2, 5),
            0,
        ),
        (
            [mapping(ends=(-5, 194), RealWorldValueLUTData=[n**2 / 4 for n in range(200)])],
            None,
            (ramp() + 5) ** 2 / 4,
            0,
        ),
    ],
    ids=["repeats the rescale", "unlike the rescale", "two units", "two ranges", "table"],
)
def test_mappings_of_a_classic_series(tmp_path, found, slope, expected, warned):
    save_series(tmp_path, ramp(), RealWorldValueMappingSequence=found, RescaleSlope=slope)
    scan = read_scan(tmp_path)
    assert_array_equal(scan.volume.array[0], expected)
    assert len(scan.warnings) == warned


def test_a_modality_table_is_applied(tmp_path):
    table = item()
    table.add_new("LUTDescriptor", "US", [120, 0, 16])
    table.add_new("LUTData", "US", [n**2 for n in range(120)])
    save_series(tmp_path, ramp(dtype=np.uint16), ModalityLUTSequence=[table])
    assert_array_equal(values(tmp_path), ramp() ** 2)
    assert "not applied" in read_scan(tmp_path, FIRST_RELEASE).warnings[0]


DAYS = {"RadionuclideHalfLife": 2 * 86400, "RadiopharmaceuticalStartDateTime": "20191231120000"}


# 70 kg, and 140 MBq of which half is left after the hour: 1 SUV is 1000 Bq/ml.
@pytest.mark.parametrize(
    ("drug", "attributes", "factor"),
    [
        ({}, {}, 1e-3),
        ({"RadionuclideTotalDose": 140}, {}, 1e-3),
        ({}, {"DecayCorrection": "ADMIN"}, 5e-4),
        ({}, {"SeriesTime": "180000", "AcquisitionTime": "120000"}, 1e-3),
        ({}, {"AcquisitionTime": "121500.5"}, 1e-3),
        ({"RadiopharmaceuticalStartTime": "233000"}, {"SeriesTime": "003000"}, 1e-3),
        (
            {"RadiopharmaceuticalStartTime": None, **DAYS, "RadionuclideHalfLife": 3600},
            {"SeriesTime": "130000"},
            1e-3,
        ),
        (DAYS, {}, 1e-3),
        ({}, {"Units": "GML", "PatientWeight": None}, 1),
        ({}, {"PatientWeight": 70000}, 1e-3),
    ],
    ids=["plain", "MBq", "ADMIN", "processed", "bed", "midnight", "shifted", "days", "SUV", "g"],
)
def test_body_weight_suv(tmp_path, drug, attributes, factor):
    save_series(tmp_path, ramp(), RescaleSlope=50, **pet_attributes(drug, **attributes))
    assert_allclose(values(tmp_path, AS_SUV), 50 * ramp() * factor, rtol=1e-6)
    assert read_scan(tmp_path, AS_SUV).units == ("SUV",)
    assert_array_equal(values(tmp_path), 50 * ramp())


def test_suv_of_philips_counts(tmp_path):
    series = images(ramp(), **pet_attributes(Units="CNTS", Manufacturer="Philips"))
    for image in series:
        image.private_block(0x7053, "Philips PET Private Group", create=True).add_new(0, "DS", 0.25)
    assert_array_equal(values(save_all(series, tmp_path), AS_SUV), ramp() / 4)


@pytest.mark.parametrize(
    ("units", "kind", "sex", "mass_kg"),
    [  # of a patient of 70 kg and 1.75 m, whose surface is 1.848 square metres
        ("GML", "LBM", "M", 57.8),
        ("GML", "LBMJAMES128", "M", 56.52),
        ("GML", "LBMJAMES128", "F", 51.22),
        ("GML", "LBMJANMA", "F", 45.197),
        ("GML", "IBW", "O", 69.405),
        ("CM2ML", None, "", 18.481),
    ],
)
def test_other_kinds_of_suv_become_body_weight(tmp_path, units, kind, sex, mass_kg):
    attributes = pet_attributes(Units=units, SUVType=kind, PatientSex=sex, PatientSize=1.75)
    save_series(tmp_path, ramp(), **attributes)
    assert_allclose(values(tmp_path, AS_SUV), ramp() * 70 / mass_kg, rtol=1e-4)


@pytest.mark.parametrize(
    ("attributes", "tag", "vr", "value", "factor"),
    [
        ({"Manufacturer": "Philips", "Units": "CNTS"}, 0x70531009, "DS", 4, 4e-3),
        ({"Manufacturer": "GE MEDICAL SYSTEMS"}, 0x0009100D, "DT", "20200102130000.00", 2e-3),
        ({"Manufacturer": "SIEMENS"}, 0x00711022, "DT", "20200102130000", 2e-3),
        ({"Manufacturer": "SIEMENS"}, 0x00711022, "LO", "removed", 1e-3),
        ({"Manufacturer": "Image Co"}, 0x0009100D, "DT", "20200102130000", 1e-3),
    ],
)
def test_suv_by_a_manufacturers_private_tag(tmp_path, attributes, tag, vr, value, factor):
    series = images(ramp(), **pet_attributes(**attributes))
    for image in series:
        image.add_new(tag, vr, value)
    assert_allclose(values(save_all(series, tmp_path), AS_SUV), ramp() * factor, rtol=1e-6)


def test_a_later_bed_gives_the_scans_start_only_with_true_decay(tmp_path):
    timing = {"SeriesTime": "180000", "AcquisitionTime": "130000", "ActualFrameDuration": 2000}
    save_series(tmp_path, ramp(), FrameReferenceTime=3_601_000, **pet_attributes(**timing))
    assert_allclose(values(tmp_path, AS_SUV), ramp() * 1e-3, rtol=1e-6)
    format_2 = AS_SUV.replace(true_decay=False)
    assert_allclose(values(tmp_path, format_2), ramp() * 2e-3, 1e-6)


def test_each_bed_of_a_series_with_no_decay_correction_gets_its_own(tmp_path):
    attributes = pet_attributes(DecayCorrection="NONE", CorrectedImage=["ATTN", "SCAT"])
    series = images(ramp(), ActualFrameDuration=3_600_000, **attributes)
    for k, image in enumerate(series):
        image.AcquisitionTime = f"1{2 + k // 2}0000"
    scan = read_scan(save_all(series, tmp_path), AS_SUV)
    mean_share = 0.5 / np.log(2)  # of the first activity, over one half-life
    assert_allclose(scan.volume.array[0], ramp() * [1e-3, 1e-3, 2e-3, 2e-3] / mean_share, 1e-6)
    assert scan.units == ("SUV",)


def test_suv_of_an_enhanced_image(tmp_path):
    dataset = builders.enhanced(ramp(), [0, 1, 2, 3])
    dataset.update(item(**pet_attributes(Units=None, DecayCorrectionDateTime="20200102130000")))
    dataset.SharedFunctionalGroupsSequence[0].update(
        item(
            PixelValueTransformationSequence=[item(RescaleSlope=50, RescaleIntercept=0)],
            RealWorldValueMappingSequence=[mapping(50.0, units="Bq/ml")],
        )
    )
    assert_allclose(values(save(dataset, tmp_path / "IM"), AS_SUV), ramp() / 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("drug", "attributes", "cause"),
    [
        ({}, {"PatientWeight": 0}, "PatientWeight"),
        ({"RadionuclideTotalDose": None}, {}, "RadionuclideTotalDose"),
        ({"RadiopharmaceuticalStartTime": None}, {}, "RadiopharmaceuticalStartDateTime"),
        ({"RadiopharmaceuticalStartTime": "150000"}, {}, "21.0 h after injection"),
        ({}, {"SeriesTime": None}, "SeriesTime"),
        ({}, {"Units": "CNTS"}, "units are counts"),
        ({}, {"Units": "GML", "SUVType": "LBM"}, r"units are SUV \(LBM\)"),
        ({}, {"CorrectedImage": ["DECY"]}, "no attenuation correction"),
        ({}, {"DecayCorrection": "NONE"}, "no decay correction"),
    ],
)
def test_pet_that_gives_no_suv_is_refused_with_the_cause(tmp_path, drug, attributes, cause):
    save_series(tmp_path, ramp(), **pet_attributes(drug, **attributes))
    with pytest.raises(InputError, match=cause):
        read_scan(tmp_path, AS_SUV)
    assert_array_equal(values(tmp_path), ramp())
