"""Finding each case's mask in a folder that any tool wrote."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from segtrain.data.discovery.cases import Case, LabelFiles
from segtrain.data.discovery.patterns import composed, distinct_names
from segtrain.errors import Finding, InputError, join_truncated
from segtrain.events import OnEvent, announce
from segtrain.files import name_key, safe_name
from segtrain.io import is_mask, scan_stem, split_selector
from segtrain.io.dicom.sniffing import walk_files
from segtrain.io.mask_files import class_name
from segtrain.io.names import unique_names
from segtrain.io.origins import place_and_content
from segtrain.outputs import Tag, is_own, read_tag
from segtrain.plan import LabelSchema


@dataclass(frozen=True, order=True)
class _Option:
    """What may be a case's mask."""

    paths: tuple[Path, ...]
    is_by_class: bool = False

    def files(self, classes: Mapping[str, str]) -> LabelFiles:
        if not self.is_by_class:
            return self.paths[0]
        return {classes[key]: path for path in self.paths if (key := _class_key(path)) in classes}


def find_predictions(
    folder: Path,
    cases: Sequence[Case],
    labelling: LabelSchema,
    on_event: OnEvent,
    needs_mask: Callable[[Case], bool] = lambda _: True,
) -> dict[str, LabelFiles]:
    """Each case's mask: that which `predict` tagged as its scan's, or else that of its name."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --predictions a folder of masks.")
    tags = _masks_in(folder, cases)
    classes = dict(zip(map(name_key, unique_names(labelling.names)), labelling.names, strict=True))
    tagged = _by_tag(tags, cases)
    claimed = {path for options in tagged.values() for one in options for path in one.paths}
    named = _ByName(folder, [path for path in tags if path not in claimed], classes)

    chosen: dict[str, _Option] = {}
    findings = []
    by_name = _options_by_name(folder, cases, named, tagged.keys())
    for case in cases:
        options = by_name[case.id]
        if case.id in tagged:
            options = _rivals(tagged[case.id], options, tags, case)
        elif options and (tag := tags[options[0].paths[0]]) and tag.kind in ("mask", "class"):
            message = f"{options[0].paths[0]} has its name, but was predicted from other files."
            remedy = "Predict the case's own scan, or name those files in data.images."
            findings.append(Finding("error", message, remedy, case.id))
        if options:
            chosen[case.id] = options[0]
        if len(options) > 1:
            paths = join_truncated(option.paths[0] for option in options)
            message = f"its mask may be any of {paths}."
            findings.append(Finding("error", message, "Keep one in the folder.", case.id))
        if case.id in chosen and not chosen[case.id].files(classes):
            message = (
                f"Its mask has a file a class, and none is of {join_truncated(labelling.names)}."
            )
            findings.append(Finding("error", message, "Name them in data.classes.", case.id))
    missing = [case for case in cases if case.id not in chosen]
    if any(map(needs_mask, missing)):
        raise InputError(
            f"{folder} has no mask for {join_truncated(case.id for case in missing)}. "
            f"Name each as its case, such as {missing[0].file_stem}.nii.gz."
        )
    announce([*findings, *_shared({c: o for c, o in chosen.items() if c not in tagged})], on_event)
    return {case: option.files(classes) for case, option in chosen.items()}


def _rivals(
    tagged: Sequence[_Option], named: Sequence[_Option], tags: Mapping[Path, Tag | None], case: Case
) -> list[_Option]:
    """The masks of a case that may differ. One prediction in several formats counts once."""
    by_content: dict[object, _Option] = {}
    for option in tagged:
        tag = tags[option.paths[0]]
        is_unchanged = tag and tag.model and all(is_own(path, tag.kind) for path in option.paths)
        by_content.setdefault(tag.model if tag and is_unchanged else option, option)
    # A mask with a tag is of another scan, and the case's own mask is the reference.
    references = set(map(os.path.realpath, case.paths))
    untagged = [option for option in named if not tags[option.paths[0]]]
    others = [option for option in untagged if os.path.realpath(option.paths[0]) not in references]
    return [*by_content.values(), *others]


def _masks_in(folder: Path, cases: Sequence[Case]) -> dict[Path, Tag | None]:
    """The masks may lie among the scans."""
    images = {os.path.realpath(image) for case in cases for image in case.images}
    return {
        path: read_tag(path)
        for path in walk_files(folder)
        if ".probabilities." not in path.name
        and os.path.realpath(path) not in images
        and is_mask(path)
    }


def _by_tag(tags: Mapping[Path, Tag | None], cases: Sequence[Case]) -> dict[str, list[_Option]]:
    alike = defaultdict(list)
    for path in tags:
        alike[path.parent, path.suffix].append(path)
    by_digest = defaultdict(set)
    for path, tag in tags.items():
        if tag and tag.kind in ("mask", "class"):
            option = _Option((path,))
            if tag.kind == "class":  # A file that was corrected has lost its tag, and belongs.
                files = (p for p in alike[path.parent, path.suffix] if tags[p] in (tag, None))
                option = _Option(tuple(files), is_by_class=True)
            for digest in tag.origin:
                by_digest[digest].add((tag, option))
    found = {}
    for case in cases if by_digest else ():
        with suppress(InputError):  # An unreadable scan is reported when it is read.
            place, content = place_and_content(case.images)
            matches = by_digest[content]
            # Two cases may be copies of one scan. Each then takes the mask from its own place.
            exact = [option for tag, option in matches if place in tag.origin]
            if matches:
                found[case.id] = sorted(exact or (option for _, option in matches))
    return found


class _ByName:
    """A name's mask is a file of that name, or a folder with a file a class or with one mask."""

    def __init__(self, folder: Path, masks: Sequence[Path], classes: Mapping[str, str]) -> None:
        self._classes = classes
        self._files: defaultdict[str, list[Path]] = defaultdict(list)
        self._below: defaultdict[str, list[Path]] = defaultdict(list)
        for path in masks:
            parts = [composed(part) for part in path.relative_to(folder).parent.parts]
            self._files["/".join([*parts, _stem(path)])].append(path)
            for depth in range(1, len(parts) + 1):
                self._below["/".join(parts[:depth])].append(path)

    def options(self, name: str) -> list[_Option]:
        files, below = self._files[composed(name)], self._below[composed(name)]
        if files:
            return [_Option((path,)) for path in files]
        by_class = tuple(path for path in below if _class_key(path) in self._classes)
        if not by_class:
            return [_Option((path,)) for path in below]
        if len(set(map(_class_key, by_class))) < len(by_class):
            return [_Option((path,)) for path in by_class]
        return [_Option(by_class, is_by_class=True)]


def _stem(path: Path) -> str:
    return composed(class_name(path).removesuffix(".rtstruct"))


def _class_key(path: Path) -> str:
    return name_key(_stem(path))


def _options_by_name(
    folder: Path, cases: Sequence[Case], named: _ByName, tagged: Collection[str]
) -> dict[str, list[_Option]]:
    """Masks are named after ids or after images. Where the two collide, one must fit all alone."""

    def options(names: Sequence[str]) -> list[_Option]:
        every = [*names, *(f"{name}_pred" for name in names)]
        return next(filter(None, map(named.options, every)), [])

    by_id = {case.id: options([case.id, case.file_stem]) for case in cases}
    by_image = dict(zip(by_id, map(options, _image_names(cases)), strict=True))
    untagged = [case for case in by_id if case not in tagged]
    owners = {option: case for case in untagged for option in by_id[case]}
    disputed = [
        (o, case) for case in untagged for o in by_image[case] if owners.get(o, case) != case
    ]
    if not disputed:
        return {case: by_id[case] or by_image[case] for case in by_id}
    whole = [found for found in (by_id, by_image) if all(found[case] for case in untagged)]
    if len(whole) == 1:
        return whole[0]
    option, case = disputed[0]
    raise InputError(
        f"the names in {folder} can be read in two ways: {option.paths[0].name} has the id of the "
        f"case {owners[option]}, and the name of the image of the case {case}. Give the cases ids "
        "that are not other cases' file names."
    )


def _image_names(cases: Sequence[Case]) -> Iterator[list[str]]:
    """For each case, the names of its first image that are no other image's."""
    images = [split_selector(case.images[0])[0].absolute() for case in cases]
    prefixes = distinct_names([image.parent for image in images])
    of_images = []
    for case, image, prefix in zip(cases, images, prefixes, strict=True):
        folders, stem = image.parent.parts[1:], scan_stem(case.images[0])
        starts = ["".join(f"{part}/" for part in folders[n:]) for n in range(len(folders) + 1)]
        stems = dict.fromkeys([stem, stem.removesuffix("_0000")])
        of_images.append([start + safe_name(s) for start in (*starts, f"{prefix}_") for s in stems])
    users = Counter(composed(name) for names in of_images for name in names)
    for names in of_images:
        yield [name for name in names if users[composed(name)] == 1]


def _shared(chosen: Mapping[str, _Option]) -> Iterator[Finding]:
    users = defaultdict(list)
    for case, option in chosen.items():
        users[option.paths[0]].append(case)
    for path, ids in users.items():
        if len(ids) > 1:
            message = f"{path} may be the mask of any of {join_truncated(ids)}."
            yield Finding("error", message, "Name each mask as its case.")
