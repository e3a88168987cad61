from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segtrain.data.discovery.cases import Case, Dataset
from segtrain.data.splits import Split, fold_count, split_cases, without_fixed_validation
from segtrain.errors import InputError


def dataset_of(groups, splits=None, **more):
    pairs = zip(groups, splits or [None] * len(groups), strict=True)
    cases = (Case(f"{n:02}", f"{n}", (), None, str(g), split) for n, (g, split) in enumerate(pairs))
    return Dataset(tuple(cases), **more)


CASES = st.tuples(st.integers(0, 12), st.frozensets(st.integers(0, 3)))


@given(st.lists(CASES, min_size=2).filter(lambda c: c[0][0] != c[1][0]), st.integers(2, 6))
def test_folds_hold_out_each_case_once_and_keep_groups_whole(cases, folds):
    dataset = dataset_of([group for group, _ in cases])
    present = {case.id: classes for case, (_, classes) in zip(dataset.cases, cases, strict=True)}
    group_of = {case.id: case.group for case in dataset.cases}
    count = fold_count(dataset, folds)
    assert count == min(folds, len(set(group_of.values())))
    splits = [split_cases(dataset, present, folds, fold, 0) for fold in range(count)]
    assert sorted(name for split in splits for name in split.val) == sorted(present)
    for split in splits:
        assert split.val
        assert sorted(split.train + split.val) == sorted(present)
        assert not {group_of[n] for n in split.train} & {group_of[n] for n in split.val}


@pytest.mark.parametrize("seed", range(5))
def test_rare_classes_are_spread_evenly(seed):
    dataset = dataset_of(range(50))
    present = {
        f"{n:02}": frozenset({0} | {1} if n < 5 else {2} if n < 15 else ()) for n in range(50)
    }
    for fold in range(5):
        val = split_cases(dataset, present, 5, fold, seed).val
        assert [sum(c in present[name] for name in val) for c in (1, 2)] == [1, 2]
        assert len(val) == 10


def test_the_seed_decides_and_the_order_of_cases_does_not():
    dataset = dataset_of(range(30))
    backwards = replace(dataset, cases=dataset.cases[::-1])
    assert split_cases(dataset, {}, 5, 0, 1) == split_cases(backwards, {}, 5, 0, 1)
    assert split_cases(dataset, {}, 5, 0, 1) != split_cases(dataset, {}, 5, 0, 2)


def test_a_split_column_overrides_the_folds():
    dataset = dataset_of("abcd", ["train", None, "val", "test"], folds=(frozenset({"00"}),))
    assert split_cases(dataset, {}, 5, 3, 0) == Split(("00", "01"), ("02",), ("03",))
    assert split_cases(dataset, {}, 5, "all", 0) == Split(("00", "01", "02"), (), ("03",))
    assert fold_count(dataset, 5) == 1


def test_cross_validation_takes_in_val_rows_but_never_test_rows():
    dataset = without_fixed_validation(dataset_of("abcd", ["train", "train", "val", "test"]))
    splits = [split_cases(dataset, {}, 5, fold, 0) for fold in range(fold_count(dataset, 5))]
    assert sorted(split.val for split in splits) == [("00",), ("01",), ("02",)]
    assert all(split.test == ("03",) and "03" not in split.train for split in splits)


def test_given_folds_are_followed():
    dataset = dataset_of("abc", folds=(frozenset({"02"}), frozenset({"00", "01"})))
    assert split_cases(dataset, {}, 5, 1, 0) == Split(("02",), ("00", "01"), ())
    assert fold_count(dataset, 5) == 2


@pytest.mark.parametrize(
    ("dataset", "fold", "message"),
    [
        (dataset_of("aab", ["train", "val", "val"]), 0, r"00 \(train\) with 01 \(val\)"),
        (dataset_of("aab", ["train", "test", "val"]), "all", r"00 \(train\) with 01 \(test\)"),
        (dataset_of("aab", folds=(frozenset({"00"}),)), 0, "splits_final.json puts"),
        (dataset_of("ab", folds=(frozenset(),)), 0, "holds out none"),
        (dataset_of("aa"), 0, "data.fold: all"),
        (dataset_of("abc"), 3, "no fold 3"),
        (dataset_of("ab", ["val", "test"]), 0, "nothing to train on"),
        (dataset_of("ab", ["test", "test"]), 0, "nothing to train on"),
    ],
)
def test_impossible_splits_are_refused(dataset, fold, message):
    with pytest.raises(InputError, match=message):
        split_cases(dataset, {}, 5, fold, 0)
