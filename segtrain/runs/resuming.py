"""Storing a run's config, and checking on resuming that the config and the data are unchanged."""

import os
from collections.abc import Sequence
from pathlib import Path

from segtrain.config import Config, apply_overrides, dump_config, load_config, with_defaults
from segtrain.custom.references import FACTORY_KEYS
from segtrain.errors import InputError, join_truncated
from segtrain.outputs import write_text
from segtrain.plan import Factory, SplitManifest
from segtrain.runs.folder import Run
from segtrain.runs.migration import migrate_config

# Cases are identified by their content, so these may change if they lead to the same cases.
LOCATIONS = {
    f"data.{key}" for key in ("root", "table", "images", "labels", "exclude", "unlabelled")
}
FREE_TO_CHANGE = {"train.time", "train.steps", "train.epochs"}
REMEDY = (
    "Undo the change, or start again with --restart, or give this run another name with name=NAME."
)


def write_config(run: Run, config: Config) -> None:
    """Store the settings that were given, and the defaults that differ between releases."""
    write_text(run.config, dump_config(with_defaults(config, _pinned_defaults(config))))


def read_config(run: Run) -> Config:
    return migrate_config(load_config(run.config))


def stored_config(run: Run) -> Config:
    """Return the run's config, with its data paths updated if run and data moved together."""
    config = read_config(run)
    old_folder = config.output / config.name
    is_fold = run.folder.name.startswith("fold_")
    new_folder = (run.folder.parent if is_fold else run.folder).resolve()
    overrides = []
    for key, path in (("data.root", config.data.root), ("data.table", config.data.table)):
        if path is None or path.anchor != old_folder.anchor:
            continue
        moved = Path(os.path.normpath(new_folder / os.path.relpath(path, old_folder)))
        if not path.exists() and moved.exists():
            overrides.append(f"{key}={moved}")
    return apply_overrides(config, overrides)


def with_stored_defaults(config: Config, parts: Sequence[Run]) -> Config:
    """Fill in `config` with the defaults that a run, or one of its folds, was started with."""
    for part in parts:
        if part.config.exists() and (part.checkpoint.exists() or part.model.exists()):
            part.read_plan()  # A newer format is refused before anything else is read.
            return with_defaults(config, _pinned_defaults(read_config(part)))
    return config


def _pinned_defaults(config: Config) -> dict[str, object]:
    return {
        "data.split": config.data.split,
        "data.split_seed": config.data.split_seed,
        "data.missing_labels": config.data.missing_labels,
        "model.type": config.model.type,
    }


def refuse_other_config(run: Run, config: Config) -> None:
    """Raise if `config` differs from the run's in a setting that must not change."""
    changes = changed_keys(read_config(run), config)
    listed = [text for key, text in changes.items() if key not in LOCATIONS]
    if listed:
        raise InputError(
            f"{run.folder} was trained with other settings: {'; '.join(listed)}. {REMEDY}"
        )


def refuse_other_data(run: Run, config: Config, now: SplitManifest) -> None:
    """Raise if the cases, their content or their split differ from those in the run's plan."""
    before = run.read_plan().split
    if before is None or before == now:
        return
    changed_unlabelled = set(before.unlabelled.items()) ^ set(now.unlabelled.items())
    swapped = before.val.keys() ^ now.val.keys()
    old, new = before.train | before.val, now.train | now.val
    changes = {
        "new": new.keys() - old.keys(),
        "removed": old.keys() - new.keys(),
        "changed": {case for case in old.keys() & new.keys() if old[case] != new[case]},
        "on the other side of the split": swapped & old.keys() & new.keys(),
        "unlabelled scans added, removed or changed": {scan for scan, _ in changed_unlabelled},
    }
    listed = [
        f"{kind}: {join_truncated(sorted(cases))}" for kind, cases in changes.items() if cases
    ]
    listed += changed_keys(read_config(run), config).values()
    raise InputError(f"{run.folder} was trained on other data ({'; '.join(listed)}). {REMEDY}")


def changed_keys(before: Config, now: Config) -> dict[str, str]:
    """Describe each changed setting that affects training, keyed by its name."""

    def flat(config: Config) -> dict[str, object]:
        dump = config.model_dump(mode="json")
        sections = ("data", "model", "loss", "train")
        values = {f"{name}.{key}": value for name in sections for key, value in dump[name].items()}
        values["data.group"] = config.data.group_column  # The split reveals any other regrouping.
        values["data.missing_labels"] = config.data.missing_labels or "absent"
        # The order of channels and classes matters, and dictionaries compare without it.
        for key, value in values.items():
            if isinstance(value, dict) and key.startswith("data."):
                values[key] = list(value.items())
        for key in values.keys() & map(".".join, FACTORY_KEYS):  # Its folder may change.
            values[key] = Factory(reference=values[key]).name
        return {"seed": config.seed} | values

    old, new = flat(before), flat(now)
    changed = (key for key in old if old[key] != new[key] and key not in FREE_TO_CHANGE)
    return {key: f"{key} was {old[key]} and is now {new[key]}" for key in changed}
