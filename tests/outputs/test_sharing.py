"""A model file or a mask stores no folder path, and nothing that could confirm a guessed one."""

import shutil
import zlib
from pathlib import Path

import segtrain
from segtrain.events import ignore_event
from segtrain.hashing import digest
from segtrain.model.model_file import ModelFile, read_model_file, write_model
from segtrain.outputs import Tag, is_own, read_tag
from segtrain.plan import External, Factory, LossCode
from segtrain.runs.folder import Run
from segtrain.runs.provenance import Provenance
from tests.commands import sites
from tests.inference.builders import blobs, make_plan, saved, thresholding


def test_another_account_gets_another_digest_for_the_same_path(tmp_path, monkeypatch):
    model, origins = saved(thresholding(), tmp_path / "model.safetensors"), []
    for seed, account in enumerate(["owner", "owner", "reader"]):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / account))
        scan = sites.save(tmp_path / "Jane_Doe/ct.nii", blobs((9, 8, 6), seed))
        [prediction] = segtrain.predict(scan, model, tmp_path / str(seed), on_event=ignore_event)
        origins.append(read_tag(prediction.masks[0]).origin)
    assert len(origins[0] & origins[1]) == 1
    assert not origins[0] & origins[2]


def test_a_model_file_names_custom_code_and_only_its_run_knows_the_folder(tmp_path):
    home, plan, run = tmp_path / "jane_doe", make_plan(), Run(tmp_path / "run")
    options = {"weights": [str(home / "start.pt")], "hub": "maker/model", "other": r"D:\jane_doe\x"}
    network = Factory(reference=f"{home}/net.py:build", options=options)
    loss = LossCode(factory=Factory(reference=f"{home}/loss.py:make"), is_planar=False)
    plan = plan.replace(
        network=plan.network.replace(external=External(factory=network)),
        loss=plan.loss.replace(type="own", own=loss),
    )
    run.write_plan(plan)
    write_model(run.model, ModelFile(run.model, plan, {}, frozenset(), Provenance()))
    assert b"jane_doe" not in run.model.read_bytes()
    assert read_model_file(run.model).plan.network.custom_factory == network
    alone = read_model_file(Path(shutil.copy(run.model, tmp_path))).plan.network.custom_factory
    assert alone.file == tmp_path / "net.py"
    assert alone.options == {"weights": ["start.pt"], "hub": "maker/model", "other": "x"}


def test_a_tag_of_format_2_is_read(tmp_path):
    origin = [digest("content"), digest("place")]
    start, rest = f"NRRD0004\n# segtrain:mask:{','.join(origin)}:".encode(), b"\ntype: uint8\n"
    path = tmp_path / "mask.nrrd"
    path.write_bytes(start + b"%08x" % zlib.crc32(start + rest[4:]) + rest)
    assert read_tag(path) == Tag("mask", frozenset(origin))
    assert is_own(path, "mask", frozenset(origin[:1]))
