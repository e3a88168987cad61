"""The config that a run was started with, and whether a config and its data are still those."""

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

# Data is known by its content, so these may change as long as they lead to the same cases.
LOCATIONS = {"data.root", "data.table", "data.images", "data.labels", "data.exclude"}
LOCATIONS |= {"data.unlabelled"}
FREE_TO_CHANGE = {"train.time", "train.steps", "train.epochs"}
REMEDY = (
    "Restore that, or start again with --restart, or give this run another name with name=NAME."
)


def write_config(run: Run, config: Config) -> None:
    """Store what was set, and the defaults that differ between releases."""
    write_text(run.config, dump_config(with_defaults(config, _kept_settings(config))))


def read_config(run: Run) -> Config:
    return migrate_config(load_config(run.config))


def as_started(config: Config, parts: Sequence[Run]) -> Config:
    """`config` for going on with a run or its folds, which keep what it leaves to a default."""
    for part in parts:
        if part.config.exists() and (part.checkpoint.exists() or part.model.exists()):
            part.read_plan()  # A newer format is refused before anything else is read.
            return with_defaults(config, _kept_settings(read_config(part)))
    return config


def _kept_settings(config: Config) -> dict[str, object]:
    return {
        "data.split": config.data.split,
        "data.split_seed": config.data.split_seed,
        "data.missing_labels": config.data.missing_labels,
        "model.type": config.model.type,
    }


def changed_keys(before: Config, now: Config) -> dict[str, str]:
    """The settings that decide what is learned and that differ, each with both its values."""

    def flat(config: Config) -> dict[str, object]:
        dump = config.model_dump(mode="json")
        sections = ("data", "model", "loss", "train")
        values = {f"{name}.{key}": value for name in sections for key, value in dump[name].items()}
        values["data.group"] = config.data.group_column  # Other patients show in the split.
        values["data.missing_labels"] = config.data.missing_labels or "absent"
        # Channels and classes are numbered by their order.
        for key, value in values.items():
            if isinstance(value, dict) and key.startswith("data."):
                values[key] = list(value.items())
        for key in values.keys() & map(".".join, FACTORY_KEYS):  # A project may move.
            values[key] = Factory(reference=values[key]).name
        return {"seed": config.seed} | values

    old, new = flat(before), flat(now)
    changed = (key for key in old if old[key] != new[key] and key not in FREE_TO_CHANGE)
    return {key: f"{key} was {old[key]} and is now {new[key]}" for key in changed}


def refuse_other_config(run: Run, config: Config) -> None:
    changes = changed_keys(read_config(run), config)
    if listed := [text for key, text in changes.items() if key not in LOCATIONS]:
        raise InputError(
            f"{run.folder} was trained with other settings: {'; '.join(listed)}. {REMEDY}"
        )


def refuse_other_data(run: Run, config: Config, now: SplitManifest) -> None:
    before = run.read_plan().split
    if before is None or before == now:
        return
    pools = set(before.unlabelled.items()) ^ set(now.unlabelled.items())
    swapped = before.val.keys() ^ now.val.keys()
    old, new = before.train | before.val, now.train | now.val
    kinds = {
        "new": new.keys() - old.keys(),
        "gone": old.keys() - new.keys(),
        "changed": {case for case in old.keys() & new.keys() if old[case] != new[case]},
        "on the other side of the split": swapped & old.keys() & new.keys(),
        "unlabelled, and new, gone or changed": {scan for scan, _ in pools},
    }
    listed = [f"{kind}: {join_truncated(sorted(cases))}" for kind, cases in kinds.items() if cases]
    listed += changed_keys(read_config(run), config).values()
    raise InputError(f"{run.folder} was trained on other data ({'; '.join(listed)}). {REMEDY}")


def stored_config(run: Run) -> Config:
    """The run's config. If the run and its data were moved together, it points to the new place."""
    config = read_config(run)
    then = config.output / config.name
    now = (run.folder.parent if run.folder.name.startswith("fold_") else run.folder).resolve()
    overrides = []
    for key, path in (("data.root", config.data.root), ("data.table", config.data.table)):
        if path is None or path.anchor != then.anchor:
            continue
        moved = Path(os.path.normpath(now / os.path.relpath(path, then)))
        if not path.exists() and moved.exists():
            overrides.append(f"{key}={moved}")
    return apply_overrides(config, overrides)
