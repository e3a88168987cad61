"""What a model and its scores were made from. Each carries that, and is checked before reuse."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

import safetensors
from pydantic import Field

from segtrain.errors import InputError
from segtrain.plan import Frozen, Plan
from segtrain.runs.folder import Run, Status
from segtrain.runs.migration import migrate_model_metadata, parse_plan


def software_versions() -> dict[str, str]:
    versions = {}
    for package in ("segtrain", "torch", "monai"):
        with suppress(PackageNotFoundError):  # A checkout runs without being installed.
            versions[package] = version(package)
    return versions


class HeldOutScores(Frozen):
    cases: int
    mean_dice: float | None
    dice: dict[str, float | None]  # by class

    @classmethod
    def of(cls, metrics: Mapping[str, Any]) -> Self:
        """From what metrics.json holds."""
        dice = {name: own["dice"]["mean"] for name, own in metrics["classes"].items()}
        return cls(cases=len(metrics["cases"]), mean_dice=metrics["mean_dice"], dice=dice)


class Provenance(Frozen):
    name: str = ""
    versions: dict[str, str] = Field(default_factory=software_versions)
    steps: int = 0
    seconds: float = 0.0
    device: str = ""
    scores: HeldOutScores | None = None
    probe: tuple[float, ...] = ()  # see model/probe.py

    @classmethod
    def of(cls, run: Run) -> Self:
        status = Status.read(run)
        return cls(
            name=run.name,
            versions=status.versions,
            steps=status.steps,
            seconds=status.seconds,
            device=status.device,
        )


class MadeFrom(Frozen):
    """What a validation's scores were made from, as metrics.json records it."""

    weights: tuple[str, ...]  # the models' checksums, sorted
    data: str  # a digest of the cases' ids and files


@dataclass(frozen=True)
class ModelHeader:
    """What a model file holds beside its weights. Reading it needs no torch."""

    plan: Plan
    trained_on: frozenset[str]
    provenance: Provenance
    crc32: str

    @classmethod
    def of(cls, metadata: dict[str, str] | None, path: Path) -> Self:
        stored = migrate_model_metadata(metadata or {}, path)
        return cls(
            parse_plan(stored["plan"], path),
            frozenset(stored["trained_on"].split()),
            Provenance.model_validate_json(stored["provenance"]),
            stored["crc32"],
        )

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing, or is no model file."""
        with (
            suppress(safetensors.SafetensorError, OSError, KeyError, ValueError),
            safetensors.safe_open(path, "numpy") as file,
        ):
            return cls.of(file.metadata(), path)
        return None


def current_metrics(run: Run) -> dict[str, Any] | None:
    """The run's held-out metrics, unless they say that they are of other models than it has now."""
    metrics = run.read_metrics()
    if not metrics or "made_from" not in metrics:
        return metrics
    with suppress(InputError, KeyError):
        headers = list(filter(None, (ModelHeader.read(own.model) for own in run.folds() or [run])))
        if not headers:  # A run that has kept no weights cannot contradict them.
            return None if run.trained_parts() else metrics
        plans = [header.plan for header in headers]
        filters = [{plan.labelling.names[n] for n in plan.largest_component_only} for plan in plans]
        has_filter = set(metrics["largest_component_only"]) == set.intersection(*filters)
        if has_filter and metrics["made_from"]["weights"] == sorted(h.crc32 for h in headers):
            return metrics
    return None


def has_newer_checkpoint(run: Run) -> bool:
    """Whether the run was trained on, with a larger budget, after its model file was written."""
    with suppress(InputError):
        header = ModelHeader.read(run.model)
        return header is not None and 0 < header.provenance.steps < Status.read(run).steps
    return False
