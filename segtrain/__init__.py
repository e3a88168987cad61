"""Train 3D and 2.5D U-Nets on medical scans.

The names in `__all__` are the public Python API. Every other module is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from segtrain.errors import SegtrainError
from segtrain.events import Event, Note, Progress, WarningEvent

if TYPE_CHECKING:
    from segtrain.commands.predict import predict
    from segtrain.commands.train import train
    from segtrain.commands.validate import validate
    from segtrain.config import Config, load_config
    from segtrain.evaluation.results import Result
    from segtrain.inference.pipeline import Prediction
    from segtrain.inference.predictor import DetailedPrediction, Predictor

__all__ = [
    "Config",
    "DetailedPrediction",
    "Event",
    "Note",
    "Prediction",
    "Predictor",
    "Progress",
    "Result",
    "SegtrainError",
    "WarningEvent",
    "load_config",
    "predict",
    "train",
    "validate",
]

# These are imported on first use, because torch takes seconds and `segtrain --help` needs none.
_LAZY_MODULES = {
    "Config": "segtrain.config",
    "DetailedPrediction": "segtrain.inference.predictor",
    "Prediction": "segtrain.inference.pipeline",
    "Predictor": "segtrain.inference.predictor",
    "Result": "segtrain.evaluation.results",
    "load_config": "segtrain.config",
    "predict": "segtrain.commands.predict",
    "train": "segtrain.commands.train",
    "validate": "segtrain.commands.validate",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'segtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
