"""What the user asked for: read from YAML and overrides, checked, and frozen."""

from segtrain.config.loading import apply_overrides, dump_config, load_config
from segtrain.config.models import (
    Config,
    DataConfig,
    EngineConfig,
    LossConfig,
    ModelConfig,
    TrainConfig,
)
from segtrain.config.scan_values import Window
from segtrain.config.units import format_bytes, format_duration, parse_bytes, parse_duration

__all__ = [
    "Config",
    "DataConfig",
    "EngineConfig",
    "LossConfig",
    "ModelConfig",
    "TrainConfig",
    "Window",
    "apply_overrides",
    "dump_config",
    "format_bytes",
    "format_duration",
    "load_config",
    "parse_bytes",
    "parse_duration",
]
