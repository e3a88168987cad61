import numpy as np
import pytest

from segtrain import Predictor
from segtrain.errors import InputError
from segtrain.model.modelfile import read_model
from tests.workflows import sites
from tests.workflows.sites import Heard, trained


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
        (["data.window={center: 0, width: 9}"], "its data.window is another"),
        (["train.init_from=nowhere"], "nowhere does not exist"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(site_run, tmp_path, overrides, message):
    root = sites.write_site(tmp_path / "new", range(2))
    with pytest.raises(InputError, match=message):
        trained(root, f"train.init_from={site_run}", *overrides)
    assert not (tmp_path / "runs" / "new").exists()


def test_channels_take_the_new_names_and_are_never_swapped(tmp_path):
    root = sites.write_site(tmp_path / "site", range(2))

    heard = Heard()

    def tuned(first, second, *overrides):
        images = (f"data.images.{name}=images/{{id}}" for name in (first, second))
        settings = "data.labels=masks/{id}", "train.steps=1", "data.fold=all", f"name={first}"
        return trained(root, *images, *settings, *overrides, on_event=heard).run

    source = f"train.init_from={tuned('flair', 't1')}"
    with pytest.raises(InputError, match="its channels in the order flair, t1"):
        tuned("T1", "flair", source)
    assert Predictor(tuned("t2", "flair", source)).channels == ("t2", "flair")
    assert heard.warnings("so flair starts from another channel's weights")
