"""Opens checkpoint.pt, which holds only tensors and plain values.

A few of a network's logits, kept in its model file, that show when a user's code has changed.

A checksum covers one file, and not what that imports. Weights still load after a change of an
activation, say.

The model file: the weights and the plan, which is all that predicting needs.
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

from segtrain.custom.loading import to_be_imported, trusted_code, untrusted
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

COUNT = 16
TOLERANCE = 1e-3  # of the largest; other processors round otherwise

Weights = dict[str, torch.Tensor]
REMEDY = "Copy it again, or run `segtrain train` to rewrite it from the run's checkpoint."


@contextmanager
def reading_checkpoint(path: Path) -> Iterator[dict[str, Any]]:
    """Gives the contents. Inside, whatever is missing from them means a damaged file."""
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


@torch.no_grad()
def probe(network: torch.nn.Module, spec: Network) -> tuple[float, ...]:
    """Of a network on the CPU, for a fixed pattern. Only a user's own has any."""
    if spec.custom_factory is None:
        return ()
    shape = (1, spec.in_channels, *spec.dry_run_patch)
    pattern = torch.from_numpy(np.sin(np.arange(np.prod(shape)) ** 1.5)).float().view(shape)
    with seeded(torch.device("cpu"), 0):
        logits = network.eval()(pattern).flatten().nan_to_num()
    return tuple(logits[np.linspace(0, len(logits) - 1, COUNT, dtype=int)].tolist())


def is_as_probed(network: torch.nn.Module, spec: Network, stored: tuple[float, ...]) -> bool:
    """A checkpoint has no probe, and passes."""
    if not stored:
        return True
    return np.allclose(probe(network, spec), stored, 0, TOLERANCE * max(1, *map(abs, stored)))


@dataclass(frozen=True)
class Model:
    plan: Plan
    network: torch.nn.Module
    trained_on: frozenset[str] = frozenset()  # digests of the training images; no names
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def weights(self) -> Weights:
        return self.network.state_dict()

    @property
    def name(self) -> str:
        return self.provenance.name

    @property
    def digest(self) -> str:
        """A checksum of the weights, which tells two models of one name apart."""
        return weights_checksum(self.weights)


@dataclass(frozen=True)
class ModelFile:
    """What a file holds. No network has been built from it, so no code of a user's has run."""

    path: Path
    plan: Plan
    weights: Weights
    trained_on: frozenset[str]
    provenance: Provenance
    unfinished: State | None = None  # where its run stands, if the file is a checkpoint

    @property
    def digest(self) -> str:
        return weights_checksum(self.weights)

    def refuse_untrusted(self, trust_code: bool) -> None:
        if (factory := self.plan.network.custom_factory) and not trust_code:
            raise untrusted(to_be_imported(factory, self.path), self.path)

    def load(self, trust_code: bool = False, on_event: OnEvent = ignore_event) -> Model:
        self.refuse_untrusted(trust_code)
        spec = self.plan.network
        if factory := spec.custom_factory:
            spec = spec.with_factory(trusted_code(factory, self.path, on_event))
        if spec.external:  # It may hold tensors that are not among its weights.
            network = seeded_network(spec, self.plan.seed)
        else:
            with torch.device("meta"):
                network = build_network(spec)
        try:
            network.load_state_dict(self.weights, assign=not spec.external)
        except RuntimeError as error:
            found = f"{self.path} is damaged, or is no segtrain model file. {REMEDY}"
            if factory:
                found = (
                    f"{factory.name} now builds another network than {self.path} holds. Restore "
                    f"the code that it was trained with.\nTorch says: {str(error)[:300]}"
                )
            raise InputError(found) from error
        if factory and not is_as_probed(network, spec, self.provenance.probe):
            raise InputError(
                f"{factory.name} now computes other scores than when {self.path} was written. "
                "Restore the code that it was trained with, and what that imports."
            )
        return Model(self.plan, network.eval(), self.trained_on, self.provenance)


def weights_checksum(weights: Weights) -> str:
    return f"{checksum(weights[name].cpu().numpy().tobytes() for name in sorted(weights)):08x}"


def write_model(path: Path, model: Model | ModelFile) -> None:
    # Copies, since safetensors refuses weights that two layers share.
    weights = {
        name: weight.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, weight in model.weights.items()
    }
    metadata = {
        "plan": without_folders(model.plan).replace(split=None).model_dump_json(),
        "trained_on": " ".join(sorted(model.trained_on)),
        "provenance": model.provenance.model_dump_json(),
        "crc32": weights_checksum(weights),
    }
    with staged(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights, metadata))


def without_folders(plan: Plan) -> Plan:
    """The plan for a file that may be shared: it names custom code, and not where that lay."""

    def named(factory: Factory) -> Factory:
        return factory.replace(reference=factory.name, options=_file_names(factory.options))

    if plan.network.custom_factory:
        plan = plan.replace(network=plan.network.with_factory(named(plan.network.custom_factory)))
    if plan.loss.own:
        own = plan.loss.own.replace(factory=named(plan.loss.own.factory))
        plan = plan.replace(loss=plan.loss.replace(own=own))
    return plan


def _file_names(value: JsonValue) -> JsonValue:
    """Options, with each absolute path cut down to its last part."""
    if isinstance(value, dict):
        return {key: _file_names(own) for key, own in value.items()}
    if isinstance(value, list):
        return [_file_names(own) for own in value]
    # A Windows path takes both kinds of slash, and so stands for either system's.
    if isinstance(value, str) and (PureWindowsPath(value).root or value.startswith("~/")):
        return PureWindowsPath(value).name
    return value


def _located(plan: Plan, path: Path) -> Plan:
    """The plan with its network's code where the file's run knows it to be, or else beside it."""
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


def read_model(path: Path, trust_code: bool = False) -> Model:
    return read_model_file(path).load(trust_code)


def read_model_file(path: Path) -> ModelFile:
    """A model file, or the checkpoint of a run."""
    run = Run(path.parent)
    if path == run.checkpoint and run.plan.exists():
        return _from_checkpoint(run)
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = ModelHeader.of(file.metadata(), path)
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if weights_checksum(weights) != header.crc32:
            raise InputError(f"{path} is damaged: its weights fail their checksum. {REMEDY}")
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is no segtrain model file. {REMEDY}") from error
    name = header.provenance.name or (run.name if path == run.model else path.stem)
    provenance = header.provenance.replace(name=name)
    return ModelFile(path, _located(header.plan, path), weights, header.trained_on, provenance)


def _from_checkpoint(run: Run) -> ModelFile:
    plan = run.read_plan().replace(split=None)
    with reading_checkpoint(run.checkpoint) as contents:
        state, weights = State(**contents["state"]), contents["engine"]["network"]
        seen = [*contents["trained_on"], *contents["source_trained_on"]]
    provenance = Provenance.of(run).replace(steps=state.step, seconds=state.seconds)
    return ModelFile(run.checkpoint, plan, weights, frozenset(seen), provenance, state)
