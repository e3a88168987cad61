"""Train 3D and 2.5D U-Nets on medical scans.

The names here are the public Python API. Every other module is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from segtrain.errors import SegtrainError

if TYPE_CHECKING:
    from segtrain.commands.predict import predict
    from segtrain.commands.train import train
    from segtrain.commands.validate import validate
    from segtrain.config import load_config
    from segtrain.inference.predictor import Predictor

__all__ = ["Predictor", "SegtrainError", "load_config", "predict", "train", "validate"]

# Imported on first use, because torch takes seconds and `segtrain --help` has no need of it.
_HOMES = {
    "load_config": "segtrain.config",
    "predict": "segtrain.commands.predict",
    "Predictor": "segtrain.inference.predictor",
    "train": "segtrain.commands.train",
    "validate": "segtrain.commands.validate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'segtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
