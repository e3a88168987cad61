"""Reading and writing the model file, which holds all that prediction needs: weights and plan.

The checkpoint of an unfinished run can be read in its place.
"""

import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import JsonValue

from segtrain.custom.loading import prepare_import, require_trust
from segtrain.device.randomness import seeded
from segtrain.errors import InputError
from segtrain.events import OnEvent, ignore_event
from segtrain.hashing import checksum
from segtrain.model.building import build_network, seeded_network
from segtrain.outputs import staged
from segtrain.plan import Factory, Network, Plan
from segtrain.runs.budget import State
from segtrain.runs.folder import Run
from segtrain.runs.migration import migrate_checkpoint
from segtrain.runs.provenance import ModelHeader, Provenance

PROBE_SIZE = 16
PROBE_TOLERANCE = 1e-3  # Relative to the largest logit. Processors round differently.

Weights = dict[str, torch.Tensor]
REMEDY = "Copy it again, or run `segtrain train` to rewrite it from the run's checkpoint."


@dataclass(frozen=True)
class Model:
    """A network with its weights loaded, and the plan that it was trained with."""

    plan: Plan
    network: torch.nn.Module
    trained_on: frozenset[str] = frozenset()  # digests of the training images, not their names
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def weights(self) -> Weights:
        return self.network.state_dict()

    @property
    def name(self) -> str:
        return self.provenance.name

    @property
    def digest(self) -> str:
        """A checksum of the weights, which distinguishes models with the same name."""
        return _weights_checksum(self.weights)


@dataclass(frozen=True)
class ModelFile:
    """The contents of a model file. No network is built, and no custom code runs, until `load`."""

    path: Path
    plan: Plan
    weights: Weights
    trained_on: frozenset[str]
    provenance: Provenance
    unfinished: State | None = None  # the run's progress, if the file is a checkpoint

    @property
    def digest(self) -> str:
        return _weights_checksum(self.weights)

    def refuse_untrusted(self, trust_code: bool) -> None:
        require_trust(self.plan.network.custom_factory, self.path, trust_code)

    def load(self, trust_code: bool = False, on_event: OnEvent = ignore_event) -> Model:
        """Build the network and load its weights. A custom network requires `trust_code`."""
        self.refuse_untrusted(trust_code)
        spec = self.plan.network
        factory = spec.custom_factory
        if factory:
            spec = spec.with_factory(prepare_import(factory, self.path, on_event))
        if spec.external:  # It may hold tensors that are not among its weights.
            network = seeded_network(spec, self.plan.seed)
        else:
            with torch.device("meta"):
                network = build_network(spec)
        try:
            network.load_state_dict(self.weights, assign=not spec.external)
        except RuntimeError as error:
            if not factory:
                raise _invalid_file(self.path) from error
            raise InputError(
                f"{factory.name} now builds a different network from the one in {self.path}. "
                f"Restore the code that it was trained with.\nTorch says: {str(error)[:300]}"
            ) from error
        if factory and not _matches_probe(network, spec, self.provenance.probe):
            raise InputError(
                f"{factory.name} now computes different scores from when {self.path} was written. "
                "Restore the code that it was trained with, including the modules that it imports."
            )
        return Model(self.plan, network.eval(), self.trained_on, self.provenance)


def read_model(path: Path, trust_code: bool = False) -> Model:
    return read_model_file(path).load(trust_code)


def read_model_file(path: Path) -> ModelFile:
    """Read a model file, or the checkpoint of a run."""
    run = Run(path.parent)
    if path == run.checkpoint and run.plan.exists():
        return _from_checkpoint(run)
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = ModelHeader.of(file.metadata(), path)
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if _weights_checksum(weights) != header.crc32:
            raise InputError(f"{path} is damaged: its weights fail their checksum. {REMEDY}")
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise _invalid_file(path) from error
    name = header.provenance.name or (run.name if path == run.model else path.stem)
    provenance = header.provenance.replace(name=name)
    return ModelFile(
        path, _locate_custom_code(header.plan, path), weights, header.trained_on, provenance
    )


def _invalid_file(path: Path) -> InputError:
    return InputError(f"{path} is damaged, or is not a segtrain model file. {REMEDY}")


def _from_checkpoint(run: Run) -> ModelFile:
    plan = run.read_plan().replace(split=None)
    with reading_checkpoint(run.checkpoint) as contents:
        state = State(**contents["state"])
        weights = contents["engine"]["network"]
        trained_on = [*contents["trained_on"], *contents["source_trained_on"]]
    provenance = Provenance.of(run).replace(steps=state.step, seconds=state.seconds)
    return ModelFile(run.checkpoint, plan, weights, frozenset(trained_on), provenance, state)


@contextmanager
def reading_checkpoint(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a checkpoint's contents. A lookup that fails in the block is reported as damage."""
    try:
        # Opened once, since a run in progress may replace the file.
        with path.open("rb") as file:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("a checksum does not match")
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
        yield migrate_checkpoint(contents, path)
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"{path} is damaged. Restore it from a copy, or start again with --restart."
        ) from error


def _locate_custom_code(plan: Plan, path: Path) -> Plan:
    """Point the plan at its custom network's code: as recorded by the run, or beside the file."""
    factory, run = plan.network.custom_factory, Run(path.parent)
    if factory is None:
        return plan
    if factory.file and factory.reference == factory.name:
        factory = factory.replace(reference=f"{path.resolve().parent}{os.sep}{factory.name}")
    with suppress(InputError):
        planned = run.read_plan().network.custom_factory if path == run.model else None
        if planned and planned.name == factory.name:
            factory = planned.replace(checksum=factory.checksum)
    return plan.replace(network=plan.network.with_factory(factory))


def _weights_checksum(weights: Weights) -> str:
    return f"{checksum(weights[name].cpu().numpy().tobytes() for name in sorted(weights)):08x}"


def write_model(path: Path, model: Model | ModelFile) -> None:
    # The weights are copied, because safetensors refuses tensors that two layers share.
    weights = {
        name: weight.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, weight in model.weights.items()
    }
    metadata = {
        "plan": without_folders(model.plan).replace(split=None).model_dump_json(),
        "trained_on": " ".join(sorted(model.trained_on)),
        "provenance": model.provenance.model_dump_json(),
        "crc32": _weights_checksum(weights),
    }
    with staged(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights, metadata))


def without_folders(plan: Plan) -> Plan:
    """Remove local folders from the plan's references to custom code, so that it can be shared."""

    def without_folder(factory: Factory) -> Factory:
        return factory.replace(reference=factory.name, options=_file_names(factory.options))

    if plan.network.custom_factory:
        plan = plan.replace(
            network=plan.network.with_factory(without_folder(plan.network.custom_factory))
        )
    if plan.loss.own:
        custom_loss = plan.loss.own.replace(factory=without_folder(plan.loss.own.factory))
        plan = plan.replace(loss=plan.loss.replace(own=custom_loss))
    return plan


def _file_names(value: JsonValue) -> JsonValue:
    """Replace each absolute path in a factory's options by its last component."""
    if isinstance(value, dict):
        return {key: _file_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_file_names(item) for item in value]
    # PureWindowsPath accepts both kinds of slash, so it handles POSIX paths too.
    if isinstance(value, str) and (PureWindowsPath(value).root or value.startswith("~/")):
        return PureWindowsPath(value).name
    return value


@torch.no_grad()
def probe(network: torch.nn.Module, spec: Network) -> tuple[float, ...]:
    """Return a few logits of a custom network on the CPU for a fixed input, or () if built in.

    They are stored in the model file to detect changes in the custom code. A checksum is not
    enough, since it covers one file and not its imports. Nor is loading the weights, which still
    succeeds if, for example, an activation has changed.
    """
    if spec.custom_factory is None:
        return ()
    shape = (1, spec.in_channels, *spec.dry_run_patch)
    pattern = torch.from_numpy(np.sin(np.arange(np.prod(shape)) ** 1.5)).float().view(shape)
    with seeded(torch.device("cpu"), 0):
        logits = network.eval()(pattern).flatten().nan_to_num()
    return tuple(logits[np.linspace(0, len(logits) - 1, PROBE_SIZE, dtype=int)].tolist())


def _matches_probe(network: torch.nn.Module, spec: Network, stored: tuple[float, ...]) -> bool:
    if not stored:  # A checkpoint has no probe.
        return True
    tolerance = PROBE_TOLERANCE * max(1, *map(abs, stored))
    return np.allclose(probe(network, spec), stored, rtol=0, atol=tolerance)
