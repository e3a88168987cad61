"""`init` on the layouts of public data sets, where only the voxels tell what each file is."""

import re

import numpy as np
import pytest
import yaml

from segtrain.commands.init import init
from segtrain.config import load_config
from segtrain.data.discovery.finder import find_cases
from segtrain.errors import InputError
from tests.commands.sites import AFFINE, Heard, blocks, save, shaded
from tests.data.discovery.trees import write_json


def image(seed):
    return shaded(blocks(seed), seed)


def organ(seed, number=1):
    return (blocks(seed, 3) == number).astype(np.uint8)


def tumour(seed):
    return organ(seed, 2)


def second_rater(seed):
    return np.roll(organ(seed), 1, 0)


def lesion_in_organ(seed):
    return organ(seed) & np.roll(organ(seed), (3, 3), (0, 1))


def stripped(seed):
    return image(seed) * (blocks(seed) > 0)


def fine(make):
    """On a grid of half the spacing."""
    affine = AFFINE @ np.diag([0.5, 0.5, 0.5, 1])
    return lambda seed: (np.kron(make(seed), np.ones((2, 2, 2), np.uint8)), affine)


def write(tmp_path, files, names=("01", "02", "03")):
    for seed, name in enumerate(names):
        for path, make in files.items():
            made = make(seed)
            if made is not None:
                arguments = made if isinstance(made, tuple) else (made,)
                save(tmp_path / "d" / f"{path.replace('@', name)}.nii", *arguments)
    return tmp_path / "d"


def first_case(config):
    """The first case's images and masks, with `@` for its name."""
    data = load_config(config).data
    case = find_cases(data).cases[0]
    masks = case.paths[len(case.images) :]
    if data.classes:
        masks = [case.labels[name] for name in data.classes]

    def names(paths):
        relative = (path.relative_to(data.root).as_posix() for path in paths)
        return " ".join(name.replace("01", "@").removesuffix(".nii") for name in relative)

    return names(case.images), names(masks)


def offered(tmp_path, root):
    with pytest.raises(InputError, match="no config is written") as raised:
        init(root, tmp_path)
    assert not (tmp_path / "config.yaml").exists()
    return [yaml.safe_load(text) for text in re.split(r"\n# \d.*", str(raised.value))[1:]]


@pytest.mark.parametrize(
    ("files", "images", "masks"),
    [
        pytest.param(
            {"@/t1": image, "@/t2": image, "@/Consensus": organ},
            "@/t1 @/t2",
            "@/Consensus",
            id="any name",
        ),
        pytest.param(
            {"@/seg_input": image, "@/scan": organ}, "@/seg_input", "@/scan", id="misleading names"
        ),
        pytest.param({"images/@": organ, "labels/@": image}, "labels/@", "images/@", id="swapped"),
        pytest.param(
            {"images/@_0000": image, "images/@_0002": organ, "labels/@": organ},
            "images/@_0000",
            "images/@_0002",
            id="a mask among numbered channels",
        ),
        pytest.param(
            {"@/ct": image, "@/soft": lambda n: (organ(n) + second_rater(n)) / 2, "@/seg": organ},
            "@/ct",
            "@/seg",
            id="a soft mask",
        ),
        pytest.param(
            {"@/t1": image, "@/t1_brain": stripped, "@/brain": blocks},
            "@/t1",
            "@/brain",
            id="a masked copy of the scan",
        ),
        pytest.param(
            {"@/t1": stripped, "@/tissues": blocks}, "@/t1", "@/tissues", id="skull-stripped"
        ),
        pytest.param(
            {"@/t1": lambda n: (stripped(n) // 3).astype(np.uint8), "@/m": organ},
            "@/t1",
            "@/m",
            id="8 bits on zeros",
        ),
        pytest.param(
            {"@/ct": image, "@/m": lambda n: organ(n).astype(np.int8) - tumour(n).astype(np.int8)},
            "@/ct",
            "@/m",
            id="unlabelled voxels",
        ),
        pytest.param(
            {"@/ct": image, "@/liver": organ, "@/lesion": lesion_in_organ},
            "@/ct",
            "@/lesion @/liver",
            id="a small class in a large one",
        ),
        pytest.param(
            {"ct/@": image, "liver/@": organ, "spleen/@": tumour},
            "ct/@",
            "liver/@ spleen/@",
            id="one folder per class",
        ),
        pytest.param(
            {"@/ct": image, "@/a": organ, "@/b": tumour, "@/pet": fine(image)},
            "@/ct",
            "@/a @/b",
            id="classes beside an unused scan",
        ),
        pytest.param(
            {"@/t1": image, "@/t2": fine(image), "@/mask": fine(organ)},
            "@/t2",
            "@/mask",
            id="the scan under the mask",
        ),
        pytest.param(
            {
                "case_@/imaging": image,
                "case_@/segmentation": blocks,
                "case_@/instances/kidney_instance-1_annotation-1": organ,
                "case_@/instances/kidney_instance-1_annotation-2": lambda n: (
                    organ(n) & second_rater(n)
                ),
                "case_@/instances/tumor_instance-1_annotation-1": tumour,
            },
            "case_@/imaging",
            "case_@/segmentation",
            id="KiTS",
        ),
        pytest.param(
            {
                "s@/ct": image,
                "s@/segmentations/kidney_left": organ,
                "s@/segmentations/kidney_right": tumour,
                "s@/segmentations/rib_1": lambda n: 0 * organ(n),
                "s@/segmentations/rib_2": lambda n: 0 * organ(n),
            },
            "s@/ct",
            " ".join(
                f"s@/segmentations/{n}" for n in ("kidney_left", "kidney_right", "rib_1", "rib_2")
            ),
            id="TotalSegmentator",
        ),
        pytest.param(
            {
                "sub-@/anat/sub-@_T1w": fine(image),
                "sub-@/anat/sub-@_T2w": image,
                "derivatives/sub-@/anat/sub-@_T2w_label-SC_seg": organ,
                "derivatives/sub-@/anat/sub-@_T2w_label-GM_seg": lesion_in_organ,
            },
            "sub-@/anat/sub-@_T2w",
            " ".join(f"derivatives/sub-@/anat/sub-@_T2w_label-{n}_seg" for n in ("GM", "SC")),
            id="BIDS",
        ),
    ],
)
def test_the_voxels_leave_one_interpretation(tmp_path, files, images, masks):
    assert first_case(init(write(tmp_path, files), tmp_path)) == (images, masks)


@pytest.mark.parametrize(
    ("files", "interpretations"),
    [
        pytest.param(
            {"@/ct": image, "@/ann": organ, "@/bob": second_rater},
            [("@/ct", "@/ann"), ("@/ct", "@/bob")],
            id="raters",
        ),
        pytest.param(
            {"ct/@": image, "a/@": blocks, "b/@": lambda n: np.roll(blocks(n), 1, 0)},
            [("ct/@", "a/@"), ("ct/@", "b/@")],
            id="raters of label maps",
        ),
        pytest.param(
            {
                "@/ct": image,
                "@/liver_a": organ,
                "@/liver_b": second_rater,
                "@/node_a": tumour,
                "@/node_b": lambda n: np.roll(tumour(n), 1, 0),
            },
            [("@/ct", "@/liver_a @/node_a"), ("@/ct", "@/liver_b @/node_b")],
            id="raters of classes",
        ),
        pytest.param(
            {"@/ct": image, "@/ctv": lambda n: organ(n) | second_rater(n), "@/gtv": organ},
            [("@/ct", "@/ctv"), ("@/ct", "@/ctv @/gtv"), ("@/ct", "@/gtv")],
            id="a margin, or a generous rater",
        ),
        pytest.param(
            {
                "@/@_T1w": image,
                "@/@_T2w": fine(image),
                "m/@_T1w_seg": organ,
                "m/@_T2w_seg": fine(organ),
            },
            [("@/@_T1w", "m/@_T1w_seg"), ("@/@_T2w", "m/@_T2w_seg")],
            id="a mask for each contrast",
        ),
        pytest.param(
            {"@/ct": image, "@/mr": image, "@/ct_bone": organ, "@/mr_brain": tumour},
            [("@/ct", "@/ct_bone"), ("@/mr", "@/mr_brain")],
            id="masks that name their scans",
        ),
        pytest.param(
            {"@/ct": image, "@/seg": lambda n: (organ(n), np.eye(4))},
            [("@/ct", "@/seg")],
            id="masks with no geometry",
        ),
    ],
)
def test_several_interpretations_are_each_offered_as_a_config(tmp_path, files, interpretations):
    root = write(tmp_path, files)
    configs = [c | {"data": c["data"] | {"root": root}} for c in offered(tmp_path, root)]
    assert sorted(map(first_case, configs)) == interpretations


@pytest.mark.parametrize("start", ["", "@_"])
def test_the_digit_in_t1_is_not_taken_for_a_case_number(tmp_path, start):
    files = {f"@/{start}T1": image, f"@/{start}T2": image, "@/seg": organ}
    dataset = find_cases(load_config(init(write(tmp_path, files, "123"), tmp_path)).data)
    assert (len(dataset.cases), dataset.channels) == (3, ("t1", "t2"))


def test_raters_are_compared_in_cases_that_they_annotated(tmp_path):
    files = {
        "@/ct": image,
        "@/a": lambda n: organ(n) * (n == 4),
        "@/b": lambda n: second_rater(n) * (n == 4),
    }
    assert len(offered(tmp_path, write(tmp_path, files, "cdefghijk"))) == 2


def test_masks_that_align_with_no_scan_are_refused(tmp_path):
    far = AFFINE + np.eye(4, k=3) * 900
    root = write(tmp_path, {"@/ct": image, "@/seg": lambda n: (organ(n)[:12], far)})
    with pytest.raises(InputError, match="do not align with any scans of similar names"):
        init(root, tmp_path)


def test_one_chance_match_is_not_enough(tmp_path):
    root = write(tmp_path, {"ct-3mm": image, "rater-3": organ, "liver": tumour}, "x")
    with pytest.raises(InputError, match="List them in a table"):
        init(root, tmp_path)


def test_a_declared_channel_that_is_the_mask_is_refused(tmp_path):
    files = {"imagesTr/@_0000": image, "imagesTr/@_0001": organ, "labelsTr/@": organ}
    root = write(tmp_path, files)
    write_json(root / "dataset.json", {"channel_names": {"0": "CT", "1": "MR"}})
    with pytest.raises(InputError, match=r"01_0001\.nii is listed as an image, but is a mask"):
        init(root, tmp_path)


def test_the_role_of_each_file_is_reported(tmp_path):
    rare = lambda n: tumour(n) if n == 1 else None  # noqa: E731
    files = {"@/t1": image, "@/t2": image, "@/pet": fine(image), "@/m/a": organ, "@/m/b": rare}
    init(write(tmp_path, files), tmp_path, heard := Heard())
    assert heard.notes("Found 3")[0].splitlines()[1:] == [
        "  channel t1: 02/t1.nii",
        "  channel t2: 02/t2.nii",
        "  class a: 02/m/a.nii",
        "  class b: 02/m/b.nii",
        "  not used: {case}/pet.nii",
    ]
    assert heard.notes("choose data.missing_labels")


@pytest.mark.parametrize(
    ("scans", "patients"),
    [
        (["sub-v1/sub-v1", "sub-v2/sub-v2_split-v7", "sub-v2/sub-v2_split-v8"], [0, 1, 1]),
        (["sub-a/anat/sub-a", "sub-b/anat/sub-b_run-1", "sub-b/anat/sub-b_run-2"], [0, 1, 1]),
        (["s1/ses-1/s1_ses-1", "s1/ses-2/s1_ses-2", "s2/ses-1/s2_ses-1"], [0, 0, 2]),
        ([f"t0{p}/scans/t0{p}_0{v}" for p in (1, 2) for v in (1, 2, 3)], [0, 0, 0, 3, 3, 3]),
        (["x/a/p1/scan", "x/a/p2/scan", "x/a/p3/scan", "x/b/c/p4/scan"], [0, 1, 2, 3]),
        (["ann/post/scan", "ann/pre/scan", "bob/post/scan", "bob/pre/scan"], [0, 0, 2, 2]),
        (["Center_1/a", "Center_1/b", "Center_2/c"], [0, 1, 2]),
    ],
)
def test_every_scan_is_a_case_and_its_folder_may_be_its_patient(tmp_path, scans, patients):
    root = write(tmp_path, {"raw/@_ct": image, "derived/@_msk": organ}, scans)
    cases = find_cases(load_config(init(root, tmp_path)).data).cases
    assert [case.paths for case in cases] == [
        (root / f"raw/{scan}_ct.nii", root / f"derived/{scan}_msk.nii") for scan in scans
    ]
    groups = [case.group for case in cases]
    assert [groups.index(group) for group in groups] == patients
