"""nnU-Net's own planner, trainer and predictor, with its schedule cut to fit a time.

It runs in .venv-nnunet. benchmarks/training_peers.py makes the folders and sets their variables.
Without --times, it only plans and preprocesses.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from budget import parse_arguments, spend
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

CONFIGURATION = "3d_fullres"
DATASET = "Dataset001_Bench"


def prepare(spacing_mm: float | None) -> None:
    workers = min(8, os.cpu_count())
    planning.extract_fingerprints([1], num_processes=workers, verbose=False)
    planning.plan_experiments([1], overwrite_target_spacing=spacing_mm and [spacing_mm] * 3)
    planning.preprocess([1], configurations=[CONFIGURATION], num_processes=[workers])


def train(progress: Iterable[float], batch_size: int) -> nnUNetTrainer:
    folder = Path(os.environ["nnUNet_preprocessed"]) / DATASET  # noqa: SIM112
    plans = json.loads((folder / "nnUNetPlans.json").read_text()) | {"continue_training": False}
    plans["configurations"][CONFIGURATION]["batch_size"] = batch_size
    description = json.loads((folder / "dataset.json").read_text())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # As nnUNetv2_train does.
    torch.set_num_threads(1 if device.type == "cuda" else os.cpu_count())
    torch.backends.cudnn.benchmark = True

    trainer = nnUNetTrainer(plans, CONFIGURATION, 0, description, device)
    trainer.on_train_start()
    trainer.network.train()
    for spent in progress:
        trainer.lr_scheduler.step(int(trainer.num_epochs * spent))
        trainer.train_step(next(trainer.dataloader_train))
    trainer.on_train_end()
    return trainer


def predict(trainer: nnUNetTrainer, masks: Path) -> None:
    trainer.set_deep_supervision_enabled(False)
    network = getattr(trainer.network, "_orig_mod", trainer.network)
    predictor = nnUNetPredictor(use_mirroring=False, device=trainer.device, allow_tqdm=False)
    predictor.manual_initialization(
        network,
        trainer.plans_manager,
        trainer.configuration_manager,
        [network.state_dict()],
        trainer.dataset_json,
        "nnUNetTrainer",
        None,
    )
    images = Path(os.environ["nnUNet_raw"]) / DATASET / "imagesTr"  # noqa: SIM112
    reader = trainer.plans_manager.image_reader_writer_class()
    for case in trainer.do_split()[1]:
        image, properties = reader.read_images(sorted(map(str, images.glob(f"{case}_????.*"))))
        predictor.predict_single_npy_array(image, properties, None, str(masks / case))


def main() -> None:
    arguments = parse_arguments(__doc__)
    if arguments.times is None:
        prepare(arguments.spacing)
        return
    trainer = train(spend(arguments), arguments.batch_size)
    if arguments.masks:
        predict(trainer, arguments.masks)


if __name__ == "__main__":
    main()
