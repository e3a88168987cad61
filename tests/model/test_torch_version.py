import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from segtrain.errors import InputError
from segtrain.model import require_supported_torch

LATER_TORCH = """
import sys, torch
torch.__version__ = "2.16.0+cu132"
del torch.jit.interface
from segtrain.commands.main import run
for command in (["train", sys.argv[1]], ["validate"], ["predict", "a.nii"], ["demo"], ["selftest"]):
    print(run(command))
"""


@pytest.mark.parametrize("version", ["2.9.1", "2.10.0", "2.11.0", "2.15.3+cpu", "2.16.0", "3.0.0"])
def test_the_check_agrees_with_the_declared_bounds(version):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (declared,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "torch")
    if version in declared.specifier:
        require_supported_torch(version)
    else:
        with pytest.raises(InputError, match=r"works with 2\.11 to 2\.15"):
            require_supported_torch(version)


def test_a_newer_torch_gives_a_one_line_error_from_each_command(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", LATER_TORCH, tmp_path], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["2"] * 5
    line = (
        "error: torch 2.16.0+cu132 is installed, and segtrain works with 2.11 to 2.15. "
        'Run: pip install "torch==2.15.*"'
    )
    assert done.stderr.splitlines() == [line] * 5
