"""Ways in which a split can flatter the scores. Each check returns findings, and none raises."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict

from segtrain.config import DataConfig
from segtrain.dataset.case_stats import CaseStats
from segtrain.dataset.splits import Split, fold_count
from segtrain.discovery import hints
from segtrain.discovery.cases import Case, Dataset, Side
from segtrain.discovery.grouping import id_pattern_for
from segtrain.errors import Finding, join_truncated

PATIENT_IN_NAME = re.compile(
    r"(?<![a-z])((patient|subject)(?!s)[-_ ]?[a-z]*|(sub|pat)([-_ ][a-z]*)?)\d+", re.IGNORECASE
)
BY_NAME = "seems, by its name, to be the same patient as"
KEEP_TOGETHER = "Set data.group to keep such cases together."
MAX_PAIRS = 5
Sides = Mapping[str, str]  # of the cases that could be read
Likeness = tuple[str, str]  # how two cases can be alike, and the remedy


def check_leaks(
    dataset: Dataset, case_stats: Mapping[str, CaseStats], split: Split, data: DataConfig
) -> Iterator[Finding]:
    sides = {case: side for side, ids in asdict(split).items() for case in ids}
    cases = [case for case in dataset.cases if case.id in sides]
    yield from _ignored_splits(cases, sides)

    has_other_folds = bool(split.val) and fold_count(dataset, data.folds) > 1

    def place(case: Case) -> Hashable:
        """Cases in one place are on one side in every fold."""
        if sides[case.id] != "train" or not has_other_folds:
            return sides[case.id]
        return tuple(case.id in fold for fold in dataset.folds) or ("group", case.group)

    said: set[tuple[str, str]] = set()
    for (how, remedy), alike in _alike(cases, case_stats, data.group):
        now, later = [], []
        for one, other in (pair for own in alike for pair in _across(own, place)):
            if (one.id, other.id) not in said:
                said.add((one.id, other.id))
                if sides[one.id] == sides[other.id]:
                    later.append(f"{one.id} {how} {other.id}")
                else:
                    now.append(f"{one.id} ({sides[one.id]}) {how} {other.id} ({sides[other.id]})")
        if now or later:
            found = "The scores will be too high" if now else "Other folds may score too high"
            yield Finding("warning", f"{found}: {join_truncated(now + later, MAX_PAIRS)}.", remedy)


def _across(
    cases: Sequence[Case], place: Callable[[Case], Hashable]
) -> Iterator[tuple[Case, Case]]:
    """The first case, with one from each other place."""
    by_place = {place(case): case for case in reversed(cases)}
    return ((cases[0], other) for other in by_place.values() if other is not cases[0])


def _alike(
    cases: Sequence[Case], case_stats: Mapping[str, CaseStats], group: str | None
) -> Iterator[tuple[Likeness, list[list[Case]]]]:
    """Each sign of one scan or one patient, with the sets of cases that share it."""
    for likeness, signs in _signs(cases, case_stats, group):
        sharing = defaultdict(list)
        for case in cases:
            if sign := signs.get(case.id):
                sharing[sign].append(case)
        yield likeness, list(sharing.values())


def _signs(
    cases: Sequence[Case], case_stats: Mapping[str, CaseStats], group: str | None
) -> Iterator[tuple[Likeness, Mapping[str, str | None]]]:
    stats = {case.id: case_stats[case.id] for case in cases}
    yield ("has the same image as", KEEP_TOGETHER), {c: s.image_digest for c, s in stats.items()}
    if group:
        likeness = f"has, but for its spelling, the same {group} as", "Spell each in one way."
        yield likeness, {case.id: hints.spelling(case.group) for case in cases}
    for key in filter(hints.PATIENT_COLUMN.fullmatch, _columns(cases)):
        likeness = f"has the same {key} as", f"Set `data.group: {key}`."
        yield likeness, {case.id: hints.spelling(case.fields.get(key, "")) for case in cases}
    yield (
        ("has the same DICOM patient id as", KEEP_TOGETHER),
        {c: s.patient for c, s in stats.items()},
    )
    for names in ({case.id: case.id for case in cases}, hints.image_paths(cases)):
        found = {case: PATIENT_IN_NAME.search(name) for case, name in names.items()}
        named = {case: hints.spelling(match[0]) for case, match in found.items() if match}
        # Where the user has said what the groups are, the shape of the names proves nothing.
        for patients in (named, {} if group else hints.patients_by_name(names)):
            pattern = id_pattern_for(patients) if len(patients) == len(cases) else None
            remedy = f'Set `data.group: "{pattern}"`.' if pattern else KEEP_TOGETHER
            yield (BY_NAME, remedy), patients


def _columns(cases: Sequence[Case]) -> list[str]:
    return list(dict.fromkeys(key for case in cases for key in case.fields))


def _ignored_splits(cases: Sequence[Case], sides: Sides) -> Iterator[Finding]:
    """Only what is named `split` decides the split, so say what else seems meant to."""
    remedy = "To follow it, give a table column, or a pattern's field, named `split`."
    said: set[str] = set()
    for source, marks in _marks(cases):
        misplaced = {
            case: mark
            for case, mark in marks.items()
            if mark != "train" and sides[case] not in (mark, "test") and case not in said
        }
        said |= misplaced.keys()
        if misplaced:
            listed = join_truncated(f"{case} ({mark})" for case, mark in misplaced.items())
            message = f"{source} seems to hold out {listed}, but is not followed."
            yield Finding("warning", message, remedy)
    for key in filter(hints.SPLIT_COLUMN.fullmatch, _columns(cases)):
        if key != "split" and not hints.marks_in_column(cases, key):
            pairs = {(case.fields.get(key, ""), sides[case.id]) for case in cases}
            is_followed = len(pairs) == len(dict(pairs)) and len(set(sides.values())) > 1
            if len(dict(pairs)) > 1 and not is_followed:
                message = f"The column or field `{key}` seems to be a split, but is not followed."
                yield Finding("warning", message, f"{remedy} It takes train, val and test.")


def _marks(cases: Sequence[Case]) -> Iterator[tuple[str, Mapping[str, Side]]]:
    # Cases with a split of their own were placed on purpose, whatever their files are called.
    has_split = any(case.split for case in cases)
    for key in _columns(cases):
        if key != "split" and (not has_split or hints.SPLIT_COLUMN.fullmatch(key)):
            yield f"The column or field `{key}`", hints.marks_in_column(cases, key)
    if not has_split:
        yield "The naming of the folders or files", hints.marked_sides(hints.image_paths(cases))
