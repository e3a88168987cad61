"""The user's settings: read from YAML and overrides, validated, and frozen."""

from segtrain.config.loading import apply_overrides, dump_config, load_config, with_defaults
from segtrain.config.models import (
    Config,
    DataConfig,
    EngineConfig,
    LossConfig,
    ModelConfig,
    TrainConfig,
)
from segtrain.config.values import IntensityWindow
