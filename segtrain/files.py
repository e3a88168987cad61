"""Safe file names, writing whole or not at all, and reading text as editors save it."""

import csv
import io
import os
import re
import shutil
import tempfile
import unicodedata
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import chardet

from segtrain.errors import InputError, SegtrainError
from segtrain.events import WarningEvent, log_event

PARTIAL_PREFIX = ".partial-"
PARTIAL_ENDING_CHARACTERS = 50  # so that a name of any valid length leaves room for the prefix
TEXT_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
# File systems allow 255; the rest is room for numbers and suffixes.
MAX_NAME_BYTES = 180
FORMULA_STARTS = ("=", "+", "-", "@")


def safe_name(text: str) -> str:
    """Any text as one visible file name that is valid on Linux, macOS and Windows."""
    name = re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]|\.{2,}', "_", text)
    name = name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
    name = name.replace("?", "_").strip(" .")
    return f"_{name}" if not name or WINDOWS_DEVICE.match(name) else name


def name_key(name: str) -> str:
    """Equal for names that are one file on some disk: macOS ignores case and Unicode's forms."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def check_folder(folder: Path) -> None:
    """Fail now, as a write to `folder` would after the work."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise SegtrainError(
            f"cannot write to {folder}: {nearest} is not a writable folder. Choose another output."
        )


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path with `path`'s suffixes, which replaces `path` if the block succeeds."""
    ending = path.name[-PARTIAL_ENDING_CHARACTERS:]
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{ending}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SegtrainError(
            f"cannot write {path}: {error.strerror or error}. "
            "Check that the disk has room and that the folder is writable."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose files go to `folder` if the block succeeds."""
    with tempfile.TemporaryDirectory() as stage:
        yield Path(stage)
        for file in filter(Path.is_file, Path(stage).rglob("*")):
            with atomic_write(folder / file.relative_to(stage)) as partial:
                shutil.copyfile(file, partial)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A CSV file, whose text is marked where a spreadsheet would run it as a formula."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in (header, *rows))
    # A file name need not be valid Unicode.
    write_text(path, text.getvalue().encode(errors="replace").decode())


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, without its BOM and with plain newlines."""
    try:
        raw = path.read_bytes()
        found = chardet.detect(raw, include_encodings=TEXT_ENCODINGS, max_bytes=len(raw) + 1)
        text = raw.decode(found["encoding"] or "utf-8")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not text, or mixes encodings (see byte {error.start}). Save it as UTF-8 "
            "text, and a spreadsheet as CSV."
        ) from error
    if found["encoding"] == "Windows-1252" and not text.isascii():
        # Every other 8-bit encoding decodes as this one too, to the wrong letters.
        word = next(word for word in re.split(r"[\x00-/:-@]", text) if not word.isascii())
        message = f"{path} is read as Windows-1252. If {word!r} is misspelt, save it as UTF-8."
        log_event(WarningEvent(message))
    return text.replace("\r\n", "\n").replace("\r", "\n")
