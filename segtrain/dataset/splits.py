"""Which cases are trained on, and which are held out."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from segtrain.config import Config, apply_overrides
from segtrain.discovery.cases import Case, Dataset
from segtrain.errors import InputError, join_truncated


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
    """Follow a `split` column, or else splits_final.json, or else make seeded folds.

    `present` gives the classes that each case id holds.
    """
    sides = ((case.group, case.split or "train") for case in dataset.cases)
    _refuse_shared_groups(sides, "the table's split")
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


def refuse_bad_folds(dataset: Dataset, folds: int) -> None:
    """For cross-validation: raise now what a later fold would raise after hours of training."""
    for fold in range(len(dataset.folds)):
        split_cases(dataset, {}, folds, fold, seed=0)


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
        what = "one case" if len(pool) == 1 else f"one group of cases ({pool[0].group})"
        raise InputError(
            f"there is only {what}, so nothing can be held out. "
            "Add cases, or set `data.fold: all` to train without validation."
        )
    if fold >= count:
        source = "splits_final.json has" if dataset.folds else "there are only enough cases for"
        raise InputError(
            f"there is no fold {fold}: {source} {count} folds. Set data.fold below {count}."
        )
    if dataset.folds:
        listed = [case for case in pool if case.id not in dataset.unlisted.get(fold, ())]
        return _given_fold(listed, dataset.folds[fold], f"fold {fold} of splits_final.json")
    fold_of = _assign_groups(pool, present, count, seed)
    return {case.id for case in pool if fold_of[case.group] == fold}


def _given_fold(pool: Sequence[Case], held_out: frozenset[str], source: str) -> set[str]:
    sides = ((case.group, "val" if case.id in held_out else "train") for case in pool)
    _refuse_shared_groups(sides, source)
    if not (val := {case.id for case in pool} & held_out):
        raise InputError(f"{source} holds out none of these cases. Correct its `val` list.")
    return val


def _refuse_shared_groups(sides: Iterable[tuple[str, str]], source: str) -> None:
    by_group = defaultdict(set)
    for group, side in sides:
        by_group[group].add(side)
    shared = [
        f"{group} ({' and '.join(sorted(own))})" for group, own in by_group.items() if len(own) > 1
    ]
    if shared:
        raise InputError(
            f"{source} puts cases of one group on different sides, which would flatter the scores: "
            f"{join_truncated(shared)}. Move each group to one side."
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

    def turn(group: str) -> tuple[list[tuple[int, int]], int, bytes]:
        rarest = [(totals[index], index) for index in rarest_first(group)[:1]]
        # A hash, unlike a library's shuffle, is the same in every version.
        lot = hashlib.sha256(f"{seed} {group}".encode(errors="replace")).digest()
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
