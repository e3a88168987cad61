"""Matching table rows and files to cases, and reporting whatever is left out."""

import pytest

from segtrain.errors import InputError
from segtrain.evaluation.mask_folder import find_predictions
from segtrain.events import ignore_event
from segtrain.plan import LabelSchema
from tests.data.discovery.trees import find, ids, said, touch


def listed(root, names, text, **settings):
    touch(root, *(f"{folder}/{name}.nii" for folder in ("images", "labels") for name in names))
    (root / "cases.csv").write_text(text)
    return find(root, table=root / "cases.csv", **settings)


@pytest.mark.parametrize(
    "text",
    [
        "No,id,split\n1,3,train\n2,2,val\n3,1,test\n",
        ",scan,split\n1,3,train\n2,2,val\n3,1,test\n",
        "Unnamed: 0,scan,split\n1,3,train\n2,2,val\n3,1,test\n",
        "#,scan,split\n1,3,train\n2,2,val\n3,1,test\n",
        ",split\n3,train\n2,val\n1,test\n",
        "grade,scan,split\n1,3,train\n1,2,val\n1,1,test\n",
        "id,scan,split\n71,3,train\n72,2,val\n73,1,test\n",
        "scan,copy,split\n3,3,train\n2,2,val\n1,1,test\n",
    ],
)
def test_other_numbers_are_not_taken_for_the_ids(tmp_path, text):
    assert [case.split for case in listed(tmp_path, "123", text).cases] == ["test", "val", "train"]


def test_a_mistyped_id_is_an_error_though_the_row_numbers_all_fit(tmp_path):
    dataset = listed(tmp_path, "123", "No,id\n1,3\n2,22\n3,1\n")
    assert ids(dataset) == ["1", "3"]
    assert said(dataset, "error")[0].startswith("22: the folder has no such case")


@pytest.mark.parametrize(
    "text",
    [
        ",scan\n0,a\n1,b\n",
        '"","scan","age"\n"1","a",50\n"2","b",60\n',
        "scan,%,x,X\na,1,2,3\nb,4,5,6\n",
        "Our scans;;\n;scan;age\n0;a;50\n1;b;60\n",
    ],
)
def test_a_header_with_no_known_title_keeps_the_first_case(tmp_path, text):
    dataset = listed(tmp_path, "ab", text)
    assert (ids(dataset), dataset.findings) == (["a", "b"], ())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("No,scan\n1,3\n2,2\n3,1\n", "both 'No' and 'scan'"),
        ("No,scan\n1,3\n2,22\n3,1\n", "both 'No' and 'scan'"),
        ("1\n2\n3\n", "the case '1' where its header should be"),
        ("scan,arm\n1,case\n2,control\n3,control\n", "the case '1' where its header should be"),
    ],
)
def test_an_unclear_id_column_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        listed(tmp_path, "123", text)


@pytest.mark.parametrize("patterns", [{}, {"images": "images/{id}", "labels": "labels/{id}"}])
def test_labelled_cases_in_no_row_are_reported(tmp_path, patterns):
    touch(tmp_path, "images/unlabelled.nii")
    dataset = listed(tmp_path, "abc", "id\nb\n", **patterns)
    assert ids(dataset) == ["b"]
    assert list(map(str, dataset.findings)) == ["Left out, as cases.csv does not list them: a, c."]


def test_a_file_that_matches_as_two_classes_is_an_error(tmp_path):
    touch(tmp_path, "ct/a.nii", "ct/a_2.nii", "seg/a_liver.nii", "seg/a_2_liver.nii")
    [error] = said(find(tmp_path, images="ct/{id}", labels="seg/{id}_{class}"), "error")
    assert "the class 2_liver of a and the class liver of a_2" in error


def test_predictions_are_named_by_id_or_by_image_and_never_by_a_mixture(tmp_path):
    touch(tmp_path, *(f"{folder}/{n}.nii" for folder in ("images", "labels") for n in "123"))
    rows = "".join(f"{case},images/{n}.nii,labels/{n}.nii\n" for case, n in ("01", "12", "23"))
    (tmp_path / "cases.csv").write_text(f"id,image,label\n{rows}")
    cases = find(tmp_path, table=tmp_path / "cases.csv").cases

    def matched(names):
        touch(tmp_path / names, *(f"{name}.nii" for name in names))
        labelling = LabelSchema(classes=(), arrangement="exclusive")
        masks = find_predictions(tmp_path / names, cases, labelling, ignore_event)
        return "".join(masks[case.id].stem for case in cases)

    assert (matched("012"), matched("123")) == ("012", "123")
    with pytest.raises(InputError, match="can be read in two ways"):
        matched("0123")
