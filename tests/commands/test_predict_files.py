"""What `predict` writes for viewers and spreadsheets, and how it reads a folder of patients."""

import csv
import re
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import slicerio
from numpy.testing import assert_array_equal

import segtrain
from segtrain.commands.convert import convert
from segtrain.config import DataConfig
from segtrain.data.discovery.prediction_inputs import layout_of
from segtrain.errors import InputError
from segtrain.model.model_file import Model, read_model_file
from tests.commands import sites
from tests.commands.sites import Heard
from tests.data.test_slicer_files import save_segmentation, trained_masks
from tests.inference.builders import blobs, saved, thresholding
from tests.io.builders import AFFINE, save_nifti, save_series

HU = blobs((13, 11, 9))
VOXEL_ML = 0.8 * 1.2 * 2.5 / 1000
ODD = ['=1+"a" <b>|c', "肝臓 é:=x"]
COLOURS = [(255, 159, 28), (46, 196, 255)]
OVERLAPPING = {"lines": ((1, 0), (-1, 1)), "activation": "sigmoid", "arrangement": "overlapping"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for name, shift in (("a", 0), ("=b", 40), ("c", -30)):
        save_nifti(f"scans/{name}.nii.gz", HU + np.int16(shift))


def predict(inputs, names=ODD, model=None, layout=(), **options):
    model, heard = model or thresholding(), Heard()
    labelling = model.plan.labelling
    classes = tuple(c.replace(name=name) for c, name in zip(labelling.classes, names, strict=True))
    plan = model.plan.replace(labelling=labelling.replace(classes=classes), layout=layout)
    saved(Model(plan, model.network), Path("model.safetensors"))
    segtrain.predict(inputs, "model.safetensors", "out", device="cpu", on_event=heard, **options)
    return heard


def table(name="volumes.csv"):
    with Path("out", name).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    found = {(r["scan"].lstrip("'"), r["class"].lstrip("'")): float(r["volume_ml"]) for r in rows}
    assert len(found) == len(rows)
    return found


def counted(*scans, names=ODD):
    return {
        (scan, name): pytest.approx(np.sum(sites.load(f"out/{scan}.nii.gz") == value) * VOXEL_ML)
        for scan in scans
        for name, value in zip(names, (3, 7), strict=True)
    }


def correct(path):
    image = nibabel.load(path)
    sites.save(Path(path), np.where(sites.load(path) == 7, 3, 0).astype(np.uint8), image.affine)


def test_volumes_stay_complete_and_correct_as_scans_are_added_skipped_and_corrected():
    predict("scans/a.nii.gz")
    assert table() == counted("a")
    predict("scans/=b.nii.gz")
    assert table() == counted("a", "=b")
    correct("out/a.nii.gz")
    heard = predict("scans", skip_existing=True)
    assert table() == counted("a", "=b", "c")
    assert table()["a", ODD[1]] == 0 < table()["c", ODD[1]]
    assert heard.notes("Skipping 2 of 3")
    assert not heard.warnings()
    Path("out/=b.nii.gz").unlink()
    predict("scans/c.nii.gz")
    assert table() == counted("a", "c")


def test_masks_that_a_killed_command_left_are_counted():
    predict(["scans/a.nii.gz", "scans/=b.nii.gz"])
    Path("out/volumes.csv").unlink()
    predict("scans/c.nii.gz")
    assert table() == counted("a", "=b", "c")


def test_an_edited_table_is_kept_and_its_numbers_are_not_trusted():
    predict("scans/a.nii.gz")
    path = Path("out/volumes.csv")
    edited = re.sub(rb",\d+\.\d+,", b",99,", path.read_bytes())
    path.write_bytes(edited)
    assert predict("scans/c.nii.gz", overlap=0.25).warnings("volumes.csv is kept")
    predict("scans/=b.nii.gz")
    assert path.read_bytes() == edited
    assert table("volumes_2.csv") == counted("a", "=b", "c")


def test_another_models_masks_keep_their_own_classes():
    predict("scans/a.nii.gz")
    first = Path("out/labels.txt").read_bytes()
    other = {"names": ["x", "y"], "model": thresholding(((0, 0), (1, -0.6), (2, -2)))}
    predict("scans/c.nii.gz", **other)
    assert table() == counted("a") | counted("c", names="xy")
    assert Path("out/labels.txt").read_bytes() == first
    assert '"x"' in Path("out/labels_2.txt").read_text()
    correct("out/a.nii.gz")
    assert predict("scans/a.nii.gz", skip_existing=True, **other).warnings("leaves out a,")
    assert table() == counted("c", names="xy")


@pytest.mark.parametrize("format", ["nifti", "nrrd", "seg.nrrd", "seg", "rtstruct"])
def test_skipped_masks_of_any_format_are_measured_as_they_were_predicted(format):
    save_series(Path("ct"), HU)
    options = {"model": thresholding(**OVERLAPPING), "names": ["x", "y"], "format": format}
    predict("ct", **options)
    before = table()
    Path("out/volumes.csv").unlink()
    assert predict("ct", skip_existing=True, **options).notes("Skipping 1 of 1")
    assert table() == pytest.approx(before)
    assert min(before.values()) > 0


def test_itk_snap_reads_the_labels():
    """By the rules of ColorLabelTable::LoadFromFile: seven numbers, then up to the next quote."""
    predict("scans/a.nii.gz")
    lines = Path("out/labels.txt").read_text(encoding="utf-8").split("\n")
    rows = [line.split('"')[:2] for line in lines if line and line[0] != "#"]
    assert [(tuple(map(int, numbers.split())), name) for numbers, name in rows[1:]] == [
        ((3, *COLOURS[0], 1, 1, 1), "=1+'a' <b>|c"),
        ((7, *COLOURS[1], 1, 1, 1), ODD[1]),
    ]


def slicers(path):
    """Each segment's name, colour, layer and voxels; and the affine in RAS."""
    read, found = slicerio.read_segmentation(str(path)), []
    layers = read["voxels"].reshape(-1, *read["voxels"].shape[-3:])
    for own in read["segments"]:
        colour = tuple(round(255 * part) for part in own["color"])
        found.append((own["name"], colour, own["layer"], layers[own["layer"]] == own["labelValue"]))
    return found, np.diag([-1, -1, 1, 1]) @ read["ijkToLPS"]


@pytest.mark.parametrize("overlaps", [False, True])
def test_slicer_reads_names_colours_layers_and_voxels(overlaps):
    model = thresholding(**OVERLAPPING) if overlaps else thresholding()
    names = [ODD[0], "left parotid"]
    predict("scans/a.nii.gz", names, model, format="seg.nrrd")
    segments, affine = slicers("out/a.seg.nrrd")
    expected = [HU > 0, HU < 100] if overlaps else [(HU >= 50) & (HU < 150), HU >= 150]
    assert [own[:3] for own in segments] == list(zip(names, COLOURS, [0, overlaps], strict=True))
    assert_array_equal([own[3] for own in segments], expected)
    np.testing.assert_allclose(affine, AFFINE, atol=1e-5)


def test_a_name_in_any_script_reaches_itk():
    """Slicer reads through ITK. slicerio's NRRD library drops what is not ASCII."""
    predict("scans/a.nii.gz", format="seg.nrrd")
    image = sitk.ReadImage("out/a.seg.nrrd")
    assert [image.GetMetaData(f"Segment{n}_Name") for n in (0, 1)] == ODD


def test_convert_names_a_mask_for_slicer():
    predict("scans/a.nii.gz", ["x", "y"])
    convert(Path("out/a.nii.gz"), Path("a.seg.nrrd"), run=Path("model.safetensors"))
    segments, _ = slicers("a.seg.nrrd")
    assert [own[:3] for own in segments] == [("x", COLOURS[0], 0), ("y", COLOURS[1], 0)]
    assert_array_equal(3 * segments[0][3] + 7 * segments[1][3], sites.load("out/a.nii.gz"))


@pytest.mark.parametrize(
    ("classes", "names"),
    [
        ("auto", ["class_1", "class_2"]),
        ("{organ: 1, lesion: 2}", ["organ", "lesion"]),
        ("{organ: [1, 2], lesion: 2}", ["organ", "lesion"]),
    ],
)
def test_a_segmentation_saved_by_slicer_trains_beside_plain_masks(tmp_path, classes, names):
    root, blocks = sites.write_site(tmp_path / "site"), sites.blocks(3)
    (root / "masks/c3.nii.gz").unlink()
    expected = [blocks > 0 if "[" in classes else blocks == 1, blocks == 2]
    segments = [(names[0], 1, 0), (names[1], 1, 1)]
    save_segmentation(root / "masks/c3.seg.nrrd", expected, segments)
    stats = sites.measured(root, f"data.classes={classes}")
    assert (stats.findings, list(stats.labelling.names)) == ([], names)
    assert_array_equal(list(trained_masks(stats, 3).values()), expected)


@pytest.mark.parametrize(
    ("images", "layout"),
    [
        ({"a": "/home/me/{p}/t1.nii", "b": "/home/me/{p}/t2.nii"}, ("{p}/t1.nii", "{p}/t2.nii")),
        ({"a": "raw/t1/{p}.nii", "b": "raw/t2/{p}.nii"}, ("t1/{p}.nii", "t2/{p}.nii")),
        ({"a": "x/*_t1.nii", "b": "x/*_t2.nii"}, ("{star1}_t1.nii", "{star1}_t2.nii")),
        ({"a": "{t1}", "b": "{t2}"}, ()),
        ("images/{id}.nii.gz", ()),
        (None, ()),
    ],
)
def test_a_layout_holds_no_folder_that_leads_to_the_data(images, layout):
    assert layout_of(DataConfig(images=images)) == layout


def test_a_folder_of_patients_is_predicted_as_it_was_laid_out():
    for seed in range(3):
        mask = sites.blocks(seed)
        files = {"t1": sites.shaded(mask), "flair": sites.shaded(0 * mask, 1), "seg": mask}
        for name, array in files.items():
            sites.save(Path(f"site/p{seed}/{name}.nii.gz"), array)
    images = 'data.images={t1: "{patient}/t1.nii.gz", flair: "{patient}/flair.nii.gz"}'
    settings = (images, "data.labels={patient}/seg.nii.gz", "train.steps=2", "data.fold=all")
    run = sites.trained(Path("site").absolute(), *settings).run
    assert read_model_file(run / "model.safetensors").plan.layout[1] == "{patient}/flair.nii.gz"

    by_hand = {name: f"site/{{p}}/{name}.nii.gz" for name in ("flair", "t1")}
    expected = segtrain.predict((), run, "by_hand", channels=by_hand)
    found = segtrain.predict("site", run, "out")
    assert [(p.name, p.volumes_ml) for p in found] == [(p.name, p.volumes_ml) for p in expected]
    assert [p.name for p in segtrain.predict("site/p1", run, "one")] == ["p1"]
    Path("site/p0/t1.nii.gz").unlink()
    with pytest.raises(InputError, match=r"2 were written:\n- p0: .*t1.nii.gz does not exist"):
        segtrain.predict("site", run, "out")


def test_masks_beside_a_patients_one_image_are_not_predicted():
    for name in ("p1/ct", "p1/organs/liver", "other"):
        sites.save(Path(f"site/{name}.nii.gz"), HU)
    assert predict("site", layout=("{p}/ct.nii.gz",)).notes("liver.nii.gz")
    assert {scan for scan, _ in table()} == {"p1/ct", "other"}


def test_many_missing_files_are_counted():
    with pytest.raises(InputError, match="15 more files are missing") as raised:
        predict(["scans/a.nii.gz", *(f"gone{n}.nii" for n in range(20))])
    assert str(raised.value).count("does not exist") == 5
