import os
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Tests run in parallel, a process a core, and their tensors are too small to share out.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# So that `precision: auto` is fp32 on every CPU. tests/step/test_cpu_bf16.py covers the others.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")


@pytest.fixture(scope="session", autouse=True)
def _own_user_state(tmp_path_factory):
    """Tests leave nothing in the home folder."""
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path_factory.mktemp("state"))):
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real scans in ../shared/data are absent")
    return folder


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The config of a tiny run on four phantoms."""
    from tests.training.builders import write_tiny_job

    return write_tiny_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="session")
def site_run(tmp_path_factory):
    """A finished run of two classes, beside its data. Tests that write to it must copy it.

    It trains on c0 to c2. The held-out c3 and c4 also show a stray speck that looks like the organ.
    Two patients count as evidence here, so that its model removes the organ's strays.
    """
    from tests.commands import sites

    root = sites.write_site(tmp_path_factory.mktemp("project") / "site", range(3))
    for seed in (3, 4):
        sites.write_case(root, f"c{seed}", *sites.with_a_stray(seed))
    (root / "cases.csv").write_text("id,split\nc0,train\nc1,train\nc2,train\nc3,val\nc4,val\n")
    with mock.patch("segtrain.inference.postprocessing.SIGNIFICANCE", 0.25):
        return sites.trained(root, f"data.table={root / 'cases.csv'}", sites.CLASSES).run


@pytest.fixture
def project(site_run, tmp_path, monkeypatch):
    """The working directory, with a copy of `site_run` in runs/site and of its data in site."""
    folder = shutil.copytree(site_run.parents[1], tmp_path / "project")
    config = folder / "runs" / "site" / "config.yaml"
    config.write_text(config.read_text().replace(site_run.parents[1].as_posix(), folder.as_posix()))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def scans_read(monkeypatch):
    """How often each image file is read, by its name."""
    from segtrain.io import read_scan

    counts = Counter()

    def counting(path, *how):
        counts[path.name] += 1
        return read_scan(path, *how)

    monkeypatch.setattr("segtrain.data.images.read_scan", counting)
    return counts
