"""Pair images with their masks by path patterns, and match the rows of a table to cases."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from segtrain.data.discovery.cases import Candidate
from segtrain.data.discovery.layouts import DECLARED_SPLIT
from segtrain.data.discovery.patterns import (
    Fields,
    Listings,
    Match,
    Pattern,
    composed,
    distinct_names,
    exists,
    may_be_image,
    may_be_mask,
    split_suffix,
    stars_as_fields,
)
from segtrain.data.discovery.table import ID_COLUMNS, UNTITLED, Table, TableRow
from segtrain.errors import InputError, join_truncated
from segtrain.plan import MissingLabels

CLASS = "class"  # the field of data.labels that stands for a class's name
# A column may be the id column if it matches at least this share of the ids that the best column
# matches. So ids with a typo still compete with row numbers that all happen to be valid ids.
MIN_ID_COLUMN_SHARE = 2 / 3


def pair_files(
    root: Path,
    images: Sequence[str],
    labels: str,
    table: Table | None,
    missing_labels: MissingLabels | None = None,
    has_pool: bool = False,
) -> list[Candidate]:
    """Return a candidate for each match of the first image pattern, and for each unmatched row.

    With `has_pool`, a row needs a mask only if it names one.
    """
    *channels, masks = (Pattern(text, root) for text in stars_as_fields([*images, labels]))
    if any(CLASS in channel.fields for channel in channels):
        raise InputError("data.images has {class} in it, which is for data.labels. Rename it.")
    pairing = _Pairing(channels, masks, missing_labels, has_pool)
    if table is None:
        return pairing.from_disk()
    if not set(channels[0].fields) & set(table.columns):
        raise InputError(
            f"no field of the pattern {images[0]!r} is a column of the table. "
            f"{table.describe_columns()} Name a field after the column that identifies a case."
        )
    return pairing.from_table(table)


def join_table(candidates: list[Candidate], table: Table, has_pool: bool) -> list[Candidate]:
    """Add each row's cells to the layout's case with its id. Cases in no row become unlisted."""
    by_id = {composed(case.id): case for case in candidates if case.skipped != "unlisted"}
    if not by_id:  # dataset.json has an empty list of cases.
        return candidates
    column = id_column(table, by_id)
    joined = []
    for row in table.rows:
        case_id = row.cells[column] or table.place(row)
        case = by_id.get(case_id) or Candidate(case_id, problems=["the folder has no such case"])
        if case.skipped and not (has_pool and case.skipped == "no mask"):
            missing = "mask" if case.skipped == "no mask" else "image"
            problems = [*case.problems, f"its {missing} is missing"]
            case = replace(case, problems=problems, skipped=None)
        fields = dict(case.fields)
        if "split" in fields:  # The table's `split` column takes precedence over dataset.json.
            fields[DECLARED_SPLIT] = fields.pop("split")
        fields |= row.cells
        joined.append(replace(case, fields=fields, place=table.place(row)))
    listed = {case.id for case in joined}
    others = [case for case in candidates if case.id not in listed and not case.skipped]
    return joined + [replace(case, skipped="unlisted") for case in others]


def id_column(table: Table, ids: Collection[str]) -> str:
    """Return the key of the column that holds the `ids`. If several do, its title must decide."""
    hits = {key: len({row.cells[key] for row in table.rows} & set(ids)) for key in table.columns}
    most = max(hits.values())
    if not most:
        raise InputError(
            f"no column of {table.path} holds case ids, such as {min(ids)!r}. "
            "Add one, or set data.images and data.labels."
        )
    for key in ID_COLUMNS:
        if 2 * hits.get(key, 0) >= most:
            return key
    possible = [key for key in hits if hits[key] >= MIN_ID_COLUMN_SHARE * most]
    first, *others = [key for key in possible if key != UNTITLED] or possible
    if table.columns[first] in ids:
        raise InputError(
            f"{table.path} has the case {table.columns[first]!r} where its header should be. "
            "Put a header above the first case, with `id` as the title of that column."
        )
    for other in others:
        if any(row.cells[first] != row.cells[other] for row in table.rows):
            raise InputError(
                f"{table.path}: both {table.columns[first]!r} and {table.columns[other]!r} could "
                "be the column of case ids. Give the right one the title `id`."
            )
    return first


class _Pairing:
    """Matches one set of image and mask patterns on disk, listing each folder only once."""

    def __init__(
        self,
        channels: Sequence[Pattern],
        labels: Pattern,
        missing_labels: MissingLabels | None,
        has_pool: bool,
    ) -> None:
        self.channels = channels
        self.first = channels[0]  # Its matches define the cases, and its fields their ids.
        self.labels = labels
        self.may_be_unannotated = missing_labels == "unknown" and CLASS in labels.fields
        self.has_pool = has_pool
        self.listings = Listings()
        self.mask_files = cache(self._mask_files)

    def from_disk(self) -> list[Candidate]:
        matches = self._images(self.first, {})
        if not matches:
            raise self._no_match_error()
        candidates = [self._candidate(match, {}) for match in self._one_per_case(matches)]
        if all(candidate.skipped for candidate in candidates):
            example = self.labels.path(candidates[0].fields)
            raise InputError(
                f"none of the {len(candidates)} images has a mask: the first, "
                f"{matches[0].path}, would have {example}. Check data.labels."
            )
        return candidates + self._unpaired_masks(candidates)

    def from_table(self, table: Table) -> list[Candidate]:
        candidates = [case for row in table.rows for case in self._from_row(table, row)]
        cells = (row.cells.get(key, "") for row in table.rows for key in self.first.fields)
        holds_paths = self.first.text in ("{image}", "{images}") or any(map(_is_path, cells))
        if not holds_paths:
            return candidates + self._unlisted(candidates)
        # A whole path makes a poor id, so take the id column or what distinguishes the paths.
        paths = [self.first.path(candidate.fields) for candidate in candidates]
        column = table.first_of(*ID_COLUMNS)
        for candidate, name in zip(candidates, distinct_names(paths), strict=True):
            candidate.id = candidate.fields.get(column or "") or name
        return candidates

    def _unlisted(self, listed: list[Candidate]) -> list[Candidate]:
        """Return the labelled cases that the patterns match but the table does not list."""
        used = {path for candidate in listed for path in candidate.images}
        try:
            matches = [m for m in self.first.matches({}, self.listings) if m.path not in used]
            labelled = [match for match in self._one_per_case(matches) if self._masks(match.fields)]
            cases = [self._candidate(match, {}) for match in labelled]
        except InputError:  # A folder that no row refers to need not be readable.
            return []
        return [replace(c, skipped="unlisted") for c in cases if c.labels and not c.problems]

    def _from_row(self, table: Table, row: TableRow) -> list[Candidate]:
        cells = _without_class(row.cells)
        image_keys = list(dict.fromkeys(key for channel in self.channels for key in channel.fields))
        label_keys = [key for key in self.labels.fields if key in cells and key not in image_keys]
        required = image_keys if self.has_pool else image_keys + label_keys
        blank = [table.columns[key] for key in required if cells.get(key) == ""]
        matches = [] if blank else self._images(self.first, cells)
        candidates = [self._candidate(match, cells) for match in self._one_per_case(matches)]
        if not candidates:
            if blank:
                problem = f"its cell for {', '.join(blank)} is empty"
                if all(cells.get(key) != "" for key in image_keys):
                    problem += ", which `data.unlabelled: true` would allow"
            else:
                problem = f"its image {self.first.path(cells)} is missing"
            candidates = [Candidate(self._id(cells) or table.place(row), cells, problems=[problem])]
        # A row can match several scans, such as a patient's series. One with a mask is enough.
        names_mask = bool(label_keys) and all(cells[key] for key in label_keys)
        needs_mask = not self.may_be_unannotated and (names_mask or not self.has_pool)
        lacks_mask = needs_mask and all(candidate.skipped for candidate in candidates)
        for candidate in candidates:
            candidate.place = table.place(row)
            candidate.fields = {**row.cells, **candidate.fields}
            if lacks_mask:
                candidate.skipped = None
                expected = self.labels.path(_without_class(candidate.fields))
                candidate.problems.append(f"its mask {expected} is missing")
        return candidates

    def _one_per_case(self, matches: list[Match]) -> list[Match]:
        by_case = {tuple(m.fields[key] for key in self.first.fields): m for m in matches}
        return list(by_case.values())

    def _id(self, fields: Fields) -> str:
        return "_".join(fields[key] for key in self.first.fields if fields.get(key))

    def _candidate(self, first: Match, cells: Fields) -> Candidate:
        """Build a candidate from the match of its first channel, by finding its other files."""
        fields = first.fields
        candidate = Candidate(self._id(fields) or split_suffix(first.path.name)[0], fields)
        for channel in self.channels:
            paths = [match.path for match in self._images(channel, fields)]
            candidate.images += tuple(paths[:1])
            if not paths:
                candidate.problems.append(f"its image {channel.path(fields)} is missing")
            elif len(paths) > 1:
                candidate.problems.append(_several(paths))

        by_class = defaultdict(list)
        for match in self._masks(fields):
            if match.path not in candidate.images or not match.path.is_file():
                by_class[match.fields.get(CLASS, "")].append(match.path)
        candidate.problems += [_several(paths) for paths in by_class.values() if len(paths) > 1]
        if by_class and CLASS in self.labels.fields:
            candidate.labels = {name: by_class[name][0] for name in sorted(by_class)}
        elif by_class:
            candidate.labels = by_class[""][0]
        # The label `none` in a table declares a case whose mask is empty.
        elif all(cells.get(key, "").lower() != "none" for key in (*self.labels.fields, "label")):
            candidate.skipped = "no mask"
        return candidate

    def _images(self, channel: Pattern, fields: Fields) -> list[Match]:
        """Match a channel. A file that both patterns match goes to the more specific pattern."""
        matches = channel.matches(fields, self.listings)
        # `ct/{id}.nii` is more specific than `{class}/{id}.nii`, though their names are equally so.
        folder_bonus = 1 if "{class}/" in self.labels.text else 0
        if channel.specificity + folder_bonus <= self.labels.specificity:
            known = tuple((key, fields[key]) for key in self.labels.fields if key in fields)
            matches = [match for match in matches if match.path not in self.mask_files(known)]
        exact = channel.path(fields)
        return [m for m in matches if (m.path == exact and exists(exact)) or may_be_image(m.path)]

    def _mask_files(self, fields: tuple[tuple[str, str], ...]) -> set[Path]:
        """Return the files that match `labels`. Folders are omitted: one may hold the image too."""
        matches = self.labels.matches(dict(fields), self.listings)
        return {match.path for match in matches if match.path.is_file()}

    def _masks(self, fields: Fields) -> list[Match]:
        if any(fields.get(key) == "" for key in self.labels.fields):
            return []
        exact = self.labels.path(fields)
        matches = self.labels.matches(fields, self.listings)
        return [m for m in matches if (m.path == exact and exists(exact)) or may_be_mask(m.path)]

    def _unpaired_masks(self, candidates: list[Candidate]) -> list[Candidate]:
        keys = [key for key in self.labels.fields if key in self.first.fields]
        paired = {tuple(candidate.fields[key] for key in keys) for candidate in candidates}
        used = {image for candidate in candidates for image in candidate.images}
        used |= {case.labels for case in candidates if isinstance(case.labels, Path)}
        unpaired = {
            self._id(match.fields): match.fields
            for match in self.labels.matches({}, self.listings)
            if tuple(match.fields[key] for key in keys) not in paired
            and match.path not in used
            and may_be_mask(match.path)
        }
        return [Candidate(name, fields, skipped="no image") for name, fields in unpaired.items()]

    def _no_match_error(self) -> InputError:
        """Build an error that lists the contents of the deepest folder that the pattern reaches."""
        text, root = self.first.text, self.first.root
        parts = text.split("/")
        folder = root
        for depth in range(1, len(parts)):
            matches = Pattern("/".join(parts[:depth]) or "/", root).matches({}, self.listings)
            folder = next((match.path for match in matches if match.path.is_dir()), folder)
        contents = join_truncated(self.listings.names(folder)) or "nothing"
        return InputError(
            f"no scan matches data.images, {text!r}, in {root}. {folder} holds {contents}. "
            "Correct the pattern or data.root; `segtrain init` can suggest them."
        )


def _without_class(cells: Fields) -> Fields:
    """Drop a `class` column. It holds a diagnosis or a grade, and must not fill in `{class}`."""
    return {key: value for key, value in cells.items() if key != CLASS}


def _is_path(cell: str) -> bool:
    return "/" in cell or "\\" in cell or bool(split_suffix(cell)[1])


def _several(paths: Sequence[Path]) -> str:
    return f"several files match where one is needed: {join_truncated(paths)}"
