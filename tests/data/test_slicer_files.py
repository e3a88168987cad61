"""Masks that name their segments, from the header to the classes."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_array_equal

from segtrain.commands.convert import convert
from segtrain.commands.init import init
from segtrain.data.masks import MaskReading, read_regions
from segtrain.io import read_scan
from tests.commands import sites
from tests.commands.sites import blocks, measured, said, shaded
from tests.io import builders
from tests.io.builders import item


def save_segmentation(path, layers, segments, origin=(15, -40, 7), **more):
    """`segments` are (name, value, layer). A field that is None is left out."""
    image = sitk.GetImageFromArray(np.array(layers, np.uint8).T, isVector=True)
    image = image if len(layers) > 1 else sitk.VectorIndexSelectionCast(image, 0)
    image.SetSpacing((2, 2, 3))
    image.SetOrigin(origin)
    image.SetDirection(np.diag([-1.0, -1, 1]).ravel())
    image.SetMetaData("Segmentation_ContainedRepresentationNames", "Binary labelmap|")
    for number, segment in enumerate(segments):
        for key, text in (
            dict(zip(("Name", "LabelValue", "Layer"), segment, strict=True)) | more
        ).items():
            if text is not None:
                image.SetMetaData(f"Segment{number}_{key}", str(text))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path, useCompression=True)
    return path


def write_site(root, *numberings, names=("liver", "spleen")):
    """A case for each numbering of the two blocks."""
    for seed, values in enumerate(numberings):
        sites.save(root / f"images/c{seed}.nii", shaded(blocks(seed), seed))
        segments = [(name, value, 0) for name, value in zip(names, values, strict=True)]
        save_segmentation(mask_path(root, seed), [np.take([0, *values], blocks(seed))], segments)
    return root


def mask_path(root, seed):
    return root / f"masks/c{seed}.nrrd"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "site"


def trained_masks(stats, number):
    """What training is given for a case: a mask for each class, by name."""
    case, labelling = stats.dataset.cases[number], stats.labelling
    reading = MaskReading.for_classes(labelling, "world")
    labels = read_regions(case.labels, read_scan(case.images[0]), reading).as_classes(labelling)
    return {name: labels.mask(n) for n, name in enumerate(labelling.names)}


@pytest.mark.parametrize("classes", ["auto", "[liver, spleen]", "{liver: LIVER, spleen: spleen}"])
def test_classes_go_by_name_in_any_numbering(root, classes):
    stats = measured(write_site(root, (1, 2), (2, 1), (7, 3)), f"data.classes={classes}")
    assert not stats.findings
    assert [(c.name, c.value) for c in stats.labelling.classes] == [("liver", 1), ("spleen", 2)]
    for seed in range(3):
        masks = trained_masks(stats, seed)
        assert_array_equal(masks["liver"] + 2 * masks["spleen"], blocks(seed))


def test_values_that_all_files_agree_on_are_kept(root):
    classes = measured(write_site(root, (5, 2), (5, 2), names=("foie", "rate é"))).labelling.classes
    assert [(c.name, c.value) for c in classes] == [("foie", 5), ("rate é", 2)]


def test_values_in_the_config_are_honoured_unless_the_names_contradict_them(root):
    by_value = "data.classes={liver: 1, spleen: 2}"
    assert not measured(write_site(root, (1, 2), (1, 2)), by_value).findings
    write_site(root, (1, 2), (1, 2), (2, 1))
    masks = trained_masks(measured(root, by_value), 2)  # Each segment has a class's name.
    assert_array_equal(masks["liver"] + 2 * masks["spleen"], blocks(2))
    errors = said(measured(root, "data.classes={liver: 1, other: 2}"), "error")
    assert errors[0].startswith("c2: The segment liver has the value 2, but the class liver is 1.")
    stats = measured(root, "data.classes={a: 1, b: 2}")
    assert "liver is 1 in c0, spleen is 1 in c2" in said(stats, "error")[0]


def test_beside_masks_without_names_they_go_by_value(root):
    write_site(root, (1, 2), (1, 2))
    sites.write_case(root, "c2", shaded(blocks(2), 2), blocks(2))
    stats = measured(root)
    assert (stats.labelling.names, stats.findings) == (("class_1", "class_2"), [])


def test_a_value_that_no_segment_has_is_not_lost(root):
    save_segmentation(
        mask_path(write_site(root, (1, 2), (1, 2)), 0), [blocks(0)], [("liver", 1, 0)]
    )
    assert_array_equal(trained_masks(measured(root), 0)["class_2"], blocks(0) == 2)


@pytest.mark.parametrize("is_old", [False, True])
def test_layers_that_were_cropped_to_the_segments(root, is_old):
    organs, spleen = blocks(0) > 0, blocks(0) == 2
    segments = [("organs", None, None), ("spleen", None, None)]
    if not is_old:
        segments = [("spleen", 1, 1), ("organs", 1, 0)]
    path = mask_path(write_site(root, (1, 2)), 0)
    # With such tags, the last segment's fields lie far into the header.
    tags = "x" * 40_000
    save_segmentation(path, [organs[1:], spleen[1:]], segments, (13, -40, 7), Tags=tags)
    stats = measured(root, "data.fold=all")
    assert stats.labelling.arrangement == "nested"
    masks = trained_masks(stats, 0)
    assert_array_equal([masks["organs"], masks["spleen"]], [organs, spleen])
    files = convert(path, root / "out.nii", like=root / "images/c0.nii")
    assert_array_equal(sites.load(root / "out/spleen.nii"), spleen)
    assert len(files) == 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.classes={a: 1}", "separately numbered layers"),
        ("data.ignore=1", "each numbered by itself"),
    ],
)
def test_a_value_is_ambiguous_in_layers(root, setting, message):
    layers, segments = [blocks(0) > 0, blocks(0) == 2], [("organs", 1, 0), ("spleen", 1, 1)]
    save_segmentation(mask_path(write_site(root, (1, 2)), 0), layers, segments)
    assert message in said(measured(root, setting), "error")[0]


@pytest.mark.parametrize("segments", [[], [("liver", 1, 0), ("spleen", 1, 1)]])
@pytest.mark.parametrize("align", ["world", "index"])
def test_an_empty_segmentation_is_an_empty_mask(root, segments, align):
    path = mask_path(write_site(root, (1, 2), (2, 1), (1, 2)), 2)
    save_segmentation(path, np.zeros((1, 1, 1, 1)), segments, origin=(900, 0, 0))
    stats = measured(root, f"data.align={align}")
    assert (stats.findings, stats.case_stats["c2"].regions) == ([], ())
    assert stats.labelling.names == ("liver", "spleen")


def test_init_offers_the_names(root):
    text = init(write_site(root, (1, 2), (2, 1)), root / "config.yaml").read_text()
    assert 'classes: ["liver", "spleen"]' in text


def test_a_value_that_no_segment_has_is_not_lost_from_a_layer(root):
    path = mask_path(write_site(root, (1, 2)), 0)
    save_segmentation(path, [blocks(0), 0 * blocks(0)], [("liver", 1, 0), ("vein", 1, 1)])
    assert_array_equal(trained_masks(measured(root, "data.fold=all"), 0)["class_2"], blocks(0) == 2)


def save_mitk(path, layers, groups, is_old):
    """`groups` gives each layer's values by name."""
    image = sitk.ReadImage(save_segmentation(path, layers, []))
    image.EraseMetaData("Segmentation_ContainedRepresentationNames")
    for layer, group in enumerate(groups if is_old else ()):
        for n, (name, value) in enumerate({"Exterior": 0, **group}.items()):
            xml = f"""<?xml version="1.0"?>\n<Label>
                <property key="name" type="StringProperty"><string value="{name}"/></property>
                <property key="value" type="UShortProperty"><unsigned value="{value}"/></property>
            </Label>"""
            image.SetMetaData(f"org.mitk.label_{layer:03}_{n:05}", xml)
    if not is_old:
        labels = [[{"name": name, "value": v} for name, v in group.items()] for group in groups]
        listed = json.dumps([{"labels": own or None} for own in labels])
        image.SetMetaData("org.mitk.multilabel.segmentation.labelgroups", listed)
    sitk.WriteImage(image, path)


@pytest.mark.parametrize("is_old", [False, True])
def test_mitks_labels_go_by_name_in_any_numbering_and_group(root, is_old):
    write_site(root, (1, 2), (1, 2), (1, 2))
    save_mitk(mask_path(root, 0), [blocks(0)], [{"foie": 1, "rate é": 2}], is_old)
    swapped = np.take([0, 2, 1], blocks(1))
    save_mitk(mask_path(root, 1), [swapped], [{"rate é": 1, "foie": 2}], is_old)
    layers = [blocks(2) == 2, 0 * blocks(2), 2 * (blocks(2) == 1)]
    save_mitk(mask_path(root, 2), layers, [{"rate é": 1}, {}, {"foie": 2}], is_old)
    stats = measured(root)
    assert not stats.findings
    for seed in range(3):
        masks = trained_masks(stats, seed)
        assert_array_equal(masks["foie"] + 2 * masks["rate é"], blocks(seed))


def test_a_segment_of_another_name_is_not_taken_for_its_number(root):
    by_either = "data.classes={liver: [liver, 1]}"
    write_site(root, (1, 2), (1, 2), names=("body", "spleen"))
    assert (
        "has body, spleen, and none has a class's name"
        in said(measured(root, by_either), "error")[0]
    )
    write_site(root, (1, 2), (1, 2), names=("Segment_1", "Segment_2"))
    assert_array_equal(trained_masks(measured(root, by_either), 0)["liver"], blocks(0) == 1)


def coded(label, meaning, side=None):
    modifiers = [item(CodeValue={"L": "7771000", "R": "G-A100"}[side])] if side else None
    code = item(CodeMeaning=meaning, SegmentedPropertyTypeModifierCodeSequence=modifiers)
    return {"SegmentLabel": label, "SegmentedPropertyTypeCodeSequence": [code]}


KIDNEYS = [coded("Kidney", "Kidney", "R"), coded("Kidney", "Kidney", "L")]


@pytest.mark.parametrize(
    ("segments", "classes", "expected"),
    [
        (KIDNEYS, [], ["Kidney right", "Kidney left"]),
        (KIDNEYS[1:], [], ["Kidney left"]),
        (KIDNEYS, [["kidney"]], ["Kidney", "Kidney"]),
        (KIDNEYS, [["kidney left"]], [None, "Kidney left"]),
        ([coded("Kidney_L", "Kidney", "L")], [], ["Kidney_L"]),
        ([coded("Organ", "Liver"), coded("Organ", "Spleen")], [], ["Organ Liver", "Organ Spleen"]),
        ([coded("Lesion", "Mass")] * 2, [], ["Lesion", "Lesion"]),
    ],
)
def test_dicom_seg_codes_distinguish_segments_with_the_same_label(
    tmp_path, segments, classes, expected
):
    scan = read_scan(builders.save_series(tmp_path / "ct", builders.ramp()))
    numbers = range(1, len(segments) + 1)
    frames = [(n, builders.to_lps((0, 0, n)), np.ones((6, 5))) for n in numbers]
    listed = [item(SegmentNumber=n, **own) for n, own in zip(numbers, segments, strict=True)]
    path = builders.save(builders.seg([], frames, SegmentSequence=listed), tmp_path / "seg.dcm")
    regions = read_regions(path, scan, MaskReading.of(classes, None, "world"))
    found = [regions.sources[regions.codes[0, 0, n]] for n in numbers]
    assert found == [{name} - {None} for name in expected]
