import gzip
import random
import unicodedata
from pathlib import Path

import pytest

from segtrain.data.discovery.prediction_inputs import find_inputs
from segtrain.errors import InputError
from segtrain.inference.outputs import Destinations
from tests.commands.sites import Heard, contents

LONG = "長" * 60
STEMS = ["a", "A", "a_2", "a_pred", "a.extra", "\u00e9", "e\u0301", "\u00c9", "a?", "a*", "a_"]
STEMS += [f"{LONG}1", f"{LONG}2", "organ", "p_a", "b_0000", "b", "con", "\udcfc"]
FOLDERS = ["", "", "p", "P", "q/p", "a", "a.NII.gz", "out"]
ENDINGS = [
    {".nii.gz": "mask"},
    {".nii.gz": "mask", ".extra.nii.gz": "extra"},
    {"/organ.nii.gz": "class", "/a.nii.gz": "class"},
]


def on_a_mac(path):
    return unicodedata.normalize("NFC", str(path)).lower()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content))


@pytest.mark.parametrize("seed", range(30))
def test_no_file_is_lost_and_no_scan_is_skipped_silently(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _: None)
    draw = random.Random(seed)
    stems, folders = draw.sample(STEMS, 3) + STEMS[:2], draw.sample(FOLDERS, 3)
    scans = {
        Path("in", draw.choice(folders), draw.choice(stems) + draw.choice([".nii.gz", ".nii"]))
        for _ in range(9)
    }
    scans = sorted(scans)
    for number, scan in enumerate(scans):
        write(scan, b"scan %d" % number)
    output, endings = Path(draw.choice(["out", "in", "in/out", "in/p"])), draw.choice(ENDINGS)
    before, owners = contents(Path()), {}

    for _ in range(3):
        some = draw.sample(scans, draw.randint(1, len(scans)))
        texts, meant = draw.choice(
            [(["in"], scans), (["in/**/*.nii*"], scans), (list(map(str, some)), some)]
        )
        heard, written = Heard(), []
        try:
            found = find_inputs(texts, {}, ["ct"], output, ".nii.gz", list(endings), heard)
        except InputError:  # All the scans are in the output folder.
            found = []
        destinations = Destinations(output, endings, found)
        for scan in found:
            for ending in endings:
                write(Path("stage", scan.name + ending), b"mask")
            name = destinations.deliver(Path("stage"), scan.name)
            for path in (output / (name + ending) for ending in endings):
                assert owners.setdefault(path, scan.images) == scan.images
                assert gzip.decompress(path.read_bytes()) == b"mask"
                written.append(on_a_mac(path))
            assert name == scan.name or destinations.warnings.pop()

        inputs = [image for scan in found for image in scan.images]
        assert len(set(written)) == len(written)
        assert not set(written) & set(map(on_a_mac, inputs))
        assert before.items() <= contents(Path()).items()
        assert all(scan in inputs or heard.warnings(str(scan)) for scan in meant)
        assert set(inputs) <= set(meant)
