"""What lies round a process: folders with the names of modules, a cluster, another system."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import segtrain
from segtrain.device import process_bytes
from segtrain.errors import InputError
from segtrain.step.distributed import is_rank_zero, join_ranks
from tests.data.discovery.trees import write_series

SCRIPT = "import pathlib, segtrain.io; segtrain.io.read_scan(pathlib.Path('dl/ct')); import dl"


@pytest.mark.parametrize(
    "arguments", [["-m", "segtrain", "convert", "dl/ct", "a.nii"], ["-c", SCRIPT]]
)
def test_dicom_is_read_beside_a_folder_named_dl(tmp_path, arguments):
    write_series(tmp_path / "dl/ct")
    environment = os.environ | {"PYTHONPATH": str(Path(segtrain.__file__).parents[1])}
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    ("variables", "refusal"),
    [
        ({"WORLD_SIZE": "2"}, None),
        ({"WORLD_SIZE": "", "RANK": "0"}, None),
        ({"RANK": "3"}, None),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "not MASTER_ADDR or MASTER_PORT"),
        ({"WORLD_SIZE": "2", "RANK": "-1"}, "RANK is -1"),
        ({"WORLD_SIZE": "two", "RANK": "1"}, "WORLD_SIZE is two"),
    ],
)
def test_a_cluster_s_variables_without_a_launcher(monkeypatch, variables, refusal):
    monkeypatch.setattr("os.environ", variables)
    if refusal:
        with pytest.raises(InputError, match=refusal):
            is_rank_zero()
    else:
        with join_ranks(None) as ranks:
            assert (ranks.count, is_rank_zero()) == (1, True)


@pytest.mark.parametrize(
    "figures",
    [{"rss": 900, "shared": 700}, {"rss": 900, "private": 200}, {"rss": 200, "private": 900}],
    ids=["Linux", "Windows", "Windows, paged out"],
)
def test_mapped_pages_are_not_memory_in_use(monkeypatch, figures):
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(**figures))
    assert process_bytes() == 200
