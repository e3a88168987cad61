import errno

import pytest

from segtrain.errors import InputError, SegtrainError
from segtrain.files import atomic_write, read_text, write_text


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left"), SegtrainError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, failure, seen):
    def write_half():
        with atomic_write(path) as partial:
            partial.write_text("ne")
            assert partial.name.endswith(".nii.gz")
            raise failure

    write_text(path := tmp_path / "new" / "mask.nii.gz", "old")
    with pytest.raises(seen):
        write_half()
    assert {file: file.read_text() for file in path.parent.iterdir()} == {path: "old"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes("Müller\r\n€\rx\n".encode(encoding))
    assert read_text(tmp_path / "text") == "Müller\n€\nx\n"


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent"):
        read_text(tmp_path / "absent")
