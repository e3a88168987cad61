"""Detect cases that the data marks as train, val or test, by a column, a folder or a file name."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from segtrain.config import DataConfig
from segtrain.data.discovery.cases import Case, SplitName
from segtrain.data.discovery.patterns import distinct_parts, field_key, split_suffix
from segtrain.errors import Finding, join_truncated

_SPLIT_TITLE = re.compile(
    r"(data|cv|k|is|in)?(split|set|subset|partition|fold|train|training|val|validation|test|holdout)"
    r"(set|split|fold|id|no|number|name|\d+)?|train\w*(val|test)\w*"
)
# In order of precedence, for a text that names several splits.
_SPLIT_WORDS: dict[SplitName, set[str]] = {
    "test": {"test", "testing", "holdout", "ts", "eval", "external"},
    "train": {"train", "training", "tr"},
    "val": {"val", "validation", "valid", "validate", "va", "dev", "tune", "tuning"},
}
# The remaining words have other common meanings, so they count only if some case is marked train.
_UNAMBIGUOUS_WORDS = {"train", "training", "val", "validation", "test", "testing", "holdout"}
_YES = {"1", "1.0", "true", "yes", "y", "x"}
_NO = {"0", "0.0", "false", "no", "n", ""}
# A longer cell is free text, in which `test` does not name a split.
MAX_CELL_WORDS = 3
Splits = dict[str, SplitName]  # by case id


def assign_splits(
    cases: Sequence[Case], data: DataConfig
) -> tuple[tuple[Case, ...], list[Finding]]:
    """Return the cases with `split` set, and findings on where the splits came from or conflict."""
    column = split_column(data) or ""
    cells = {case.id: case.fields.get(column, "") for case in cases}
    splits = _parse_splits(cells)
    findings: list[Finding] = []
    if data.split == "auto":
        splits, findings = _detect_splits(cases, splits)
    return tuple(replace(case, split=splits.get(case.id)) for case in cases), findings


def split_column(data: DataConfig) -> str | None:
    """Return the key of the column in which every cell must be a split's name or empty."""
    if data.split == "none":
        return None
    return "split" if data.split in ("auto", "legacy") else field_key(data.split)


def parse_split(text: str, *, strict: bool = False) -> SplitName | None:
    """Return the split that a text such as `Training set` or `imagesTs` names, if any.

    With `strict`, ambiguous words such as `dev` and `ts` are ignored.
    """
    words = set(_words(text))
    if strict:
        words &= _UNAMBIGUOUS_WORDS
    return next((split for split, names in _SPLIT_WORDS.items() if words & names), None)


def splits_in_column(key: str, cells: Mapping[str, str]) -> Splits:
    """Return the split that each case's cell names. It is empty if this is not a split column."""
    if not _SPLIT_TITLE.fullmatch(key):
        short = {
            case: cell if len(_words(cell)) <= MAX_CELL_WORDS else ""
            for case, cell in cells.items()
        }
        return _differing_splits(short)
    flagged = parse_split(re.sub("^i[sn]", "", key), strict=True)
    if not flagged or not {cell.lower() for cell in cells.values()} <= _YES | _NO:
        return _parse_splits(cells)
    # This is a yes-or-no column, such as `is_test` or `train`.
    chosen = {case for case, cell in cells.items() if cell.lower() in _YES}
    if flagged == "train" and chosen:
        return {case: "train" if case in chosen else "test" for case in cells}
    return dict.fromkeys(chosen, flagged)


def _detect_splits(cases: Sequence[Case], explicit: Splits) -> tuple[Splits, list[Finding]]:
    """Extend the splits of the `split` column from other columns, then folders, then file names.

    Other columns can add only test cases to a `split` column, and folders can add only test cases
    to any column. File names count only if no column assigns a split.
    """
    splits = explicit
    deciding_columns = dict.fromkeys(splits, "split")  # by case id
    findings: list[Finding] = []
    columns = _other_columns(cases)
    for key, cells in columns.items():
        if any(cell == case or split_suffix(cell)[1] for case, cell in cells.items()):
            continue  # Ids and paths are left to the rules for folders and file names.
        proposed = splits_in_column(key, cells)
        if explicit:
            proposed = _test_only(proposed)
        if _SPLIT_TITLE.fullmatch(key) and "train" in proposed.values():
            findings += _unknown_split_errors(key, cells, proposed)
        findings += _conflicts(f"the column or field `{key}`", proposed, splits, deciding_columns)
        findings += _held_out_notes(f"The column or field `{key}`", proposed, splits)
        splits = proposed | splits
        deciding_columns = dict.fromkeys(proposed, key) | deciding_columns

    image_folders = {case.id: case.paths[0].parent for case in cases}
    mask_folders = {case.id: case.paths[-1].parent for case in cases if case.labels}
    for folders in (image_folders, mask_folders):
        names = {case: "/".join(parts) for case, parts in distinct_parts(folders).items()}
        proposed = _differing_splits(names)
        if deciding_columns:
            proposed = _test_only(proposed)
        findings += _conflicts("the folder", proposed, splits, deciding_columns)
        findings += _held_out_notes("The folder", proposed, splits)
        splits = proposed | splits | _test_only(proposed)

    if not deciding_columns:
        names = {case.id: f"{case.id} {case.images[0].name}" for case in cases}
        proposed = _test_only(_parse_splits(names, strict=True))
        if len(proposed) < len(cases):
            findings += _held_out_notes("The file's name", proposed, splits)
            splits = splits | proposed
    if not splits:
        findings += _unused_column_warnings(columns)
    return splits, findings


def _words(text: str) -> list[str]:
    """Split a text into words: `imagesTs/Hold-out testset2` gives images, ts, holdout, test."""
    text = re.sub(r"(?i)h[eo]ld[\W_]?out", " holdout ", unicodedata.normalize("NFKC", text))
    words = (word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text))
    return [re.sub(r"(?<=.)(set|data)$", "", word) for word in words]


def _parse_splits(texts: Mapping[str, str], *, strict: bool = False) -> Splits:
    parsed = {case: parse_split(text, strict=strict) for case, text in texts.items()}
    return {case: split for case, split in parsed.items() if split}


def _differing_splits(texts: Mapping[str, str]) -> Splits:
    """Return the split that each case's text names, or nothing if all cases name the same one."""
    splits = _parse_splits(texts)
    if "train" not in splits.values():
        splits = _parse_splits(texts, strict=True)
    return splits if len({splits.get(case) for case in texts}) > 1 else {}


def _test_only(splits: Splits) -> Splits:
    return {case: split for case, split in splits.items() if split == "test"}


def _other_columns(cases: Sequence[Case]) -> dict[str, dict[str, str]]:
    """Return the cells of every column and field except `split`, by key and then by case id."""
    keys = dict.fromkeys(key for case in cases for key in case.fields if key != "split")
    return {key: {case.id: case.fields.get(key, "") for case in cases} for key in keys}


def _unknown_split_errors(key: str, cells: Mapping[str, str], splits: Splits) -> Iterator[Finding]:
    """In a column that contains `train`, an unknown word may mark a case to be held out."""
    unknown = {cell for case, cell in cells.items() if cell and case not in splits}
    if unknown:
        yield Finding(
            "error",
            f"The column or field `{key}` has train, and also {join_truncated(sorted(unknown))}.",
            "Write train, val or test there, or set `data.split: none` to use every case.",
        )


def _conflicts(
    source: str, proposed: Splits, splits: Splits, columns: Mapping[str, str]
) -> Iterator[Finding]:
    disputed = [case for case in proposed if case in columns and splits[case] != proposed[case]]
    if disputed:
        first = disputed[0]
        yield Finding(
            "error",
            f"{first} is {splits[first]} by `{columns[first]}`, and {proposed[first]} by {source}. "
            f"They disagree on {join_truncated(disputed)}.",
            f"Name the one that decides, as in `data.split: {columns[first]}`.",
        )


def _held_out_notes(source: str, proposed: Splits, splits: Splits) -> Iterator[Finding]:
    for split, effect in (("test", "never trained on"), ("val", "held out")):
        added = [case for case in proposed if proposed[case] == split and splits.get(case) != split]
        if added:
            message = f"{source} calls these cases {split}, so they are {effect}"
            remedy = "To use them like any other, set `data.split: none`."
            yield Finding("note", f"{message}: {join_truncated(sorted(added))}.", remedy)


def _unused_column_warnings(columns: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    for key, cells in columns.items():
        if _SPLIT_TITLE.fullmatch(key) and len(set(cells.values())) > 1:
            yield Finding(
                "warning",
                f"The column or field `{key}` calls no case train, val or test, so it is not used.",
                "To use it, write those words in it.",
            )
