"""Translating nnU-Net's architecture into a `Network`, and its weights into segtrain's names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveInt, model_validator
from torch import Tensor, nn

from segtrain.data.discovery.layouts import read_json
from segtrain.errors import InputError, join_truncated
from segtrain.model.building import build_network
from segtrain.model.unet import LEAK
from segtrain.nnunet.files import RESTORE, Checkpoint, Configuration, parse
from segtrain.plan import Network, Stage

IS_RESIDUAL = {"PlainConvUNet": False, "ResidualEncoderUNet": True}
REMEDY = (
    "Only nnU-Net's PlainConvUNet and ResidualEncoderUNet, with their usual layers, can be "
    "imported. To train another network in segtrain, give it as model.network."
)
# Arguments that change the output without changing any weight's shape, and their supported values.
SUPPORTED_LAYERS = {
    "norm_op": r".*\.(Instance|Batch)Norm[23]d",
    "nonlin": r".*\.LeakyReLU",
    "nonlin_first": "False",
    "negative_slope": re.escape(str(LEAK)),
    "eps": "1e-05",
    "track_running_stats": "False",
}
WRAPPER_CLASSES = ("OptimizedModule", "DistributedDataParallel")
# Aliases of other weights, and the deep supervision heads.
UNUSED_WEIGHTS = re.compile(r"decoder\.encoder\..*|.*\.all_modules\..*|decoder\.seg_layers\..*")


class _Layout(BaseModel):
    """The network's arguments in plans.json. Each is a list by stage, or one value for all."""

    n_stages: int = Field(ge=2)
    features_per_stage: PositiveInt | list[PositiveInt]
    kernel_sizes: PositiveInt | list[PositiveInt | list[PositiveInt]]
    strides: PositiveInt | list[PositiveInt | list[PositiveInt]]
    depths: PositiveInt | list[PositiveInt] = Field(
        validation_alias=AliasChoices("n_conv_per_stage", "n_blocks_per_stage")
    )
    n_conv_per_stage_decoder: PositiveInt | list[PositiveInt]
    norm_op_kwargs: dict[str, Any] | None = None
    nonlin_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _has_every_stage(self) -> Self:
        self.stages(3)  # It raises ValueError if a list has the wrong length.
        return self

    def stages(self, dims: int) -> tuple[Stage, ...]:
        count = self.n_stages
        columns = zip(
            _as_list(self.features_per_stage, count),
            _as_list(self.kernel_sizes, count),
            _as_list(self.strides, count),
            _as_list(self.depths, count),
            [*_as_list(self.n_conv_per_stage_decoder, count - 1)[::-1], 0],
            strict=True,
        )
        return tuple(
            Stage(
                features=features,
                kernel=(1, *_as_list(kernel, dims))[-3:],
                stride=(1, *_as_list(stride, dims))[-3:],
                encoder_depth=depth,
                decoder_depth=decoder_depth,
            )
            for features, kernel, stride, depth, decoder_depth in columns
        )


def _as_list(value: Any, count: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * count


def describe_network(
    configuration: Configuration, checkpoint: Checkpoint, channels: int, outputs: int, plans: Path
) -> Network:
    """Return the network that `plans` describes. Raise if it is a custom one."""
    name = configuration.architecture.network_class_name
    arguments = configuration.architecture.arch_kwargs
    package, _, kind = name.rpartition(".")
    is_builtin = package.split(".")[0] in ("", "dynamic_network_architectures")
    if kind not in IS_RESIDUAL or not is_builtin:
        raise InputError(f"{plans} names a custom network, {name}. {REMEDY}")
    built = _built_class(checkpoint)
    if built not in (None, kind):
        raise _custom_network_error(checkpoint, f"the debug.json beside it records a {built}")
    layout = parse(_Layout, arguments, f"the network in {plans}")
    layers = arguments | (layout.norm_op_kwargs or {}) | (layout.nonlin_kwargs or {})
    for key in layers.keys() & SUPPORTED_LAYERS.keys():
        if not re.fullmatch(SUPPORTED_LAYERS[key], str(layers[key])):
            raise InputError(f"{plans} names a custom network: {key} is {layers[key]}. {REMEDY}")
    dims = len(configuration.patch_size)
    # nnUNetTrainerBN switches to batch norm without recording that in the plans.
    has_batch_norm = any(name.endswith(".running_mean") for name in checkpoint.network_weights)
    network = Network(
        in_channels=channels,
        out_channels=outputs,
        slices=1 if dims == 2 else None,
        stages=layout.stages(dims),
        norm="batch" if has_batch_norm else "instance",
        residual=IS_RESIDUAL[kind],
        nnunet_blocks=True,
    )
    sides = zip(configuration.patch_size, network.divisors[-dims:], strict=True)
    if any(size % divisor for size, divisor in sides):
        raise InputError(
            f"{plans} has a patch of {configuration.patch_size}, which its network's strides do "
            f"not divide. {RESTORE}"
        )
    return network


def _built_class(checkpoint: Checkpoint) -> str | None:
    """Return the class that the trainer really built, if its debug.json records one.

    The weights cannot reveal a subclass that changes only the forward pass.
    """
    with suppress(InputError, KeyError, TypeError):
        name = str(read_json(checkpoint.path.with_name("debug.json"))["network"])
        return None if name in WRAPPER_CLASSES else name
    return None


def load_network(spec: Network, checkpoint: Checkpoint) -> nn.Module:
    """Build the network with the checkpoint's weights. Raise if any is missing or left over."""
    with torch.device("meta"):
        network = build_network(spec)
    expected = network.state_dict()
    remaining = dict(checkpoint.network_weights)
    weights: dict[str, Tensor] = {}
    for ours, theirs in _layer_names(spec):
        for name in (name for name in expected if name.rpartition(".")[0] == ours):
            source = theirs + name.removeprefix(ours)
            weight = remaining.pop(source, None)
            if weight is None and name.endswith("upsample.conv.bias"):
                weight = torch.zeros(expected[name].shape)
            if weight is None or weight.shape != expected[name].shape:
                raise _weight_error(checkpoint, source, weight, expected[name].shape)
            weights[name] = weight.to(expected[name].dtype)
        if theirs.endswith(".norm"):
            # Instance norm cancels the bias before it. Batch norm absorbs it in its running mean.
            bias = remaining.pop(f"{theirs.removesuffix('.norm')}.conv.bias", 0)
            if spec.norm == "batch":
                weights[f"{ours}.running_mean"] = weights[f"{ours}.running_mean"] - bias
    extra = [name for name in remaining if not UNUSED_WEIGHTS.fullmatch(name)]
    if extra:
        raise _custom_network_error(checkpoint, f"it also has {join_truncated(extra, 3)}")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(
            f"{checkpoint.path} has weights that are not finite: its training diverged. Move that "
            "fold out of the model folder, or train it again."
        )
    network.load_state_dict(weights, assign=True)
    return network.eval()


def _layer_names(spec: Network) -> Iterator[tuple[str, str]]:
    """Yield each layer's name in segtrain and in nnU-Net."""

    def block(ours: str, theirs: str, norm: str = "adn.N") -> list[tuple[str, str]]:
        return [(f"{ours}.conv", f"{theirs}.conv"), (f"{ours}.{norm}", f"{theirs}.norm")]

    if spec.residual:
        yield from block("encoder.0.0", "encoder.stem.convs.0")
    for level, stage in enumerate(spec.stages):
        for n in range(stage.encoder_depth):
            if not spec.residual:
                yield from block(f"encoder.{level}.{n}", f"encoder.stages.{level}.0.convs.{n}")
                continue
            ours = f"encoder.{level}.{n if level else n + 1}"  # after the stem
            theirs = f"encoder.stages.{level}.blocks.{n}"
            yield from block(f"{ours}.first", f"{theirs}.conv1")
            yield from block(f"{ours}.second", f"{theirs}.conv2", "norm")
            if level and not n and stage.features != spec.stages[level - 1].features:
                after_pool = 1 if max(stage.stride) > 1 else 0
                yield from block(
                    f"{ours}.shortcut.projection", f"{theirs}.skip.{after_pool}", "norm"
                )
    top = len(spec.stages) - 2  # nnU-Net counts its decoder's stages from the bottom.
    for level, stage in enumerate(spec.stages[:-1]):
        yield f"decoder.{level}.upsample.conv", f"decoder.transpconvs.{top - level}"
        for n in range(stage.decoder_depth):
            theirs = f"decoder.stages.{top - level}.convs.{n}"
            yield from block(f"decoder.{level}.layers.{n}", theirs)
    yield "head.conv", f"decoder.seg_layers.{top}"


def _weight_error(
    checkpoint: Checkpoint, name: str, weight: Tensor | None, shape: Sequence[int]
) -> InputError:
    if weight is None:
        return _custom_network_error(checkpoint, f"it lacks {name}")
    if name.startswith("decoder.seg_layers") and len(weight) != shape[0]:
        return InputError(
            f"{checkpoint.path} has {len(weight)} outputs, and the labels in dataset.json need "
            f"{shape[0]}. Restore the dataset.json that it was trained with. If that is the one, "
            f"the outputs are those of the custom trainer {checkpoint.trainer_name}."
        )
    return _custom_network_error(
        checkpoint, f"its {name} is {list(weight.shape)}, and not {list(shape)}"
    )


def _custom_network_error(checkpoint: Checkpoint, difference: str) -> InputError:
    return InputError(
        f"{checkpoint.path} holds another network than plans.json describes: {difference}. That "
        f"is a custom network of the trainer {checkpoint.trainer_name}, unless the plans were "
        f"changed after training. {REMEDY}"
    )
