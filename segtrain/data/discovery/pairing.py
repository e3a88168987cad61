"""Pairing images with masks, by patterns and the rows of a table.

Matching the rows of a table to the cases of a folder that needs no patterns.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from segtrain.data.discovery.cases import Candidate
from segtrain.data.discovery.layouts import DECLARED_SIDE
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

CLASS = "class"

# A column with a mistyped id still competes with one of row numbers that all happen to be ids.
RIVAL_SHARE = 2 / 3


def pair_files(
    root: Path,
    images: Sequence[str],
    labels: str,
    table: Table | None,
    missing: MissingLabels | None = None,
    has_pool: bool = False,
) -> list[Candidate]:
    """A candidate for each match of the first channel, and for each row that has none.

    If the config `has_pool`, a row may be without a mask, unless it names one.
    """
    *channels, masks = (Pattern(text, root) for text in stars_as_fields([*images, labels]))
    if any(CLASS in channel.fields for channel in channels):
        raise InputError("data.images has {class} in it, which is for data.labels. Rename it.")
    pairing = _Pairing(channels, masks, missing == "unknown" and CLASS in masks.fields, has_pool)
    if table is None:
        return pairing.from_disk()
    if not set(channels[0].fields) & set(table.columns):
        raise InputError(
            f"no field of the pattern {images[0]!r} is a column of the table. "
            f"{table.describe_columns()} Name a field after the one that identifies a case."
        )
    return pairing.from_table(table)


class _Pairing:
    def __init__(
        self, channels: Sequence[Pattern], labels: Pattern, may_be_undrawn: bool, has_pool: bool
    ) -> None:
        self.channels, self.labels = channels, labels
        self.may_be_undrawn, self.has_pool = may_be_undrawn, has_pool
        self.listings = Listings()
        self.claimed = cache(self._claimed)

    def from_disk(self) -> list[Candidate]:
        matches = self._images(self.channels[0], {})
        if not matches:
            raise InputError(self._nothing_matches(self.channels[0]))
        candidates = [self._complete(match, {}) for match in self._one_a_case(matches)]
        if all(candidate.lacks for candidate in candidates):
            example = self.labels.path(candidates[0].fields)
            raise InputError(
                f"none of the {len(candidates)} images has a mask: the first, "
                f"{matches[0].path}, would have {example}. Check data.labels."
            )
        return candidates + self._unpaired_masks(candidates)

    def from_table(self, table: Table) -> list[Candidate]:
        candidates = [found for row in table.rows for found in self._from_row(table, row)]
        cells = (row.cells.get(key, "") for row in table.rows for key in self.channels[0].fields)
        is_column = self.channels[0].text in ("{image}", "{images}")
        if not is_column and not any(map(_is_path, cells)):
            return candidates + self._without_rows(candidates)
        paths = [self.channels[0].path(candidate.fields) for candidate in candidates]
        column = table.first_of(*ID_COLUMNS)
        for candidate, name in zip(candidates, distinct_names(paths), strict=True):
            candidate.id = candidate.fields.get(column or "") or name
        return candidates

    def _without_rows(self, listed: list[Candidate]) -> list[Candidate]:
        """The labelled cases that the patterns find and the table does not name."""
        used = {path for candidate in listed for path in candidate.images}
        # A folder that no row leads to may be closed to this user.
        with suppress(InputError):
            matches = self.channels[0].matches({}, self.listings)
            others = self._one_a_case([match for match in matches if match.path not in used])
            found = [self._complete(match, {}) for match in others if self._masks(match.fields)]
            return [replace(c, lacks="row") for c in found if c.labels and not c.problems]
        return []

    def _from_row(self, table: Table, row: TableRow) -> Iterator[Candidate]:
        # A `class` column is a diagnosis or a grade, and nothing to do with the masks' files.
        cells = _unclassed(row.cells)
        of_images = dict.fromkeys(key for channel in self.channels for key in channel.fields)
        of_labels = [key for key in self.labels.fields if key in cells and key not in of_images]
        needed = [*of_images] if self.has_pool else [*of_images, *of_labels]
        blank = [table.columns[key] for key in needed if cells.get(key) == ""]
        matches = [] if blank else self._images(self.channels[0], cells)
        found = [self._complete(match, cells) for match in self._one_a_case(matches)]
        if not found:
            found = [Candidate(self._id(cells) or table.place(row), cells)]
            if blank:
                found[0].problems.append(f"its cell for {', '.join(blank)} is empty")
                if all(cells.get(key) != "" for key in of_images):
                    found[0].problems[-1] += ", which `data.unlabelled: true` would allow"
            else:
                found[0].problems.append(_missing("image", self.channels[0].path(cells)))
        # A row vouches for one case at least, and not for every scan that a pattern finds in it.
        names_mask = bool(of_labels) and all(cells[key] for key in of_labels)
        needs_mask = not self.may_be_undrawn and (names_mask or not self.has_pool)
        unlabelled = needs_mask and all(candidate.lacks for candidate in found)
        for candidate in found:
            candidate.place, candidate.fields = table.place(row), {**row.cells, **candidate.fields}
            if unlabelled:
                candidate.lacks, expected = None, self.labels.path(_unclassed(candidate.fields))
                candidate.problems.append(_missing("mask", expected))
            yield candidate

    def _one_a_case(self, matches: list[Match]) -> list[Match]:
        keys = self.channels[0].fields
        return list({tuple(m.fields[key] for key in keys): m for m in matches}.values())

    def _id(self, fields: Fields) -> str:
        return "_".join(fields[key] for key in self.channels[0].fields if fields.get(key))

    def _complete(self, first: Match, cells: Fields) -> Candidate:
        fields = first.fields
        candidate = Candidate(self._id(fields) or split_suffix(first.path.name)[0], fields)
        for channel in self.channels:
            paths = [match.path for match in self._images(channel, fields)]
            candidate.images += tuple(paths[:1])
            if len(paths) != 1:
                problem = _several(paths) if paths else _missing("image", channel.path(fields))
                candidate.problems.append(problem)
        self._add_masks(candidate)
        if any(cells.get(key, "").lower() == "none" for key in (*self.labels.fields, "label")):
            candidate.lacks = None
        return candidate

    def _add_masks(self, candidate: Candidate) -> None:
        by_class: dict[str, list[Path]] = {}
        for match in self._masks(candidate.fields):
            if match.path not in candidate.images or not match.path.is_file():
                by_class.setdefault(match.fields.get(CLASS, ""), []).append(match.path)
        candidate.problems += [_several(paths) for paths in by_class.values() if len(paths) > 1]
        if not by_class:
            candidate.lacks = "mask"
        elif CLASS in self.labels.fields:
            candidate.labels = {name: by_class[name][0] for name in sorted(by_class)}
        else:
            candidate.labels = by_class[""][0]

    def _images(self, channel: Pattern, fields: Fields) -> list[Match]:
        matches = channel.matches(fields, self.listings)
        # Beside `{class}/{id}.nii`, it is the folder of `ct/{id}.nii` that is spelt out.
        folder_bonus = 1 if "{class}/" in self.labels.text else 0
        if channel.strictness + folder_bonus <= self.labels.strictness:
            known = tuple((key, fields[key]) for key in self.labels.fields if key in fields)
            matches = [m for m in matches if m.path not in self.claimed(known)]
        named = channel.path(fields)
        return [m for m in matches if (m.path == named and exists(named)) or may_be_image(m.path)]

    def _claimed(self, known: tuple[tuple[str, str], ...]) -> set[Path]:
        """Files that match `labels`. A DICOM folder can hold both an image and its mask."""
        matches = self.labels.matches(dict(known), self.listings)
        return {match.path for match in matches if match.path.is_file()}

    def _masks(self, fields: Fields) -> list[Match]:
        if any(fields.get(key) == "" for key in self.labels.fields):
            return []
        named = self.labels.path(fields)
        matches = self.labels.matches(fields, self.listings)
        return [m for m in matches if (m.path == named and exists(named)) or may_be_mask(m.path)]

    def _unpaired_masks(self, candidates: list[Candidate]) -> list[Candidate]:
        keys = [key for key in self.labels.fields if key in self.channels[0].fields]
        paired = {tuple(candidate.fields[key] for key in keys) for candidate in candidates}
        used = {image for candidate in candidates for image in candidate.images}
        used |= {c.labels for c in candidates if isinstance(c.labels, Path)}
        unpaired = {
            self._id(match.fields): match.fields
            for match in self.labels.matches({}, self.listings)
            if tuple(match.fields[key] for key in keys) not in paired
            and match.path not in used
            and may_be_mask(match.path)
        }
        return [Candidate(name, fields, lacks="image") for name, fields in unpaired.items()]

    def _nothing_matches(self, pattern: Pattern) -> str:
        """Say what the last folder that the pattern reaches does hold."""
        folder, parts = pattern.root, pattern.text.split("/")
        for count in range(1, len(parts)):
            above = Pattern("/".join(parts[:count]) or "/", pattern.root)
            reached = (match.path for match in above.matches({}, self.listings))
            folder = next((path for path in reached if path.is_dir()), folder)
        holds = join_truncated(self.listings.names(folder)) or "nothing"
        return (
            f"no scan matches data.images, {pattern.text!r}, in {pattern.root}. {folder} holds "
            f"{holds}. Correct the pattern or data.root; `segtrain init` can suggest them."
        )


def _unclassed(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if key != CLASS}


def _is_path(cell: str) -> bool:
    return "/" in cell or "\\" in cell or bool(split_suffix(cell)[1])


def _missing(what: str, path: Path) -> str:
    return f"its {what} {path} is missing"


def _several(paths: Sequence[Path]) -> str:
    return f"several files match where one is needed: {join_truncated(paths)}"


def join_table(candidates: list[Candidate], table: Table, has_pool: bool) -> list[Candidate]:
    """A candidate for each row, and the folder's other cases as lacking one."""
    by_id = {composed(c.id): c for c in candidates if c.lacks != "row"}
    column = id_column(table, by_id)
    joined = []
    for row in table.rows:
        name = row.cells[column] or table.place(row)
        found = by_id.get(name) or Candidate(name, problems=["the folder has no such case"])
        if found.lacks and not (has_pool and found.lacks == "mask"):
            problems = [*found.problems, f"its {found.lacks} is missing"]
            found = replace(found, problems=problems, lacks=None)
        fields = dict(found.fields)
        if "split" in fields:  # A `split` column of the table goes before dataset.json's lists.
            fields[DECLARED_SIDE] = fields.pop("split")
        fields |= row.cells
        joined.append(replace(found, fields=fields, place=table.place(row)))
    listed = {candidate.id for candidate in joined}
    others = (c for c in candidates if c.id not in listed and not c.lacks)
    return joined + [replace(candidate, lacks="row") for candidate in others]


def id_column(table: Table, ids: Collection[str]) -> str:
    """The column that holds the ids. If several do, it must be titled as the id."""
    hits = {key: len({row.cells[key] for row in table.rows} & set(ids)) for key in table.columns}
    if not (most := max(hits.values())):
        raise InputError(
            f"no column of {table.path} holds case ids, such as {min(ids)!r}. "
            "Add one, or set data.images and data.labels."
        )
    if titled := [key for key in ID_COLUMNS if 2 * hits.get(key, 0) >= most]:
        return titled[0]
    holders = [key for key in hits if hits[key] >= RIVAL_SHARE * most]
    first, *rivals = [key for key in holders if key != UNTITLED] or holders
    if table.columns[first] in ids:
        raise InputError(
            f"{table.path} has the case {table.columns[first]!r} where its header should be. "
            "Put a header above the first case, with `id` as the title of that column."
        )
    for rival in rivals:
        if any(row.cells[first] != row.cells[rival] for row in table.rows):
            raise InputError(
                f"{table.path}: both {table.columns[first]!r} and {table.columns[rival]!r} could "
                "be the column of case ids. Give the right one the title `id`."
            )
    return first
