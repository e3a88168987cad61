"""What columns, fields and names suggest about splits and patients.

A hint is only ever warned of, or written by `init` into a config. It never decides a split.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from segtrain.discovery.cases import Case, Side
from segtrain.discovery.guessing.items import words
from segtrain.discovery.listing import shared_length, split_suffix

PATIENT_COLUMN = re.compile(
    r"(patient|pat|pt|subject|subj|sub|participant|person|animal|donor|mrn|pid)"
    r"(id|uid|no|nr|num|number|name|code)?"
)
SPLIT_COLUMN = re.compile(
    r"(data|cv|k|is|in)?(split|set|subset|partition|fold|train|training|val|validation|test|holdout)"
    r"(set|split|fold|id|no|number|name|\d+)?|train\w*(val|test)\w*"
)
_SIDES: dict[str, Side] = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "validation", "valid", "va", "dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout", "ts", "eval", "external"), "test"),
}
# The others are common enough to mean nothing, unless some cases are marked for training.
_PLAIN_WORDS = {"val", "validation", "test", "testing", "holdout", "heldout"}
_NOT_A_PATIENT = re.compile(
    r"((site|center|centre|hospital|scanner|batch|fold)[-_ ]?[^-_ /]*|(train|val|test)[a-z]*)$",
    re.IGNORECASE,
)
_VISIT = (
    r"[-_ /](ed|es|pre|post|baseline|follow-?up|fu|visit|ses|session|frame|tp|timepoint|day|week)"
    r"(?![a-z])"
)
MAX_MARK_WORDS = 3
MAX_SCANS_A_PATIENT = 15


def marked_sides(texts: Mapping[str, str]) -> dict[str, Side]:
    """The side that each case's text names, if the texts read as a split."""
    named = {case: own for case, text in texts.items() for own in _side_words(text)}
    sides = {case: _SIDES[word] for case, word in named.items()}
    if "train" not in sides.values():
        sides = {case: side for case, side in sides.items() if named[case] in _PLAIN_WORDS}
    return sides if len({sides.get(case) for case in texts}) > 1 else {}


def _side_words(text: str) -> Iterator[str]:
    joined = re.sub(r"(?i)(h[eo]ld)[\W_]?out", "holdout", text)
    return (word for word in words(re.sub(r"(?i)set\b", "", joined)) if word in _SIDES)


def marks_in_column(cases: Sequence[Case], key: str) -> dict[str, Side]:
    """Longer cells are remarks or paths, in which `test` says nothing."""
    cells = {case.id: case.fields.get(key, "") for case in cases}
    return marked_sides(
        {c: cell for c, cell in cells.items() if len(words(cell)) <= MAX_MARK_WORDS}
    )


def image_paths(cases: Sequence[Case]) -> dict[str, str]:
    """Each case's first image, below the folder that all share and without its suffix."""
    parts = {case.id: case.images[0].parts for case in cases if case.images}
    shared = shared_length([own[:-1] for own in parts.values()])
    return {case: split_suffix(Path(*own[shared:]).as_posix())[0] for case, own in parts.items()}


def spelling(name: str) -> str:
    """What `P01`, `p1` and `P-1` have in common."""
    pieces = re.findall(r"\d+|[^\W\d_]+", name.casefold())
    return " ".join(piece.lstrip("0") or "0" for piece in pieces)


def patients_by_name(names: Mapping[str, str]) -> dict[str, str]:
    """Each case's patient, if the names go on after one, as `017_ED` and `ann/visit2` do.

    Unless a word such as `visit` says so, it takes more patients than any of them has scans:
    sites are few, and have many.
    """
    starts = {case: _starts(name) for case, name in names.items()}
    for depth in range(max(map(len, starts.values()), default=0)):
        patients = {case: own[min(depth, len(own) - 1)] for case, own in starts.items()}
        scans = Counter(patients.values())
        rests = (names[case].removeprefix(patient) for case, patient in patients.items())
        are_visits = all(re.match(f"{_VISIT}|$", rest, re.IGNORECASE) for rest in rests)
        are_few = max(scans.values()) <= min(len(scans), MAX_SCANS_A_PATIENT)
        if 1 < len(scans) < len(names) and (are_visits or are_few):
            return patients
    return {}


def _starts(name: str) -> list[str]:
    """`name` up to each number, folder and visit, and then the whole of it."""
    ends = re.finditer(rf"\d[^-_ /]*|.(?=/|{_VISIT})", name, re.IGNORECASE)
    starts = (name[: found.end()] for found in ends)
    return [*(start for start in starts if not _NOT_A_PATIENT.search(start)), name]
