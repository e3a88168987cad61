"""Count the GPU operations and host waits of a prediction, apart from those in the network.

It predicts the CT of `benchmarks.predict` on the simulated device. Batches and slabs are sized for
the real U-Net on a 16 GB GPU, but a single layer replaces that network to save time.
"""

import itertools
import tempfile
from pathlib import Path

from benchmarks.predict_inputs import TARGET_MM, make_plan, write_scan
from segtrain.device import GIB
from segtrain.device.rules import available_tensor_bytes
from segtrain.io import read_scan
from segtrain.model.building import seeded_network
from segtrain.model.model_file import Model
from tests.simulated.check_prediction import count_outside_the_network, fusing

CLASSES = 30
PATCHES = {"3D, 128^3": (128, 128, 128), "2.5D, 256^2": (3, 256, 256), "2.5D, 128^2": (3, 128, 128)}


def model_for(patch: tuple[int, int, int], spacing_mm: float | None, activation: str) -> Model:
    plan = make_plan("unet", CLASSES, 128)
    slices = patch[0] if patch[0] < patch[1] else None
    network = plan.network.replace(slices=slices, out_channels=CLASSES - (activation == "sigmoid"))
    plan = plan.replace(
        patch=patch,
        network=network,
        loss=plan.loss.replace(activation=activation),
        preprocessing=plan.preprocessing.replace(spacing_mm=(spacing_mm,) * 3),
    )
    layer = network.replace(stages=make_plan("layer", CLASSES, 128).network.stages)
    return Model(plan, seeded_network(layer, seed=0))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ct.nii.gz")
        write_scan(path, (512, 512, 300), CLASSES)
        image = read_scan(path).volume
    device = fusing(available_tensor_bytes("cuda", 16 * GIB))
    for name, spacing_mm, activation in itertools.product(
        PATCHES, (TARGET_MM, None), ("softmax", "sigmoid")
    ):
        model = model_for(PATCHES[name], spacing_mm, activation)
        operations, waits = count_outside_the_network(model, image, device)
        spacing = f"{spacing_mm} mm" if spacing_mm else "native"
        print(
            f"{name:12} {spacing:7} {activation} {operations:6,} operations {waits:3} waits",
            flush=True,
        )


if __name__ == "__main__":
    main()
