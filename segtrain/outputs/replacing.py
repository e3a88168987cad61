"""Deciding whether a new output may replace an existing file.

A command replaces a file only if it wrote that file, for the same input, and the file has not been
edited since. Any other file is kept, and the new output gets a numbered name.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.errors import join_truncated
from segtrain.events import OnEvent, WarningEvent
from segtrain.outputs.staging import check_folder, move_all, rename
from segtrain.outputs.tags import Tag, is_own, read_tag, write_tag

WHY_KEPT = "was not written for this input, or has changed since"


def numbered(name: str) -> Iterator[str]:
    """Yield `name`, `name_2`, `name_3` and so on."""
    return itertools.chain([name], (f"{name}_{copy}" for copy in itertools.count(2)))


def must_keep(path: Path, tag: Tag) -> bool:
    """Whether something exists at `path` that a new file with this tag may not replace."""
    return os.path.lexists(path) and not is_own(path, tag.kind, tag.origin)


def choose_path(
    candidates: Iterable[Path], to_keep: Callable[[Path], Sequence[Path]], on_event: OnEvent
) -> Path:
    """Return the first candidate that would overwrite nothing that must be kept.

    `to_keep` lists such files for a candidate. A warning is sent if the first choice is not used.
    """
    kept: list[Path] = []
    for candidate in candidates:
        obstacles = to_keep(candidate)
        if not obstacles:
            break
        kept += obstacles
    if kept:
        on_event(WarningEvent(f"{kept[0]} is kept: it {WHY_KEPT}. The new result is {candidate}."))
    return candidate


def deliver(
    files: Sequence[Path], stage: Path, output: Path, suffix: str, tag: Tag, on_event: OnEvent
) -> list[Path]:
    """Tag staged files and move them to `output`, or to a numbered name if that must be kept.

    `files` is either one file directly in `stage`, or the files of one subfolder. A subfolder's
    files go to a folder named like `output` without `suffix`. Returns the final paths.
    """
    stem, ending = output.name[: -len(suffix)], output.name[-len(suffix) :]
    is_folder = files[0].parent != stage

    def targets(place: Path) -> list[Path]:
        return [place / file.name for file in files] if is_folder else [place]

    def to_keep(place: Path) -> list[Path]:
        return [path for path in targets(place) if must_keep(path, tag)]

    places = (output.with_name(name if is_folder else name + ending) for name in numbered(stem))
    paths = targets(choose_path(places, to_keep, on_event))
    for file in files:
        write_tag(file, tag)
    move_all(dict(zip(paths, files, strict=True)))
    return paths


@dataclass(frozen=True)
class ResultFolder:
    """The set of files that a command writes to one folder, and replaces together.

    Attributes:
        tag: The kind of the result and its input.
        page: The file whose tag stands for the whole result, if there is one.
        tables: Files that cannot hold a tag. The page's checksum covers them.
        patterns: Globs for the other files. Old matches that a new result lacks are removed.
    """

    tag: Tag
    page: str = ""
    tables: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()

    def choose(
        self, wanted: Path, fallback: Path, on_event: OnEvent, names: Sequence[Path] | None = None
    ) -> Path:
        """Return `wanted`, or if it holds files to keep, `fallback`, numbered if necessary.

        `names` lists the files that will be written besides the page and the tables. By default,
        any file that matches the patterns is assumed to be written.
        """

        def to_keep(folder: Path) -> list[Path]:
            if folder.is_file():
                return [folder]
            others = self._matches(folder) if names is None else [folder / name for name in names]
            return self._to_keep(folder, others)

        others = map(fallback.with_name, numbered(fallback.name))
        folder = choose_path(itertools.chain([wanted], others), to_keep, on_event)
        check_folder(folder)
        return folder

    def deliver(self, stage: Path, folder: Path, on_event: OnEvent) -> None:
        """Tag the staged files and move them to `folder`. The first table is moved last.

        Files in the way that must be kept are first moved to `FOLDER.kept`. This happens if the
        folder's name is fixed, or if a file was edited while the command ran.
        """
        others = [file.relative_to(stage) for file in self._matches(stage)]
        for name in others:
            if not read_tag(stage / name):  # A file copied from another result is already tagged.
                write_tag(stage / name, self._tag_of_others)
        tables = [Path(name) for name in self.tables if (stage / name).exists()]
        names = others
        if self.page:
            write_tag(stage / self.page, self.tag, [stage / name for name in tables])
            names = [*others, Path(self.page), *reversed(tables)]

        stale = []
        if not self.page or self._has_replaceable_page(folder):
            earlier = set(self._matches(folder)) - {folder / name for name in others}
            stale = [path for path in earlier if not must_keep(path, self._tag_of_others)]
        _set_aside(self._to_keep(folder, [folder / name for name in others]), folder, on_event)
        move_all({folder / name: stage / name for name in names}, stale)

    @property
    def _tag_of_others(self) -> Tag:
        """The tag for the other files. It omits folder digests, as a mask may be shared alone."""
        return Tag(self.tag.kind) if self.page else self.tag

    def _matches(self, folder: Path) -> list[Path]:
        return sorted(
            path for pattern in self.patterns for path in folder.glob(pattern) if path.is_file()
        )

    def _fixed_files(self, folder: Path) -> list[Path]:
        """Return those of the page and the tables that exist."""
        paths = (folder / name for name in (self.page, *self.tables) if name)
        return [path for path in paths if os.path.lexists(path)]

    def _has_replaceable_page(self, folder: Path) -> bool:
        page, tables = folder / self.page, self._fixed_files(folder)[1:]
        return is_own(page, self.tag.kind, self.tag.origin, tables)

    def _to_keep(self, folder: Path, others: Iterable[Path]) -> list[Path]:
        fixed = [] if self._has_replaceable_page(folder) else self._fixed_files(folder)
        return [*fixed, *(path for path in others if must_keep(path, self._tag_of_others))]


def _set_aside(paths: Sequence[Path], folder: Path, on_event: OnEvent) -> None:
    """Move files from `folder` to a new sibling `FOLDER.kept`, with a warning."""
    if not paths:
        return
    names = [path.relative_to(folder) for path in paths]
    real = folder.resolve()
    places = map(real.with_name, numbered(f"{real.name}.kept"))
    aside = next(place for place in places if not os.path.lexists(place))
    for name in names:
        rename(folder / name, aside / name)
    on_event(WarningEvent(f"Moved {join_truncated(names)} to {aside}: each {WHY_KEPT}."))
