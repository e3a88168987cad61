"""The model file: the weights and the plan, which is all that predicting needs."""

from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from isal.isal_zlib import crc32

from segtrain.errors import InputError
from segtrain.files import atomic_write
from segtrain.model.building import build_network
from segtrain.plan import Plan


@dataclass(frozen=True)
class Model:
    plan: Plan
    network: torch.nn.Module
    trained_on: frozenset[str] = frozenset()  # digests of the training images; no names


def _checksum(weights: dict[str, torch.Tensor]) -> str:
    value = 0
    for name in sorted(weights):
        value = crc32(weights[name].numpy().tobytes(), value)
    return f"{value:08x}"


def write_model(path: Path, model: Model) -> None:
    weights = {name: t.cpu().contiguous() for name, t in model.network.state_dict().items()}
    metadata = {
        "plan": model.plan.replace(split=None).model_dump_json(),
        "trained_on": " ".join(sorted(model.trained_on)),
        "crc32": _checksum(weights),
    }
    with atomic_write(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights, metadata))


def read_model(path: Path) -> Model:
    remedy = "Copy it again, or run `segtrain train` to rewrite it from the run's checkpoint."
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            plan = Plan.parse(metadata["plan"], path)
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if _checksum(weights) != metadata["crc32"]:
            raise InputError(f"{path} is damaged: its weights fail their checksum. {remedy}")
        with torch.device("meta"):
            network = build_network(plan.network)
        network.load_state_dict(weights, assign=True)
        return Model(plan, network.eval(), frozenset(metadata["trained_on"].split()))
    except (safetensors.SafetensorError, OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is no segtrain model file. {remedy}") from error
