"""Upgrading the files of earlier releases to the current format as they are read.

Nothing on disk is changed. File names are spelled out here as they were in formats 1 and 2. A new
key needs a migration only if its default differs from the earlier behaviour.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors

from segtrain.config import Config, load_config, with_defaults
from segtrain.errors import InputError
from segtrain.plan import FORMAT_VERSION, Plan

Stored = dict[str, Any]


def parse_plan(text: str, origin: object) -> Plan:
    """Parse a plan of any released format. `origin` names its file in error messages."""
    try:
        stored = json.loads(text)
        version = _known_version(stored, origin)
        # Only validation from JSON reverses the stored axis order into array order.
        return Plan.model_validate_json(json.dumps(_migrate_plan(stored, version)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{origin} is damaged: its plan cannot be read. Restore it from a copy, "
            "or train again with --restart."
        ) from error


def _migrate_plan(stored: Stored, version: int) -> Stored:
    if version < 3:
        stored["preprocessing"].setdefault("thin_slices", False)
        reading = stored["preprocessing"].setdefault("reading", {})
        for correction in ("true_values", "true_positions", "true_decay"):
            reading.setdefault(correction, False)
        # Masks are now read one way only. If that changes a run's masks, it refuses to resume.
        reading.pop("true_masks", None)
        stored["loss"].setdefault("boost_below", 0.0)
    return stored | {"format_version": FORMAT_VERSION}


def migrate_config(config: Config) -> Config:
    """Give an older run's config the defaults of its release.

    config.yaml has no version number, but since format 3 it always contains `data.split`.
    """
    if "split" in config.data.model_fields_set:
        return config
    earlier_defaults = {
        "data.split": "legacy",
        "data.split_seed": config.seed,
        "data.missing_labels": "absent",
        "model.type": "unet3d",
    }
    return with_defaults(config, earlier_defaults)


def migrate_model_metadata(stored: dict[str, str], path: Path) -> dict[str, str]:
    """Add the provenance that format 1 lacked, from the status.json beside the model if any."""
    provenance = json.loads(stored.get("provenance", '{"versions": {}}'))
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if path.name == "model.safetensors" and not provenance.get("steps"):
            status = json.loads(path.with_name("status.json").read_bytes())
            provenance |= {key: status[key] for key in ("steps", "seconds", "device")}
    return stored | {"provenance": json.dumps(provenance)}


def migrate_checkpoint(stored: Stored, path: Path) -> Stored:
    """Add the keys that earlier formats lacked to the contents of the checkpoint at `path`."""
    if _known_version(stored, path) < 3:
        stored = {"losses": [], "trained_on": [], "teacher": {}} | stored
        if "source_trained_on" not in stored:
            stored["source_trained_on"] = _source_trained_on(path)
    return stored


def _source_trained_on(checkpoint: Path) -> list[str]:
    """Return the digests of the training scans of the model in `train.init_from`, if it exists."""
    with suppress(InputError, OSError, KeyError, safetensors.SafetensorError):
        source = load_config(checkpoint.with_name("config.yaml")).train.init_from
        if source:
            models = [source / "model.safetensors", *source.glob("fold_*/model.safetensors")]
            model = next(filter(Path.is_file, models), source)
            with safetensors.safe_open(model, "numpy") as file:
                return str((file.metadata() or {})["trained_on"]).split()
    return []


def _known_version(stored: Stored, origin: object) -> int:
    version: int = stored["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{origin} has format version {version}, and this segtrain reads up to "
            f"{FORMAT_VERSION}. Upgrade segtrain."
        )
    return version
