from pathlib import Path

import pytest

from segtrain.data.discovery.prediction_inputs import find_inputs
from segtrain.errors import InputError
from tests.commands.sites import Heard
from tests.data.discovery.trees import touch, write_series


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outputs(*inputs, channels=("ct",), output="out", **patterns):
    found = find_inputs(inputs, patterns, channels, Path(output), ".nii.gz")
    return {item.output.as_posix(): [path.as_posix() for path in item.images] for item in found}


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        (["in/a/x.v1.NII.GZ"], {"x.v1": "in/a/x.v1.NII.GZ"}),
        (["in/a"], {"x.v1": "in/a/x.v1.NII.GZ", "ct": "in/a/ct.nii"}),
        (["in/*/ct.nii"], {"a/ct": "in/a/ct.nii", "b/ct": "in/b/ct.nii"}),
        (["in/{patient}/ct.nii"], {"a": "in/a/ct.nii", "b": "in/b/ct.nii"}),
        (["in/a/ct.nii", "in/b/ct.nii"], {"a_ct": "in/a/ct.nii", "b_ct": "in/b/ct.nii"}),
        (["in/a/ct.nii", "in/b/../a/ct.nii"], {"ct": "in/a/ct.nii"}),
        (
            ["in/a/ct.nii", "gone.nii", "no/*"],
            {"ct": "in/a/ct.nii", "gone": "gone.nii", "_": "no/*"},
        ),
        (["[x] {y}.nii"], {"[x] {y}": "[x] {y}.nii"}),
    ],
)
def test_output_names(tmp_path, inputs, names):
    touch(
        tmp_path, "in/a/x.v1.NII.GZ", "in/a/ct.nii", "in/a/._ct.nii", "in/b/ct.nii", "[x] {y}.nii"
    )
    assert outputs(*inputs) == {f"out/{name}.nii.gz": [path] for name, path in names.items()}


def test_dicom_folders(tmp_path):
    write_series(tmp_path / "in/p/1.2.3")
    write_series(tmp_path / "both", "CT")
    write_series(tmp_path / "both", "PT")
    assert outputs("in/p/1.2.3/") == {"out/1.2.3.nii.gz": ["in/p/1.2.3"]}
    assert outputs("in") == {"out/p/1.2.3.nii.gz": ["in/p/1.2.3"]}
    assert outputs("both#PT") == {"out/both_PT.nii.gz": ["both#PT"]}
    assert outputs("both") == {"out/both.nii.gz": ["both"]}


def test_outputs_differ_even_where_case_is_ignored(tmp_path):
    touch(tmp_path, "in/A.mha", "in/a.nii", "in/a_2.nii")
    assert len({path.casefold() for path in outputs("in")}) == 3


def test_an_input_is_never_overwritten(tmp_path):
    touch(tmp_path, "in/a.nii.gz", "in/a_pred.nii.gz")
    assert list(outputs("in", output="in")) == ["in/a_pred_2.nii.gz", "in/a_pred_pred.nii.gz"]


@pytest.mark.parametrize("given", ["in", "in/**/*.nii.gz"])
def test_earlier_predictions_are_not_inputs(tmp_path, given):
    touch(tmp_path, "in/a.nii.gz", "in/out/a.nii.gz")
    assert outputs(given, output="in/out") == {"in/out/a.nii.gz": ["in/a.nii.gz"]}


def test_nothing_is_written_outside_the_output_folder(tmp_path):
    touch(tmp_path, "in/a/x", "in/b.nii")
    assert list(outputs("in/*/../b.nii")) == ["out/a/_/b.nii.gz"]


@pytest.mark.parametrize("inputs", [["in"], ["in/a_0001.nii"], ["in/a_0000.nii", "in/a_0001.nii"]])
def test_numbered_siblings_are_channels(tmp_path, inputs):
    touch(tmp_path, "in/a_0000.nii", "in/a_0001.nii")
    found = outputs(*inputs, channels=("t1", "t2"))
    assert found == {"out/a.nii.gz": ["in/a_0000.nii", "in/a_0001.nii"]}


def test_one_channel_drops_its_number_unless_the_numbers_count_cases(tmp_path):
    touch(tmp_path, "in/a_0000.nii", "in/case_0000.nii", "in/case_0001.nii")
    assert list(outputs("in")) == [f"out/{n}.nii.gz" for n in ("a", "case_0000", "case_0001")]


@pytest.mark.parametrize(("folder", "cases"), [("in", "ab"), ("imagesTs", "a")])
def test_more_channel_files_than_the_model_takes_are_refused(tmp_path, folder, cases):
    touch(tmp_path, *(f"{folder}/{case}_000{n}.nii" for case in cases for n in range(2)))
    with pytest.raises(InputError, match=r"a_0000 to a_0001.* the model takes only 1"):
        outputs(folder)
    assert list(outputs(f"{folder}/*_0000.*")) == [f"out/{case}_0000.nii.gz" for case in cases]


@pytest.mark.parametrize(("count", "warnings"), [(1, 0), (2, 1), (30, 0)])
def test_numbers_that_may_count_channels_or_cases_raise_a_warning(tmp_path, count, warnings):
    touch(tmp_path, *(f"in/a_{n:04}.nii" for n in range(count)))
    found = find_inputs(["in"], {}, ["ct"], Path("out"), ".nii.gz", on_event=(heard := Heard()))
    assert (len(found), len(heard.warnings("channels of one scan"))) == (count, warnings)


@pytest.mark.parametrize("field", ["{patient}", "*"])
def test_channel_patterns_follow_the_models_order_and_lose_no_case(tmp_path, field):
    touch(tmp_path, "a/ct.nii", "a/pet.nii", "b/ct.nii")
    assert outputs(channels=("PET", "CT"), ct=f"{field}/ct.nii", pet=f"{field}/pet.nii") == {
        "out/a.nii.gz": ["a/pet.nii", "a/ct.nii"],
        "out/b.nii.gz": ["b/pet.nii", "b/ct.nii"],
    }


def test_channels_without_fields_are_one_scan(tmp_path):
    touch(tmp_path, "x.nii", "y.nii")
    assert outputs(channels="ab", b="x.nii", a="y.nii") == {"out/y.nii.gz": ["y.nii", "x.nii"]}
    with pytest.raises(InputError, match="--channel a=PATTERN --channel b=PATTERN"):
        outputs(channels="ab", a="x.nii", c="y.nii")


@pytest.mark.parametrize("inputs", [[], ["gone.nii"], ["empty"], ["*.mha"]])
def test_finding_nothing_is_refused(tmp_path, inputs):
    touch(tmp_path, "empty/notes.txt")
    with pytest.raises(InputError, match="found no scan"):
        outputs(*inputs)


def test_an_unset_shell_variable_is_not_the_working_directory(tmp_path):
    touch(tmp_path, "x.nii")
    with pytest.raises(InputError, match="empty string"):
        outputs("")
