"""Which cases are trained on, and which are held out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from segtrain.config import Config, apply_overrides
from segtrain.data.discovery.cases import Case, Dataset
from segtrain.data.discovery.patients import evidence
from segtrain.errors import InputError, join_truncated
from segtrain.hashing import sha256


@dataclass(frozen=True)
class Split:
    """Sorted case ids."""

    train: tuple[str, ...]
    val: tuple[str, ...]
    test: tuple[str, ...]


def split_cases(
    dataset: Dataset,
    present: Mapping[str, frozenset[int]],
    folds: int,
    fold: int | Literal["all"],
    seed: int,
) -> Split:
    """Follow the cases' own sides, or else splits_final.json, or else make seeded folds.

    `present` gives the classes that each case id holds.
    """
    sides = {case.id: case.split or "train" for case in dataset.cases}
    _refuse_parted_patients(dataset.cases, sides, "the given split")
    pool = _pool(dataset)
    val = set() if fold == "all" or not pool else _held_out(dataset, present, folds, fold, seed)
    unlisted = frozenset() if fold == "all" else dataset.unlisted.get(fold, frozenset())
    train = {case.id for case in pool} - val - unlisted
    if not train:
        raise InputError(
            "every case is held out, so there is nothing to train on. Mark some as `train`."
        )
    test = (case.id for case in dataset.cases if case.split == "test" or case.id in unlisted)
    return Split(tuple(sorted(train)), tuple(sorted(val)), tuple(sorted(test)))


def fold_count(dataset: Dataset, folds: int) -> int:
    """How many different splits there are when `folds` are asked for."""
    if any(case.split == "val" for case in dataset.cases):
        return 1
    return len(dataset.folds) or min(folds, len({case.group for case in _pool(dataset)}))


def fold_config(config: Config, fold: int, count: int) -> Config:
    """The config of one of `count` folds. splits_final.json may have more than `data.folds`."""
    more = [f"data.folds={count}"] if fold >= config.data.folds else []
    return apply_overrides(config, [*more, f"data.fold={fold}"])


def without_fixed_validation(dataset: Dataset) -> Dataset:
    """For cross-validation: `val` rows become ordinary rows, and `test` rows stay out."""
    cases = (
        replace(case, split="train") if case.split == "val" else case for case in dataset.cases
    )
    return replace(dataset, cases=tuple(cases))


def _pool(dataset: Dataset) -> list[Case]:
    return [case for case in dataset.cases if case.split != "test"]


def _held_out(
    dataset: Dataset, present: Mapping[str, frozenset[int]], folds: int, fold: int, seed: int
) -> set[str]:
    pool, count = _pool(dataset), fold_count(dataset, folds)
    if fixed := {case.id for case in pool if case.split == "val"}:
        return fixed
    if count < 2 and not dataset.folds:
        found, remedy = "there is only one case", "Add cases"
        if len(pool) > 1:
            found = f"by {evidence(pool)}, all {len(pool)} cases are of one patient"
            remedy = (
                "If they are not and their scans differ, set `data.group: none`. Else add cases"
            )
        raise InputError(
            f"{found}, so nothing can be held out. "
            f"{remedy}, or set `data.fold: all` to train without validation."
        )
    if fold >= count:
        source = "splits_final.json has" if dataset.folds else "there are only enough patients for"
        raise InputError(
            f"there is no fold {fold}: {source} {count} folds. Set data.fold below {count}."
        )
    if dataset.folds:
        val, unlisted = given_fold(dataset, fold), dataset.unlisted.get(fold, ())
        listed = [case for case in pool if case.id not in unlisted]
        sides = {case.id: "val" if case.id in val else "train" for case in listed}
        _refuse_parted_patients(listed, sides, f"fold {fold} of splits_final.json")
        return val
    fold_of = _assign_groups(pool, present, count, seed)
    return {case.id for case in pool if fold_of[case.group] == fold}


def given_fold(dataset: Dataset, fold: int) -> set[str]:
    """The cases that a fold of splits_final.json holds out. Having none is an error."""
    val = {case.id for case in _pool(dataset)} & dataset.folds[fold]
    if not val:
        raise InputError(
            f"fold {fold} of splits_final.json holds out none of these cases. "
            "Correct its `val` list."
        )
    return val


def _refuse_parted_patients(cases: Sequence[Case], sides: Mapping[str, str], source: str) -> None:
    if found := parted_patients(cases, sides):
        raise InputError(
            f"{source} puts {found}. Move each patient to one side, or leave cases out with "
            "data.exclude. If they are not one patient and their scans differ, set "
            "`data.group: none`."
        )


def parted_patients(cases: Sequence[Case], sides: Mapping[str, str]) -> str:
    """The patients that have cases on several sides, in words. It is empty if there are none."""
    by_patient: dict[str, dict[str, Case]] = defaultdict(dict)
    for case in cases:
        if case.id in sides:
            by_patient[case.group].setdefault(sides[case.id], case)
    parted = [own for own in by_patient.values() if len(own) > 1]
    if not parted:
        return ""
    listed = (" with ".join(f"{case.id} ({side})" for side, case in own.items()) for own in parted)
    shown_by = evidence(case for own in parted for case in own.values())
    return (
        "one patient on several sides, which overestimates the scores. "
        f"By {shown_by}, these belong together: {join_truncated(listed, 5)}"
    )


def _assign_groups(
    pool: Sequence[Case], present: Mapping[str, frozenset[int]], count: int, seed: int
) -> dict[str, int]:
    """Deal out the groups, rarest class first, each to the fold with the least of its classes."""
    sizes = Counter(case.group for case in pool)
    classes: dict[str, Counter[int]] = {group: Counter() for group in sizes}
    totals: Counter[int] = Counter()
    for case in pool:
        classes[case.group].update(present.get(case.id, ()))
        totals.update(present.get(case.id, ()))

    def rarest_first(group: str) -> list[int]:
        return sorted(classes[group], key=lambda index: (totals[index], index))

    def turn(group: str) -> tuple[list[tuple[int, int]], int, str]:
        rarest = [(totals[index], index) for index in rarest_first(group)[:1]]
        # A hash, unlike a library's shuffle, is the same in every version.
        lot = sha256([f"{seed} {group}".encode(errors="replace")])
        return rarest or [(len(pool) + 1, 0)], -sizes[group], lot

    held: list[Counter[int]] = [Counter() for _ in range(count)]
    fold_sizes, fold_of = [0] * count, {}
    for group in sorted(sizes, key=turn):
        wanted = rarest_first(group)
        loads = [([held[f][index] for index in wanted], fold_sizes[f]) for f in range(count)]
        fold = fold_of[group] = loads.index(min(loads))
        held[fold].update(classes[group])
        fold_sizes[fold] += sizes[group]
    return fold_of
