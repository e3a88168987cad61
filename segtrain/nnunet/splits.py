"""Read the cross-validation folds from nnU-Net's splits_final.json."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.data.discovery.assigned_splits import split_column
from segtrain.data.discovery.cases import Dataset
from segtrain.data.discovery.layouts import read_json
from segtrain.data.discovery.patterns import composed, exists, valid_text
from segtrain.errors import Finding, InputError, join_truncated

FILE_NAME = "splits_final.json"


@dataclass(frozen=True)
class _Fold:
    train: frozenset[str]
    val: frozenset[str]


def with_nnunet_folds(dataset: Dataset, data: DataConfig, known: Collection[str]) -> Dataset:
    """Add the folds of a splits_final.json in data.root or in its nnUNet_preprocessed folder.

    `known` holds the ids of all the cases that were found, including those that were left out.
    """
    root = data.root
    folders = (root, root.parent.parent / "nnUNet_preprocessed" / root.name)
    path = next(filter(exists, (folder / FILE_NAME for folder in folders)), None)
    if path is None:
        return dataset.with_findings(*_ignored_file_warnings(root, folders))
    column = split_column(data) or ""
    if any(case.split == "val" or case.fields.get(column) for case in dataset.cases):
        message = f"{path} is not used, as the cases have a split of their own."
        return dataset.with_findings(Finding("warning", message, "Remove one of the two."))
    ids = frozenset(case.id for case in dataset.cases)
    folds = _read_folds(path, known)
    if not any(fold.val & ids for fold in folds):
        message = f"{path} holds out none of these cases, so it is not used."
        remedy = "Correct its ids, or remove it."
        return dataset.with_findings(Finding("warning", message, remedy))
    # A fold with an empty `train` list trains on every case that it does not hold out.
    unlisted = {n: ids - fold.train - fold.val for n, fold in enumerate(folds) if fold.train}
    dataset = replace(dataset, folds=tuple(fold.val & ids for fold in folds), unlisted=unlisted)
    note = Finding("note", f"The {len(folds)} folds are those of {path}.")
    return dataset.with_findings(note, *_check_folds(path, folds, dataset, known))


def _ignored_file_warnings(root: Path, folders: Collection[Path]) -> Iterator[Finding]:
    paths = [folder / "splits_final.pkl" for folder in folders]
    preprocessed = os.environ.get("nnUNet_preprocessed")  # noqa: SIM112 (nnU-Net's spelling)
    if preprocessed:
        paths.append(Path(preprocessed, root.name, FILE_NAME))
    for path in filter(exists, paths):
        remedy = f"To use those, save them as {root / FILE_NAME}."
        yield Finding("warning", f"{path} is not read, so the folds are not nnU-Net's.", remedy)


def _read_folds(path: Path, known: Collection[str]) -> list[_Fold]:
    folds = read_json(path)
    if not isinstance(folds, list) or not all(map(_is_fold, folds)):
        raise InputError(
            f'{path} is not a list of folds such as {{"train": [...], "val": [...]}}. '
            "Correct it or remove it."
        )
    by_nfc_form = {composed(name): name for name in known}

    def ids(names: list[object]) -> frozenset[str]:
        texts = (valid_text(str(name)) for name in names)
        return frozenset(by_nfc_form.get(composed(text), text) for text in texts)

    return [_Fold(ids(fold["train"]), ids(fold["val"])) for fold in folds]


def _is_fold(fold: object) -> bool:
    return isinstance(fold, dict) and all(isinstance(fold.get(k), list) for k in ("train", "val"))


def _check_folds(
    path: Path, folds: list[_Fold], dataset: Dataset, known: Collection[str]
) -> Iterator[Finding]:
    times_held_out = Counter(name for fold in dataset.folds for name in fold)
    problems = {
        "that some folds do not list, and so neither train on nor score": {
            name for names in dataset.unlisted.values() for name in names
        },
        "that a fold lists as both `train` and `val`, and that are only held out": {
            name for fold in folds for name in fold.train & fold.val
        },
        "that several folds hold out, and that --cv scores once, by the last of them": {
            name for name, times in times_held_out.items() if times > 1
        },
        "that are not in the data": {
            name for fold in folds for name in fold.train | fold.val if name not in known
        },
    }
    for description, ids in problems.items():
        if ids:
            message = f"In {path}, there are cases {description}: {join_truncated(sorted(ids))}."
            yield Finding("warning", message, "Correct its lists if that is not intended.")
    never = [case.id for case in dataset.cases if case.id not in times_held_out]
    if never and len(folds) > 1:
        yield Finding("note", f"No fold holds out {join_truncated(never)}, so none scores them.")
