"""Atomic writes: a file, or a set of files, is written either completely or not at all."""

import csv
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from segtrain.errors import SegtrainError

PARTIAL_PREFIX = ".partial-"
PARTIAL_ENDING_CHARACTERS = 50  # A long name is trimmed so that the prefix still fits.
STAGE_PREFIX = ".unfinished-"
FORMULA_STARTS = ("=", "+", "-", "@")


def check_folder(folder: Path) -> Path:
    """Check early that `folder` is writable. Return it, or its nearest existing parent."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise SegtrainError(
            f"cannot write to {folder}: {nearest} is not a writable folder. Choose another output."
        )
    return nearest


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a temporary path with `target`'s suffixes, which replaces `target` on success."""
    partial = _hidden_beside(target)
    try:
        with _writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        with _renaming(target):
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    """Yield a temporary folder on `destination`'s disk, for files whose names are not yet final."""
    with _writing(destination):
        stage = tempfile.TemporaryDirectory(
            prefix=STAGE_PREFIX, dir=check_folder(destination), ignore_cleanup_errors=True
        )
    with stage as name:
        yield Path(name)


def move_all(files: Mapping[Path, Path], removed: Iterable[Path] = ()) -> None:
    """Move staged files into place and delete `removed`. If any step fails, undo all of them.

    `files` maps each target to its staged file.
    """
    # The last target needs no backup: one atomic rename replaces it, so it is never absent.
    old = [path for path in (*removed, *list(files)[:-1]) if os.path.lexists(path)]
    backups = {path: _hidden_beside(path) for path in old}
    with ExitStack() as undo:
        for path, backup in backups.items():
            rename(path, backup)
            undo.callback(backup.replace, path)
        for target, file in files.items():
            with staged(target) as partial:
                shutil.move(file, partial)
            undo.callback(target.unlink)
        undo.pop_all()
    for backup in backups.values():
        backup.unlink(missing_ok=True)


def rename(path: Path, target: Path) -> None:
    """Move a file or a folder to an unused name on the same disk."""
    with _renaming(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets a leading quote."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in (header, *rows))
    # A file name need not be valid Unicode.
    write_text(path, text.getvalue().encode(errors="replace").decode())


def _hidden_beside(path: Path) -> Path:
    ending = path.name[-PARTIAL_ENDING_CHARACTERS:]
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{ending}")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SegtrainError(
            f"cannot write {path}: {error.strerror or error}. "
            "Check that the disk has room and that the folder is writable."
        ) from error


@contextmanager
def _renaming(path: Path) -> Iterator[None]:
    """Explain a failed rename. Windows cannot move an open file, or a folder that contains one."""
    with _writing(path):
        try:
            yield
        except PermissionError as error:
            what = "a file in it" if path.is_dir() else "it"
            raise SegtrainError(
                f"cannot replace {path}: {error.strerror}. Another program, such as a viewer or a "
                f"spreadsheet, may have {what} open. Close it there, and run the command again."
            ) from error
