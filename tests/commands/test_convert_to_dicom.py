from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from numpy.testing import assert_array_equal

from segtrain import io
from segtrain.commands.convert import convert
from segtrain.commands.main import run
from segtrain.errors import InputError
from segtrain.outputs import Tag, write_tag
from segtrain.plan import LabelSchema, Plan, Target
from segtrain.runs.folder import Run
from tests.commands.sites import Heard
from tests.io import builders
from tests.io.builders import ramp, rectangle, save_nifti, save_series, series_affine

TINY = Path(__file__).parents[1] / "fixtures/format_1/runs/tiny"
VALUES = np.random.default_rng(0).choice(np.uint8([0, 1, 4]), (5, 6, 4))
CT = Path("ct")
BOTH = pytest.mark.parametrize("output", ["m.rtstruct.dcm", "m.seg.dcm"])


@pytest.fixture(autouse=True)
def series(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_series(CT, ramp())


def mask(values=VALUES, name="m.nii.gz"):
    Path(name).parent.mkdir(exist_ok=True)
    return save_nifti(Path(name), values.astype(np.uint8), series_affine())


def slicers(names):
    image = sitk.ReadImage(mask())
    for number, (value, name) in enumerate(names.items()):
        image.SetMetaData(f"Segment{number}_Name", name)
        image.SetMetaData(f"Segment{number}_LabelValue", str(value))
    sitk.WriteImage(image, "m.seg.nrrd")
    return Path("m.seg.nrrd")


def a_run(arrangement="exclusive", modality="ct", **values):
    inside = (0,) if arrangement == "nested" else ()
    classes = [
        Target(name=name, sources=(value,), value=value, inside=inside if n else ())
        for n, (name, value) in enumerate(values.items())
    ]
    plan: Plan = Run(TINY).read_plan()
    channels = (plan.preprocessing.channels[0].replace(modality=modality),)
    Run(Path("runs/a")).write_plan(
        plan.replace(
            labelling=LabelSchema(classes=classes, arrangement=arrangement),
            preprocessing=plan.preprocessing.replace(channels=channels),
        )
    )
    return Path("runs/a")


def converted(source, output="m.rtstruct.dcm", heard=None, **options):
    [path] = convert(source, Path(output), CT, Heard() if heard is None else heard, **options)
    return path


def assert_holds(path, expected):
    scan = io.read_scan(CT)
    segments = io.read_mask(path, scan.volume.grid, scan.source).segments
    assert [segment.name for segment in segments] == list(expected)
    assert_array_equal([segment.fill() for segment in segments], list(expected.values()))


def roi_types(path):
    return [each.RTROIInterpretedType for each in pydicom.dcmread(path).RTROIObservationsSequence]


def made_by(path):
    dataset = pydicom.dcmread(path)
    if dataset.Modality == "SEG":
        first = dataset.SegmentSequence[0]
        return first.SegmentAlgorithmType, first.get("SegmentAlgorithmName")
    first = dataset.StructureSetROISequence[0]
    return first.ROIGenerationAlgorithm, first.get("ROIGenerationDescription")


@BOTH
def test_the_user_names_the_values(output):
    names = ["--class", "Liver=1,4", "--class", "GTV = 4", "--class", "Spleen=2"]
    assert run(["convert", str(mask()), output, "--like", "ct", *names]) == 0
    assert_holds(Path(output), {"Liver": VALUES > 0, "GTV": VALUES == 4, "Spleen": VALUES == 2})


def test_highdicom_reads_the_seg_of_a_mask_in_another_axis_order():
    flip = np.array([[0, -1, 0, 4], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    source = save_nifti(Path("m.nii"), VALUES[::-1].transpose(1, 0, 2), series_affine() @ flip)
    seg = highdicom.seg.segread(converted(source, "m.seg.dcm"))
    uids = [pydicom.dcmread(CT / f"{n}.dcm").SOPInstanceUID for n in range(4)]
    assert_array_equal(seg.get_pixels_by_source_instance(uids).T, [VALUES == 1, VALUES == 4])


def test_a_runs_nested_classes_are_written_whole_as_predict_writes_them():
    path = converted(mask(), run=a_run("nested", liver=1, tumour=4, cyst=5))
    assert_holds(path, {"liver": VALUES > 0, "tumour": VALUES == 4, "cyst": VALUES == 5})


def test_a_model_file_gives_its_names():
    [target, *_] = Run(TINY).read_plan().labelling.classes
    path = converted(mask((VALUES > 0) * target.value), run=TINY / "model.safetensors")
    assert pydicom.dcmread(path).StructureSetROISequence[0].ROIName == target.name


def test_class_names_come_from_a_run_only_if_it_is_given():
    a_run(liver=1, tumour=4)
    path = converted(mask(), heard=(heard := Heard()))
    assert_holds(path, {"class_1": VALUES == 1, "class_4": VALUES == 4})
    assert heard.warnings("has no name")


def test_slicers_names_are_kept_and_its_placeholders_replaced():
    path = converted(slicers({1: "Segment_1", 4: "GTVp"}), run=a_run(liver=1, tumour=4))
    assert_holds(path, {"liver": VALUES == 1, "GTVp": VALUES == 4})
    assert roi_types(path) == ["ORGAN", "GTV"]


def test_a_file_named_after_a_structure_keeps_that_name():
    a_run(liver=1)
    assert_holds(converted(mask(VALUES > 0, "Brainstem.nii.gz")), {"Brainstem": VALUES > 0})


@BOTH
def test_a_folder_has_a_file_for_each_class(output):
    mask(VALUES > 0, "m/a_b.nii.gz"), mask(255 * (VALUES == 4), "m/c.nii")
    path = converted(Path("m"), output, run=a_run("overlapping", **{"a/b": 1, "c": 2}))
    assert_holds(path, {"a/b": VALUES > 0, "c": VALUES == 4})
    mask(VALUES == 1, "other/c.nii")
    assert converted(Path("other"), output).name == output.replace("m.", "m_2.", 1)


def test_a_sources_own_roi_type_survives_both_formats():
    dataset = builders.rtstruct({name: [rectangle((0, 2), (0, 6), 1)] for name in "abcd"})
    types = ["CTV", "EXTERNAL", "ORGAN", ""]
    dataset.RTROIObservationsSequence = [
        builders.item(ReferencedROINumber=roi.ROINumber, RTROIInterpretedType=kind)
        for roi, kind in zip(dataset.StructureSetROISequence, types, strict=True)
    ]
    seg = converted(builders.save(dataset, Path("RS")), "seg.dcm")
    assert roi_types(converted(seg, "RS.1.dcm")) == types


@pytest.mark.parametrize(
    ("output", "unknown"),
    [("m.rtstruct.dcm", ("", None)), ("m.seg.dcm", ("SEMIAUTOMATIC", "unknown"))],
)
def test_only_a_mask_as_predict_wrote_it_is_called_automatic(output, unknown):
    write_tag(source := mask(name="m.nii"), Tag("mask"))
    assert made_by(converted(source, output)) == ("AUTOMATIC", "segtrain")
    source.write_bytes(source.read_bytes()[:-1] + bytes([not VALUES[-1, -1, -1]]))
    path = converted(source, output, run=a_run(liver=1, tumour=4))
    assert made_by(path) == unknown
    assert "Automatic" not in pydicom.dcmread(path).SeriesDescription


@BOTH
def test_a_models_draft_that_may_be_corrected_is_semiautomatic(output):
    dataset = builders.rtstruct({"a": [rectangle((0, 2), (0, 6), 1)]})
    roi = dataset.StructureSetROISequence[0]
    roi.ROIGenerationAlgorithm, roi.ROIGenerationDescription = "AUTOMATIC", "liver 0123abcd"
    path = converted(builders.save(dataset, Path("RS")), output)
    assert made_by(path) == ("SEMIAUTOMATIC", "liver 0123abcd")


def test_a_mask_is_manual_only_if_its_source_says_so():
    dataset = builders.rtstruct({"a": [rectangle((0, 2), (0, 6), 1)]})
    dataset.StructureSetROISequence[0].ROIGenerationAlgorithm = "MANUAL"
    seg = converted(builders.save(dataset, Path("RS")), "m.seg.dcm")
    assert made_by(seg) == made_by(converted(seg)) == ("MANUAL", None)
    write_tag(predicted := mask(), Tag("mask"))
    [copy] = convert(predicted, Path("copy.nrrd"))
    assert made_by(converted(copy, "copy.seg.dcm")) == ("AUTOMATIC", "segtrain")


def test_a_mask_may_be_rewritten_in_the_series_folder_but_never_over_a_slice():
    paths = [converted(mask(values), "ct/RS.dcm") for values in (VALUES, VALUES > 0)]
    assert paths == [CT / "RS.dcm"] * 2
    (CT / "0.dcm").rename(CT / "seg.dcm")
    with pytest.raises(InputError, match="one of the inputs"):
        converted(mask(), "ct/seg.dcm")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.nii.gz o.dcm --like ct", "could be an RTSTRUCT or a SEG"),
        ("m.nii.gz o.txt --like ct", ".rtstruct.dcm"),
        ("m.nii.gz o.seg.dcm", "--like SERIES"),
        ("m.nii.gz o.seg.dcm --like m.nii.gz", "--like SERIES"),
        ("ct o.seg.dcm --like ct", "SEG or RTSTRUCT"),
        ("empty.nii o.seg.dcm --like ct", "is empty and names no class"),
        ("masks o.seg.dcm --like ct", "holds several classes"),
        ("m.nii.gz o.seg.dcm --like ct --class 1=liver", "Write it as liver=1"),
        ("m.nii.gz o.seg.dcm --like ct --run runs/a", "the value 4, which is in no class"),
        ("m.nii.gz o.seg.dcm --like ct --run ct", "neither a run folder nor a model file"),
        ("m.nii.gz o.nii --class liver=1", "cannot store class names"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(capsys, arguments, message):
    mask(), mask(0 * VALUES, "empty.nii"), mask(name="masks/case.nii")
    a_run(modality="mr", liver=1)
    before = set(Path().iterdir())
    assert run(["convert", *arguments.split()]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert set(Path().iterdir()) == before
