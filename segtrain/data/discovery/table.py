"""Read a CSV or TSV table of cases, tolerating the quirks of spreadsheets. Cells stay text."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from segtrain.data.discovery.patterns import Fields, composed, field_key
from segtrain.errors import InputError
from segtrain.files import read_text

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20  # how many non-empty lines are searched for the header
UNTITLED = "unnamed0"  # the key of an untitled first column, such as pandas and R write
ID_COLUMNS = ("id", "case", "caseid")
KNOWN_COLUMNS = (*ID_COLUMNS, "image", "images", "label", "labels", "mask", "split")


@dataclass(frozen=True)
class TableRow:
    line: int
    cells: Fields


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, str]  # each title as written, by its `field_key`
    rows: tuple[TableRow, ...]

    def place(self, row: TableRow) -> str:
        return f"{self.path.name}, line {row.line}"

    def first_of(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self.columns), None)

    def describe_columns(self) -> str:
        return f"The columns of {self.path.name} are {', '.join(self.columns.values())}."


def read_table(path: Path, fields: Collection[str] = ()) -> Table:
    """Read a table. `fields` are expected columns, which tell the header from a caption above."""
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is not a text table. Save it as CSV.")
    expected = {*fields, *KNOWN_COLUMNS}
    delimiter, header_line = _find_header(path, text, expected)
    records = _records(path, text, delimiter, header_line)
    _, titles = next(records)
    body = [(line, cells) for line, cells in records if cells != titles]
    if not field_key(titles[0]) and any(cells[0] for _, cells in body):
        titles[0] = "Unnamed: 0"
    keys = _column_keys(path, titles, expected)
    rows = tuple(_row(path, line, cells, keys) for line, cells in body)
    if not rows:
        raise InputError(f"{path} has no row below its header. Add a row for each case.")
    return Table(path, {key: title for key, title in zip(keys, titles, strict=True) if key}, rows)


def _find_header(path: Path, text: str, expected: set[str]) -> tuple[str, int]:
    """Return the delimiter and line number that give the most expected columns, then most cells."""
    numbered = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    best: tuple[tuple[int, int], str, int] | None = None
    for number, line in islice(numbered, MAX_HEADER_LINE):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            keys = {field_key(cell) for cell in cells} - {""}
            # An untitled first column counts too, or the first data row would beat the header.
            score = (len(keys & expected), 1 + sum(bool(cell.strip()) for cell in cells[1:]))
            if keys and (best is None or score > best[0]):
                best = (score, delimiter, number)
    if best is None:
        raise InputError(f"{path} is empty. Give a header, then a row for each case.")
    return best[1:]


def _records(
    path: Path, text: str, delimiter: str, first_line: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row that is neither empty nor a comment."""
    # Strict parsing catches an unclosed quote, but also rejects spaces after a closing one.
    body = re.sub(r'" +(?=[,;\t|\n]|$)', '"', text.split("\n", first_line - 1)[-1])
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for record in reader:
            cells = [_clean(cell) for cell in record]
            is_comment = line > first_line and cells and re.match(r"#(\s|$)", cells[0])
            if any(cells) and not is_comment:
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check the quotes in that row.") from error


def _clean(cell: str) -> str:
    text = re.sub(r"[\x00-\x1f\xa0]", " ", re.sub("[\u200b\ufeff]", "", cell)).strip()
    # People write ="007" or '007 to make a spreadsheet keep the leading zeros.
    protected = re.fullmatch(r"""="(.*)"|'(\d+)""", text)
    return composed((protected[1] or protected[2] or "") if protected else text)


def _column_keys(path: Path, titles: list[str], expected: set[str]) -> list[str]:
    keys = [field_key(title) for title in titles]
    for title, key in zip(titles, keys, strict=True):
        if key in expected and keys.count(key) > 1:
            raise InputError(f"{path} has the column {title!r} twice. Rename one.")
    return keys


def _row(path: Path, line: int, cells: list[str], keys: list[str]) -> TableRow:
    if any(cells[len(keys) :]):
        raise InputError(
            f"{path}, line {line} has {len(cells)} cells, and the header has {len(keys)}. "
            "Put quotes around any cell that holds the separator."
        )
    padded = cells + [""] * len(keys)
    return TableRow(line, {key: cell for key, cell in zip(keys, padded, strict=False) if key})
