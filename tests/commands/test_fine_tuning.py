import json

import numpy as np
import pytest
import torch

from segtrain.errors import InputError
from segtrain.model.model_file import read_model
from tests.commands import sites
from tests.commands.sites import Heard, trained


def test_the_network_is_kept_and_classes_are_reused_by_name(site_run, tmp_path):
    root, heard = sites.write_site(tmp_path / "new", range(2), values=(7, 5)), Heard()
    classes = "data.classes={cyst: 3, lesion: 5, organ: 7}"
    settings = "model.features=auto", "data.spacing=auto", "train.steps=1", "train.lr=1e-9"
    result = trained(root, f"train.init_from={site_run}", classes, *settings, on_event=heard)
    assert heard.notes("Outputs reused: lesion, organ. Outputs that start afresh: cyst.")
    source, tuned = (read_model(run / "model.safetensors") for run in (site_run, result.run))
    assert tuned.plan.preprocessing == source.plan.preprocessing
    ours = tuned.network.state_dict()
    for name, theirs in source.network.state_dict().items():
        kept = ours[name][[0, 3, 2]] if name.startswith("head.") else ours[name]
        np.testing.assert_allclose(kept, theirs, atol=1e-6)
    assert heard.warnings("1 of these 1 cases were trained on"), "by the source model"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.features=4,4"], r"its model.features is \(8, 8\), not \(4, 4\)"),
        (["model.type=unet2.5d", "train.patch=16"], "its model.type is unet3d, not unet2.5d"),
        (["data.spacing=1"], "its data.spacing is native"),
        (["data.modality=ct"], r"its channels are \[mr\], and the data's are \[ct\]"),
        (["data.window={center: 0, width: 9}"], "its data.window is different"),
        (["train.init_from=nowhere"], "nowhere does not exist"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(site_run, tmp_path, overrides, message):
    root = sites.write_site(tmp_path / "new", range(2))
    with pytest.raises(InputError, match=message):
        trained(root, f"train.init_from={site_run}", *overrides)
    assert not (tmp_path / "runs" / "new").exists()


def two_channels(root, names, scale=1):
    """A CT, and a PET in SUV times `scale`, each under the name that dataset.json gives it."""
    for seed in range(2):
        mask = sites.blocks(seed)
        ct = sites.shaded(mask, seed, (-1000, 40, 90))
        images = {"ct": ct, "pet": np.abs(sites.shaded(mask, seed, (100, 500, 900))) / 100 * scale}
        for number, kind in enumerate(names):
            sites.save(root / f"imagesTr/c{seed}_000{number}.nii.gz", images[kind])
        sites.save(root / f"labelsTr/c{seed}.nii.gz", mask)
    labels = {"background": 0, "organ": 1, "lesion": 2}
    declared = {"channel_names": dict(enumerate(names.values())), "labels": labels}
    (root / "dataset.json").write_text(json.dumps(declared))
    return root


def briefly(root, *overrides):
    settings = "train.steps=1", "train.lr=1e-9", "data.fold=all"
    return read_model(trained(root, *settings, *overrides).run / "model.safetensors")


def test_channels_go_by_name_in_any_order(tmp_path):
    source = briefly(two_channels(tmp_path / "source", {"ct": "CT", "pet": "PET"}))
    site = two_channels(tmp_path / "site", {"pet": "SUV", "ct": "CTres"})
    tuned = briefly(site, f"train.init_from={tmp_path}/runs/source")
    ours, theirs = (own.plan.preprocessing.channels for own in (tuned, source))
    assert [(c.name, c.scaling) for c in ours] == [("SUV", None), ("CTres", theirs[0].scaling)]
    image = torch.randn(1, 2, 8, 16, 16, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(tuned.network(image.flip(1)), source.network(image), atol=1e-4)


def test_suv_that_is_called_ct_is_known_by_its_values(tmp_path):
    source = briefly(two_channels(tmp_path / "source", {"ct": "CT", "pet": "CT"}))
    start = f"train.init_from={tmp_path}/runs/source"
    tuned = briefly(two_channels(tmp_path / "site", {"ct": "CT", "pet": "SUV"}), start)
    suv = source.plan.preprocessing.channels[1].replace(name="SUV", modality="pet")
    assert tuned.plan.preprocessing.channels[1] == suv
    with pytest.raises(InputError, match="its window for PET is in other units"):
        briefly(two_channels(tmp_path / "bq", {"ct": "CT", "pet": "PET"}, scale=3000), start)
    with pytest.raises(InputError, match=r"the data's are \[pet, ct\]"):
        briefly(two_channels(tmp_path / "swapped", {"pet": "SUV", "ct": "CT"}), start)


@pytest.mark.parametrize(
    "network",
    [[], ["model.type=unet2.5d", "train.patch=16", "model.residual=yes"]],
    ids=["3D", "residual 2.5D"],
)
def test_a_new_channel_starts_with_no_effect_and_a_lost_one_is_dropped(tmp_path, network):
    ct_only = two_channels(tmp_path / "source", {"ct": "CT"})
    source = briefly(
        ct_only, "data.images=imagesTr/{id}_0000.nii.gz", "data.labels=labelsTr/{id}", *network
    )
    assert [channel.name for channel in source.plan.preprocessing.channels] == ["image"]
    site, window = (
        two_channels(tmp_path / "site", {"pet": "PET", "ct": "CT"}),
        "{center: 5, width: 9}",
    )
    start = f"train.init_from={tmp_path}/runs/source"
    tuned = briefly(site, start, f"data.window.PET={window}", *network)
    pet, ct = tuned.plan.preprocessing.channels
    assert (pet.scaling.mean, ct.scaling) == (5, source.plan.preprocessing.channels[0].scaling)
    image = torch.randn(1, 2, *source.plan.patch, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(tuned.network(image), source.network(image[:, 1:]), atol=1e-4)

    back = briefly(ct_only, "name=back", f"train.init_from={tmp_path}/runs/site", *network)
    assert torch.allclose(back.network(image[:, 1:]), source.network(image[:, 1:]), atol=1e-4)


def test_a_source_with_no_channel_in_common_is_refused(site_run, tmp_path):
    site = two_channels(tmp_path / "site", {"pet": "T1", "ct": "FLAIR"})
    with pytest.raises(InputError, match="T1, FLAIR and the model's are image, so none is known"):
        briefly(site, f"train.init_from={site_run}")
