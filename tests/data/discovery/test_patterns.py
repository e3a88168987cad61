import pytest

from segtrain.data.discovery.patterns import Listings, Pattern
from tests.data.discovery.trees import touch


@pytest.mark.parametrize(
    ("pattern", "files", "found"),
    [
        ("{id}/{id}_t1.nii", ["a/a_t1.nii", "b/a_t1.nii"], {"a/a_t1.nii": {"id": "a"}}),
        ("{id}_{id}.nii", ["a_a.nii", "a_b.nii"], {"a_a.nii": {"id": "a"}}),
        ("{p}_{n}.nii", ["STS_01_2.nii"], {"STS_01_2.nii": {"p": "STS_01", "n": "2"}}),
        ("{id}.nii.gz", ["a.b.NII.GZ", "._a.nii.gz", "c.nii"], {"a.b.NII.GZ": {"id": "a.b"}}),
        ("{id}", ["a.nii.gz", "b.mha"], {"a.nii.gz": {"id": "a"}, "b.mha": {"id": "b"}}),
        ("[red] (1)/x?.nii", ["[red] (1)/x?.nii", "r (1)/xy.nii"], {"[red] (1)/x?.nii": {}}),
        ("**/ct.nii", ["ct.nii", "a/b/ct.nii"], {"ct.nii": {}, "a/b/ct.nii": {}}),
        ("{Patient ID}#CT", ["a/1.dcm"], {"a#CT": {"patientid": "a"}}),
        ("scan #{n}.nii", ["scan #1.nii"], {"scan #1.nii": {"n": "1"}}),
        ("r\xe9nal/{id}.nii", ["re\u0301nal/a.nii"], {"re\u0301nal/a.nii": {"id": "a"}}),
    ],
)
def test_matching(tmp_path, pattern, files, found):
    touch(tmp_path, *files)
    matches = Pattern(pattern, tmp_path).matches({}, Listings())
    assert {m.path.relative_to(tmp_path).as_posix(): m.fields for m in matches} == found


def test_a_value_is_never_a_pattern(tmp_path):
    touch(tmp_path, "{b}_x.nii", "other_x.nii")
    matches = Pattern("{a}_*.nii", tmp_path).matches({"a": "{b}"}, Listings())
    assert [match.path.name for match in matches] == ["{b}_x.nii"]


def test_a_case_is_compared_with_few_names_of_a_large_folder(tmp_path):
    touch(tmp_path, *(f"site{n % 3}_{n}_ct.nii" for n in range(300)))
    listings = Listings()
    assert listings.containing(tmp_path, ["", "_17_", "ct"]) == ["site2_17_ct.nii"]
    matches = Pattern("*_{n}_*.nii", tmp_path).matches({"n": "17"}, listings)
    assert [match.path.name for match in matches] == ["site2_17_ct.nii"]
