"""Which cases the data calls train, val or test: by a column, a field, a folder or a name."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from segtrain.config import DataConfig
from segtrain.data.discovery.cases import Case, Side
from segtrain.data.discovery.patterns import distinct_parts, field_key, split_suffix
from segtrain.errors import Finding, join_truncated

SPLIT_COLUMN = re.compile(
    r"(data|cv|k|is|in)?(split|set|subset|partition|fold|train|training|val|validation|test|holdout)"
    r"(set|split|fold|id|no|number|name|\d+)?|train\w*(val|test)\w*"
)
_SIDES: dict[str, Side] = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(
        ("val", "validation", "valid", "validate", "va", "dev", "tune", "tuning"), "val"
    ),
    **dict.fromkeys(("test", "testing", "holdout", "ts", "eval", "external"), "test"),
}
# The others are common enough to mean nothing, unless some cases are marked for training.
_PLAIN_WORDS = {"train", "training", "val", "validation", "test", "testing", "holdout"}
_YES, _NO = {"1", "1.0", "true", "yes", "y", "x"}, {"0", "0.0", "false", "no", "n", ""}
# Longer cells are remarks, in which `test` says nothing.
MAX_CELL_WORDS = 3
Marks = dict[str, Side]  # by case


def side_of(text: str, only_plain_words: bool = False) -> Side | None:
    """The side that a text such as `Training set` or `imagesTs` names. `test` comes first."""
    known = _PLAIN_WORDS if only_plain_words else _SIDES
    named = {_SIDES[word] for word in _words(text) if word in known}
    order: tuple[Side, ...] = ("test", "train", "val")
    return next((side for side in order if side in named), None)


def deciding_column(data: DataConfig) -> str | None:
    """The column each of whose cells must be a side, or empty."""
    if data.split == "none":
        return None
    return "split" if data.split in ("auto", "legacy") else field_key(data.split)


def with_sides(cases: Sequence[Case], data: DataConfig) -> tuple[tuple[Case, ...], list[Finding]]:
    """The cases with their sides, and what there is to say of how those were found."""
    column = deciding_column(data)
    cases = [replace(case, split=side_of(case.fields.get(column or "", ""))) for case in cases]
    if data.split != "auto":
        return tuple(cases), []

    sides: Marks = {case.id: case.split for case in cases if case.split}
    has_split, findings = bool(sides), list[Finding]()
    deciders = dict.fromkeys(sides, "split")
    for key, marks in _columns(cases):
        if has_split:
            marks = {case: side for case, side in marks.items() if side == "test"}
        if SPLIT_COLUMN.fullmatch(key) and "train" in marks.values():
            findings += _unknown_sides(cases, key, marks)
        findings += _contradictions(f"the column or field `{key}`", marks, sides, deciders)
        findings += _followed(f"The column or field `{key}`", marks, sides)
        sides, deciders = marks | sides, dict.fromkeys(marks, key) | deciders
    for marks in _folders(cases):
        if deciders:
            marks = {case: side for case, side in marks.items() if side == "test"}
        findings += _contradictions("the folder", marks, sides, deciders)
        findings += _followed("The folder", marks, sides)
        sides = marks | sides | {case: "test" for case in marks if marks[case] == "test"}
    named = {} if deciders else _named_test(cases)
    findings += _followed("The file's name", named, sides)
    sides |= named
    if not sides:
        findings += _unread_columns(cases)
    return tuple(replace(case, split=sides.get(case.id)) for case in cases), findings


def marks_in_column(key: str, cells: Mapping[str, str]) -> Marks:
    """The side that each cell gives, if the column reads as a split."""
    is_titled = bool(SPLIT_COLUMN.fullmatch(key))
    flagged = side_of(re.sub("^i[sn]", "", key), only_plain_words=True) if is_titled else None
    if flagged and {cell.lower() for cell in cells.values()} <= _YES | _NO:
        chosen = {case for case, cell in cells.items() if cell.lower() in _YES}
        if flagged == "train":
            return {case: "train" if case in chosen else "test" for case in cells if chosen}
        return dict.fromkeys(chosen, flagged)
    if is_titled:
        sides = {case: side_of(cell) for case, cell in cells.items()}
        return {case: side for case, side in sides.items() if side}
    short = {case: cell for case, cell in cells.items() if len(_words(cell)) <= MAX_CELL_WORDS}
    return _marks(dict.fromkeys(cells, "") | short)


def _words(text: str) -> list[str]:
    """`imagesTs/Hold-out testset2` as images, ts, holdout and test."""
    text = re.sub(r"(?i)h[eo]ld[\W_]?out", " holdout ", unicodedata.normalize("NFKC", text))
    words = (word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text))
    return [re.sub(r"(?<=.)(set|data)$", "", word) for word in words]


def _marks(texts: Mapping[str, str]) -> Marks:
    """The side that each case's text names. What all the cases are called says nothing."""
    sides = {case: side_of(text) for case, text in texts.items()}
    if "train" not in sides.values():
        sides = {case: side_of(text, only_plain_words=True) for case, text in texts.items()}
    if len(set(sides.values())) < 2:
        return {}
    return {case: side for case, side in sides.items() if side}


def _cells(cases: Sequence[Case]) -> dict[str, dict[str, str]]:
    keys = dict.fromkeys(key for case in cases for key in case.fields if key != "split")
    return {key: {case.id: case.fields.get(key, "") for case in cases} for key in keys}


def _columns(cases: Sequence[Case]) -> Iterator[tuple[str, Marks]]:
    """Ids and paths are left to the rules for names and folders."""
    for key, cells in _cells(cases).items():
        if not any(cell == case or split_suffix(cell)[1] for case, cell in cells.items()):
            yield key, marks_in_column(key, cells)


def _folders(cases: Sequence[Case]) -> Iterator[Marks]:
    """Of the images, and then of the masks."""
    for place in (0, -1):
        paths = {case.id: case.paths[place] for case in cases if place == 0 or case.labels}
        parts = distinct_parts({case: path.parent for case, path in paths.items()})
        yield _marks({case: "/".join(own) for case, own in parts.items()})


def _named_test(cases: Sequence[Case]) -> Marks:
    names = {case.id: f"{case.id} {case.images[0].name}" for case in cases}
    tested = [case for case, name in names.items() if side_of(name, True) == "test"]
    return dict.fromkeys(tested, "test") if len(tested) < len(cases) else {}


def _unknown_sides(cases: Sequence[Case], key: str, marks: Marks) -> Iterator[Finding]:
    """Beside `train`, any other word may mean a case that is to be held out."""
    cells = {case.fields.get(key, "") for case in cases if case.id not in marks} - {""}
    if cells:
        yield Finding(
            "error",
            f"The column or field `{key}` has train, and also {join_truncated(sorted(cells))}.",
            "Write train, val or test there, or set `data.split: none` to use every case.",
        )


def _contradictions(
    source: str, marks: Marks, sides: Marks, deciders: Mapping[str, str]
) -> Iterator[Finding]:
    disputed = [case for case, side in marks.items() if case in deciders and sides[case] != side]
    if disputed:
        first = disputed[0]
        yield Finding(
            "error",
            f"{first} is {sides[first]} by `{deciders[first]}`, and {marks[first]} by {source}. "
            f"They disagree on {join_truncated(disputed)}.",
            f"Name the one that decides, as in `data.split: {deciders[first]}`.",
        )


def _followed(source: str, marks: Marks, sides: Marks) -> Iterator[Finding]:
    for side, fate in (("test", "never trained on"), ("val", "held out")):
        cases = [case for case in marks if marks[case] == side and sides.get(case) != side]
        if cases:
            message = f"{source} calls these cases {side}, so they are {fate}"
            remedy = "To use them like any other, set `data.split: none`."
            yield Finding("note", f"{message}: {join_truncated(sorted(cases))}.", remedy)


def _unread_columns(cases: Sequence[Case]) -> Iterator[Finding]:
    for key, cells in _cells(cases).items():
        if SPLIT_COLUMN.fullmatch(key) and len(set(cells.values())) > 1:
            yield Finding(
                "warning",
                f"The column or field `{key}` calls no case train, val or test, so it is not used.",
                "To follow it, write those words in it.",
            )
