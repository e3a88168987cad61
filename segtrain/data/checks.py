"""What can be wrong with surveyed data. Each check returns findings, and none raises."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from segtrain.data.cases import Case
from segtrain.data.classes import present_classes
from segtrain.data.masks import folded
from segtrain.data.splits import Split
from segtrain.data.survey import Survey
from segtrain.errors import Finding, some
from segtrain.plan import Labelling

Surveys = Mapping[str, Survey]
PATIENT_IN_ID = re.compile(r"(?<![a-z])(?:patient|subject|sub|pat)[-_ ]?[a-z]*\d+", re.IGNORECASE)


def said_once(findings: Iterable[Finding]) -> list[Finding]:
    """The findings, with those that differ only by their case made into one."""
    cases: defaultdict[Finding, list[str]] = defaultdict(list)
    for finding in findings:
        common = cases[Finding(finding.severity, finding.message, finding.remedy)]
        common.extend([finding.case] if finding.case else [])
    return [
        Finding(f.severity, f.message, f.remedy, some(ids, 5) or None) for f, ids in cases.items()
    ]


def check_reading(surveys: Surveys) -> Iterator[Finding]:
    for case, survey in surveys.items():
        yield from (Finding("warning", warning, case=case) for warning in survey.warnings)
        yield from (Finding("note", note, case=case) for note in survey.notes)


def check_channels(surveys: Surveys, expected: int | None) -> Iterator[Finding]:
    """With no number `expected`, that of most cases is."""
    counts = Counter(len(survey.channels) for survey in surveys.values())
    for case, survey in surveys.items():
        expected = expected or counts.most_common(1)[0][0]
        if len(survey.channels) != expected:
            message = f"The image's number of channels is {len(survey.channels)}, not {expected}."
            yield Finding("error", message, "Mend it, or leave it out with data.exclude.", case)


def check_unwanted(
    cases: Sequence[Case], surveys: Surveys, labelling: Labelling, chosen_by_user: bool
) -> Iterator[Finding]:
    """Values and ROIs that are in no class: background by choice, or an error in the data."""
    sources = [source for target in labelling.classes for source in target.sources]
    if chosen_by_user:
        unwanted = {source for survey in surveys.values() for source, _ in survey.unwanted}
        if unwanted:
            listed = some(sorted(unwanted, key=lambda s: (isinstance(s, str), s)))
            yield Finding("note", f"Not in data.classes, and so background: {listed}.")
        for name, survey in surveys.items():
            rois = [source for source, _ in survey.unwanted if isinstance(source, str)]
            if rois and not survey.regions:
                message = f"No ROI is {some(sources)}, so the mask is empty. It has {some(rois)}."
                yield Finding("warning", message, "Add other spellings to data.classes.", name)
        return
    known = some(f"{target.name}={target.value}" for target in labelling.classes)
    for case in cases:
        for value, voxels in surveys[case.id].unwanted:
            yield Finding(
                "error",
                f"{case.labels} holds the value {value} ({voxels} voxels), which is in no class.",
                f"The classes are {known}. Add it to data.classes or set data.ignore: {value}.",
                case.id,
            )


def check_classes(surveys: Surveys, labelling: Labelling, split: Split) -> Iterator[Finding]:
    present = {n for case in split.train for n in present_classes(surveys[case], labelling)}
    if not present:
        found = {source for survey in surveys.values() for source, _ in survey.unwanted}
        held = f" The masks hold {some(sorted(found, key=str))}." if found else ""
        message = f"No training case has a voxel of any class.{held}"
        yield Finding("error", message, "Check data.labels and data.classes.")
        return
    for number, target in enumerate(labelling.classes):
        if number not in present:
            message = f"No training case has the class {target.name}, so it cannot be learned."
            yield Finding("warning", message, "Check its value or name in data.classes.")
        if labelling.ignore in folded(target.sources):
            message = f"{labelling.ignore} is both data.ignore and a value of {target.name}."
            yield Finding("error", message, "Remove it from one of them.")


def check_leaks(surveys: Surveys, split: Split) -> Iterator[Finding]:
    """The same scan, or the same patient, on both sides of the split."""
    trained = {own: case for case in split.train for own in _identities(case, surveys)}
    for case in (*split.val, *split.test):
        if shared := [own for own in _identities(case, surveys) if own in trained]:
            yield Finding(
                "warning",
                f"It is held out, but {shared[0][0]} {trained[shared[0]]}, which is trained on.",
                "Its score will be too high. Set data.group to keep such cases together.",
                case,
            )


def check_groups(cases: Sequence[Case], surveys: Surveys) -> Iterator[Finding]:
    """The same scan or patient in two groups of `cases`, which another fold would part."""
    first: dict[tuple[str, str], Case] = {}
    pairs: dict[str, None] = {}
    for case in cases:
        for identity in _identities(case.id, surveys):
            if (other := first.setdefault(identity, case)).group != case.group:
                pairs[f"{other.id} with {case.id}"] = None
    if pairs:
        yield Finding(
            "warning",
            f"Some cases seem to be the same scan or patient: {some(pairs)}. Other folds may train "
            "on one and score the other.",
            "Set data.group to keep such cases together.",
        )


def _identities(case: str, surveys: Surveys) -> Iterator[tuple[str, str]]:
    yield "has the same image as", surveys[case].image_digest
    if patient := surveys[case].patient:
        yield "has the same DICOM patient id as", patient
    if named := PATIENT_IN_ID.search(case):
        yield "seems, by its name, to be the same patient as", named[0].casefold()
