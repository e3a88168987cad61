"""nnU-Net's logits for a patch of a scan: MODEL_FOLDER OUTPUT.npz FOLDS CHANNEL_FILE...

The file holds the preprocessed `image`, the `patch` from its middle, and each fold's `logits`.
"""

import sys

import numpy as np
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor


def main(folder: str, output: str, folds: str, *files: str) -> None:
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(folder, folds.split(","))
    settings = predictor.configuration_manager
    image, *_ = settings.preprocessor_class(verbose=False).run_case(
        list(files), None, predictor.plans_manager, settings, predictor.dataset_json
    )
    shape = [1, *settings.patch_size][-3:]
    padded = pad_nd_image(image, shape)
    starts = [(size - side) // 2 for size, side in zip(padded.shape[1:], shape, strict=True)]
    patch = padded[:, *(slice(s, s + side) for s, side in zip(starts, shape, strict=True))]
    batch = torch.from_numpy(patch).reshape(1, len(patch), *settings.patch_size)
    logits = []
    for weights in predictor.list_of_parameters:
        predictor.network.load_state_dict(weights)
        with torch.no_grad():
            logits.append(predictor.network.eval()(batch).reshape(-1, *shape).numpy())
    np.savez(output, image=image, patch=patch, logits=logits)


if __name__ == "__main__":
    main(*sys.argv[1:])
