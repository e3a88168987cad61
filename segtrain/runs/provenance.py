"""Provenance: what a model and its scores were made from, and whether they are still current."""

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
    """The summary of a model's validation scores that its model file carries."""

    cases: int
    mean_dice: float | None
    dice: dict[str, float | None]  # by class

    @classmethod
    def of(cls, metrics: Mapping[str, Any]) -> Self:
        """Summarise the contents of metrics.json."""
        dice = {name: scores["dice"]["mean"] for name, scores in metrics["classes"].items()}
        return cls(cases=len(metrics["cases"]), mean_dice=metrics["mean_dice"], dice=dice)


class Provenance(Frozen):
    """How a model was trained, as its model file records it."""

    name: str = ""
    versions: dict[str, str] = Field(default_factory=software_versions)
    steps: int = 0
    seconds: float = 0.0
    device: str = ""
    scores: HeldOutScores | None = None
    probe: tuple[float, ...] = ()  # outputs on a fixed input, to detect a changed custom network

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
    """The metadata of a model file, which can be read without torch."""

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
        """Return None if the file is missing, or is not a model file."""
        with (
            suppress(safetensors.SafetensorError, OSError, KeyError, ValueError),
            safetensors.safe_open(path, "numpy") as file,
        ):
            return cls.of(file.metadata(), path)
        return None


def current_metrics(run: Run) -> dict[str, Any] | None:
    """Return the run's validation metrics, unless its models or postprocessing have changed."""
    metrics = run.read_metrics()
    if not metrics or "made_from" not in metrics:
        return metrics
    with suppress(InputError, KeyError):
        parts = run.folds() or [run]
        headers = [header for part in parts if (header := ModelHeader.read(part.model))]
        if not headers:  # With no weights left at all, nothing contradicts the metrics.
            return None if run.trained_parts() else metrics
        plans = [header.plan for header in headers]
        filters = [{plan.labelling.names[n] for n in plan.largest_component_only} for plan in plans]
        is_same_filter = set(metrics["largest_component_only"]) == set.intersection(*filters)
        if is_same_filter and metrics["made_from"]["weights"] == sorted(h.crc32 for h in headers):
            return metrics
    return None


def has_newer_checkpoint(run: Run) -> bool:
    """Whether training continued, with a larger budget, after the model file was written."""
    with suppress(InputError):
        header = ModelHeader.read(run.model)
        return header is not None and 0 < header.provenance.steps < Status.read(run).steps
    return False
