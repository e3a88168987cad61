import pytest

from segtrain.data.discovery.table import read_table
from segtrain.errors import InputError

CLEAN = "patient_id,split\n007,train\n1.10,val\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace(",", ";").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        f"Liver cases, exported in May, by ward\n\n{CLEAN}".encode(),
        f"sep=,\n{CLEAN}".encode(),
        b"Cases;;\n;;\nPatient ID;Split;\n007;train;\n;;\n1.10;val;\n",
        b'"PatientID" , "split"\n "007" , train\n1.10\xc2\xa0,val',
        b'patient-id,split\n="007",train\n# a remark\npatient-id,split\n1.10,val',
    ],
)
def test_a_table_as_spreadsheets_save_it_equals_the_clean_one(tmp_path, content):
    (tmp_path / "cases.csv").write_bytes(content)
    assert [row.cells for row in read_table(tmp_path / "cases.csv", {"patientid"}).rows] == [
        {"patientid": "007", "split": "train"},
        {"patientid": "1.10", "split": "val"},
    ]


def test_one_column_under_a_title_keeps_its_line_numbers(tmp_path):
    (tmp_path / "cases.csv").write_text("Our cases, 2 of them\npatient\n\na\nb\n")
    rows = read_table(tmp_path / "cases.csv", {"patient"}).rows
    assert [(row.line, row.cells["patient"]) for row in rows] == [(4, "a"), (5, "b")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "is empty"),
        (b"id,split\n", "no row"),
        (b"PK\x03\x04\x14\x00", "Save it as CSV"),
        (b"id,split,Split\na,train,val\n", "twice"),
        (b"id,split\na,train\nb,c,val\n", "line 3 has 3 cells"),
        (b'id,split\n"a,train\nb,val\n', "line 2: .*quotes"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, content, message):
    (tmp_path / "cases.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "cases.csv")
