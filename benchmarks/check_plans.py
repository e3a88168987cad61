"""Plan the three hard jobs of configs/ for a GPU, on phantoms of their true sizes.

    python -m benchmarks.check_plans [--slices 1000] [--shrink 2]

Then compare each job's fp32 estimate with the peak that the CPU's allocator reports, with the
patch's sides divided by --shrink. At --shrink 1, that takes about 10 GB of memory.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.processes import ROOT
from segtrain import load_config
from segtrain.commands.plan import plan
from segtrain.data.phantoms import phantom
from segtrain.device import GIB, find_device
from segtrain.events import ignore_event
from segtrain.geometry import Volume
from segtrain.io import write_image
from segtrain.model.building import seeded_network
from segtrain.planning.memory import blank_batch, estimate_footprint, measure_peak
from segtrain.step.distributed import Ranks
from segtrain.step.engine import Engine
from segtrain.step.execution import Execution

CONFIGS = ROOT / "configs"
MAX_ERROR = 0.1


def write_data(folder, shapes, spacing_mm, channels, classes):
    """Phantoms whose foreground is divided into `classes` slabs."""
    for number, shape in enumerate(shapes):
        image, mask = phantom(number, shape, spacing_mm)
        for channel in range(len(channels)):
            write_image(folder / "imagesTr" / f"case_{number}_{channel:04}.nii.gz", image)
        slabs = (1 + np.arange(shape[2]) // 8 % classes).astype(np.uint8)
        labels = Volume((mask.array > 0) * slabs, mask.grid)
        write_image(folder / "labelsTr" / f"case_{number}.nii.gz", labels)
    description = {
        "channel_names": dict(enumerate(channels)),
        "labels": {"background": 0} | {f"class_{n}": n for n in range(1, classes + 1)},
        "file_ending": ".nii.gz",
    }
    (folder / "dataset.json").write_text(json.dumps(description))


def data_by_config(slices):
    """Return `write_data`'s arguments for each config. The longest CT has `slices` slices."""
    return {
        "brain_mri_3d": ([(240, 240, 155)] * 2, (1, 1, 1), ["FLAIR", "T1", "T1c", "T2"], 6),
        "abdomen_ct_25d": ([(512, 512, slices), (512, 512, 60)], (0.8, 0.8, 1), ["CT"], 1),
        "patch128_16gb": ([(256, 256, 192)] * 2, (1, 1, 1), ["CT"], 2),
    }


def plan_for_a_gpu(name, folder, memory):
    settings = [f"data.root={folder / name}", f"output={folder}", "data.folds=2"]
    settings += ["engine.device=cuda", f"engine.memory={memory}"]
    report = plan(load_config(CONFIGS / f"{name}.yaml", settings), ignore_event)
    print(
        f"{name} in {memory}: {report.fit.execution}; estimated peak "
        f"{report.fit.footprint.peak / GIB:.2f} GiB of {report.device.available_bytes / GIB:.2f}"
    )
    return report.plan


def estimate_holds(name, planned, shrink):
    kept = bool(planned.network.slices)
    patch = (*planned.patch[:kept], *(side // shrink for side in planned.patch[kept:]))
    planned, cpu = planned.replace(patch=patch), find_device("cpu", "auto", ignore_event)
    execution = Execution(precision="fp32", micro_batch=planned.recipe.batch_size)

    def two_steps():
        engine = Engine(planned, seeded_network(planned.network, 0), cpu, execution, Ranks())
        batch = blank_batch(planned)
        batch.images.normal_()
        for _ in range(2):
            engine.step(batch, 1e-3)

    estimated = estimate_footprint(planned, execution, cpu).peak
    measured = measure_peak(two_steps, cpu)
    print(
        f"{name} in fp32 on the CPU, patch {patch[::-1]}: estimated {estimated / GIB:.3f} GiB, "
        f"measured {measured / GIB:.3f} ({estimated / measured - 1:+.1%})"
    )
    return abs(estimated / measured - 1) <= MAX_ERROR


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--slices", type=int, default=1000, help="of the longest CT series")
    parser.add_argument("--shrink", type=int, default=2, choices=(1, 2))
    options = parser.parse_args()
    plans = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, data in data_by_config(options.slices).items():
            write_data(folder / name, *data)
            plans[name] = plan_for_a_gpu(name, folder, "16GB")
        plan_for_a_gpu("patch128_16gb", folder, "4GB")
    holds = [estimate_holds(name, planned, options.shrink) for name, planned in plans.items()]
    return int(not all(holds))


if __name__ == "__main__":
    sys.exit(main())
