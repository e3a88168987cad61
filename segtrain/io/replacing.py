"""A command replaces only its own earlier output for the same input. All else is kept."""

import filecmp
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from segtrain.events import OnEvent, WarningEvent
from segtrain.files import atomic_write, check_folder
from segtrain.io.marks import Kind, Origin, is_own, write_mark
from segtrain.io.writing import all_or_none

STAGE_PREFIX = ".unfinished-"


def numbered(name: str) -> Iterator[str]:
    """`name`, `name_2`, `name_3` and so on."""
    return itertools.chain([name], (f"{name}_{copy}" for copy in itertools.count(2)))


def in_the_way(paths: Iterable[Path], is_replaceable: Callable[[Path], bool]) -> Path | None:
    """The first thing that must be kept, and that writing these files would need to replace."""
    for path in paths:
        if os.path.lexists(path) and not is_replaceable(path):
            return path
    return None


def kept(old: Path, new: Path | str) -> WarningEvent:
    return WarningEvent(
        f"{old} is kept: it was not written for this input, or was changed since. "
        f"The new result is {new}."
    )


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a hidden place in `folder`, for files that have yet to get their names."""
    check_folder(folder)
    stage = folder / f"{STAGE_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def move_all(files: Iterable[Path], targets: Iterable[Path]) -> None:
    with all_or_none() as written:
        for file, target in zip(files, targets, strict=True):
            with atomic_write(target) as partial:
                shutil.move(file, partial)
            written.append(target)


def deliver(
    files: Sequence[Path], output: Path, suffix: str, kind: Kind, origin: Origin, on_event: OnEvent
) -> list[Path]:
    """Move a staged file to `output`, or those of a staged folder to a folder of its stem."""
    cut = len(output.name) - len(suffix)
    stem, is_folder = output.name[:cut], not files[0].parent.name.startswith(STAGE_PREFIX)

    def targets(name: str) -> dict[Path, Path]:
        if is_folder:
            return {output.with_name(name) / file.name: file for file in files}
        return {output.with_name(name + output.name[cut:]): files[0]}

    def obstacle(name: str) -> Path | None:
        new = targets(name)
        return in_the_way(new, lambda old: is_own(old, kind, origin) or _is_copy(old, new[old]))

    name = next(name for name in numbered(stem) if not obstacle(name))
    paths = list(targets(name))
    if old := obstacle(stem):
        on_event(kept(old, paths[0].parent if is_folder else paths[0]))
    for file in files:
        write_mark(file, kind, origin)
    move_all(files, paths)
    return paths


def _is_copy(old: Path, new: Path) -> bool:
    return os.access(old, os.R_OK) and filecmp.cmp(old, new, shallow=False)
