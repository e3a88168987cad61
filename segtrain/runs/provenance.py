"""Where a model comes from. A model file carries this, since it may travel without its run."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Self

from pydantic import Field

from segtrain.plan import Frozen
from segtrain.runs.folder import Run
from segtrain.runs.status import Status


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
