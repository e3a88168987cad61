"""Splitting the cases into training, validation and test sets, keeping each patient in one."""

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
    """The sorted case ids of each set."""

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
    """Split by the cases' assigned sets, or else by splits_final.json, or else in seeded folds.

    `present` gives the classes that each case contains. Seeded folds are stratified by them.
    """
    sides = {case.id: case.split or "train" for case in dataset.cases}
    _refuse_leaks(dataset.cases, sides, "the given split")
    candidates = _non_test_cases(dataset)
    val: set[str] = set()
    unlisted: frozenset[str] = frozenset()  # in neither list of this fold of splits_final.json
    if fold != "all" and candidates:
        val = _validation_ids(dataset, present, folds, fold, seed)
        unlisted = dataset.unlisted.get(fold, unlisted)
    train = {case.id for case in candidates} - val - unlisted
    if not train:
        raise InputError(
            "every case is held out, so there is nothing to train on. Mark some as `train`."
        )
    test = (case.id for case in dataset.cases if case.split == "test" or case.id in unlisted)
    return Split(tuple(sorted(train)), tuple(sorted(val)), tuple(sorted(test)))


def fold_count(dataset: Dataset, folds: int) -> int:
    """Return how many folds the data set really has, when the config asks for `folds`."""
    if any(case.split == "val" for case in dataset.cases):
        return 1
    return len(dataset.folds) or min(folds, len({case.group for case in _non_test_cases(dataset)}))


def fold_config(config: Config, fold: int, count: int) -> Config:
    """Return the config of one of `count` folds. splits_final.json may exceed `data.folds`."""
    more = [f"data.folds={count}"] if fold >= config.data.folds else []
    return apply_overrides(config, [*more, f"data.fold={fold}"])


def without_fixed_validation(dataset: Dataset) -> Dataset:
    """Prepare for cross-validation: `val` cases join the folds, and `test` cases stay out."""
    cases = (
        replace(case, split="train") if case.split == "val" else case for case in dataset.cases
    )
    return replace(dataset, cases=tuple(cases))


def _non_test_cases(dataset: Dataset) -> list[Case]:
    return [case for case in dataset.cases if case.split != "test"]


def _validation_ids(
    dataset: Dataset, present: Mapping[str, frozenset[int]], folds: int, fold: int, seed: int
) -> set[str]:
    candidates = _non_test_cases(dataset)
    count = fold_count(dataset, folds)
    fixed = {case.id for case in candidates if case.split == "val"}
    if fixed:
        return fixed
    if count < 2 and not dataset.folds:
        problem, remedy = "there is only one case", "Add cases"
        if len(candidates) > 1:
            problem = f"by {evidence(candidates)}, all {len(candidates)} cases are of one patient"
            remedy = (
                "If they are not and their scans differ, set `data.group: none`. Else add cases"
            )
        raise InputError(
            f"{problem}, so nothing can be held out. "
            f"{remedy}, or set `data.fold: all` to train without validation."
        )
    if fold >= count:
        source = "splits_final.json has" if dataset.folds else "there are only enough patients for"
        raise InputError(
            f"there is no fold {fold}: {source} {count} folds. Set data.fold below {count}."
        )
    if dataset.folds:
        val = given_fold(dataset, fold)
        unlisted = dataset.unlisted.get(fold, ())
        listed = [case for case in candidates if case.id not in unlisted]
        sides = {case.id: "val" if case.id in val else "train" for case in listed}
        _refuse_leaks(listed, sides, f"fold {fold} of splits_final.json")
        return val
    fold_of = _assign_groups(candidates, present, count, seed)
    return {case.id for case in candidates if fold_of[case.group] == fold}


def given_fold(dataset: Dataset, fold: int) -> set[str]:
    """Return the cases that a fold of splits_final.json holds out. Raise if there are none."""
    val = {case.id for case in _non_test_cases(dataset)} & dataset.folds[fold]
    if not val:
        raise InputError(
            f"fold {fold} of splits_final.json holds out none of these cases. "
            "Correct its `val` list."
        )
    return val


def _refuse_leaks(cases: Sequence[Case], sides: Mapping[str, str], source: str) -> None:
    leaks = describe_leaks(cases, sides)
    if leaks:
        raise InputError(
            f"{source} puts {leaks}. Move each patient to one side, or leave cases out with "
            "data.exclude. If they are not one patient and their scans differ, set "
            "`data.group: none`."
        )


def describe_leaks(cases: Sequence[Case], sides: Mapping[str, str]) -> str:
    """Describe the patients that have cases in more than one set. Return "" if there are none."""
    by_patient: dict[str, dict[str, Case]] = defaultdict(dict)  # a case from each of its sets
    for case in cases:
        if case.id in sides:
            by_patient[case.group].setdefault(sides[case.id], case)
    leaks = [by_side for by_side in by_patient.values() if len(by_side) > 1]
    if not leaks:
        return ""
    listed = [" with ".join(f"{c.id} ({side})" for side, c in leak.items()) for leak in leaks]
    shown_by = evidence(case for leak in leaks for case in leak.values())
    return (
        "one patient on several sides, which overestimates the scores. "
        f"By {shown_by}, these belong together: {join_truncated(listed, 5)}"
    )


def _assign_groups(
    cases: Sequence[Case], present: Mapping[str, frozenset[int]], count: int, seed: int
) -> dict[str, int]:
    """Assign each patient to a fold, stratified by class.

    Patients with the rarest classes go first. Each joins the fold that has the fewest cases of its
    classes, or on a tie the smallest fold.
    """
    sizes = Counter(case.group for case in cases)
    classes: dict[str, Counter[int]] = {group: Counter() for group in sizes}
    totals: Counter[int] = Counter()
    for case in cases:
        classes[case.group].update(present.get(case.id, ()))
        totals.update(present.get(case.id, ()))

    def rarest_first(group: str) -> list[int]:
        return sorted(classes[group], key=lambda index: (totals[index], index))

    def priority(group: str) -> tuple[list[tuple[int, int]], int, str]:
        rarest = [(totals[index], index) for index in rarest_first(group)[:1]]
        # A hash, unlike a library's shuffle, gives the same order in every version.
        tie_break = sha256([f"{seed} {group}".encode(errors="replace")])
        return rarest or [(len(cases) + 1, 0)], -sizes[group], tie_break

    fold_classes: list[Counter[int]] = [Counter() for _ in range(count)]
    fold_sizes = [0] * count
    fold_of = {}
    for group in sorted(sizes, key=priority):
        wanted = rarest_first(group)
        loads = [
            ([fold_classes[f][index] for index in wanted], fold_sizes[f]) for f in range(count)
        ]
        fold = loads.index(min(loads))
        fold_of[group] = fold
        fold_classes[fold].update(classes[group])
        fold_sizes[fold] += sizes[group]
    return fold_of
