"""Finding each case's mask in a folder of predictions, as `validate --predictions` does.

A mask that `segtrain predict` wrote has a provenance tag that identifies its scan. Other masks are
matched by name, to a case's id or to the name of its image.
"""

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
from segtrain.io.origins import location_and_content_digests
from segtrain.outputs import Tag, is_own, read_tag
from segtrain.plan import LabelSchema

PREDICTION_TAGS = ("mask", "class")  # the tag kinds of a whole mask and of one class's file

Tags = Mapping[Path, Tag | None]  # every mask in the folder, with its provenance tag


@dataclass(frozen=True, order=True)
class _Candidate:
    """A file, or a set of files with one for each class, that may be a case's mask."""

    paths: tuple[Path, ...]
    is_by_class: bool = False

    @property
    def path(self) -> Path:
        return self.paths[0]

    def files(self, classes: Mapping[str, str]) -> LabelFiles:
        """The files to read. `classes` maps the results of `_class_key` to class names."""
        if not self.is_by_class:
            return self.path
        by_key = {_class_key(path): path for path in self.paths}
        return {classes[key]: path for key, path in by_key.items() if key in classes}


def find_predictions(
    folder: Path,
    cases: Sequence[Case],
    labelling: LabelSchema,
    on_event: OnEvent,
    needs_mask: Callable[[Case], bool] = lambda _: True,
) -> dict[str, LabelFiles]:
    """Return each case's mask files, by case id.

    Raises:
        InputError: A match is ambiguous, or a case for which `needs_mask` is true has no mask.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --predictions a folder of masks.")
    tags = _masks_in(folder, cases)
    classes = dict(zip(map(name_key, unique_names(labelling.names)), labelling.names, strict=True))
    by_tag = _candidates_by_tag(tags, cases)
    claimed = {path for matches in by_tag.values() for match in matches for path in match.paths}
    index = _NameIndex(folder, [path for path in tags if path not in claimed], classes)
    by_name = _candidates_by_name(folder, cases, index, by_tag.keys())

    chosen: dict[str, _Candidate] = {}
    findings = []
    for case in cases:
        candidates = by_name[case.id]
        if case.id in by_tag:
            candidates = _distinct_candidates(by_tag[case.id], candidates, tags, case)
        if not candidates:
            continue
        first = candidates[0]
        chosen[case.id] = first
        tag = tags[first.path]
        if case.id not in by_tag and tag and tag.kind in PREDICTION_TAGS:
            message = f"{first.path} has its name, but was predicted from other files."
            remedy = "Predict the case's own scan, or name those files in data.images."
            findings.append(Finding("error", message, remedy, case.id))
        if len(candidates) > 1:
            paths = join_truncated(candidate.path for candidate in candidates)
            message = f"its mask may be any of {paths}."
            findings.append(Finding("error", message, "Keep one in the folder.", case.id))
        if not first.files(classes):
            names = join_truncated(labelling.names)
            message = f"Its mask has one file per class, and none is named after {names}."
            findings.append(Finding("error", message, "Name them in data.classes.", case.id))
    missing = [case for case in cases if case.id not in chosen]
    if any(map(needs_mask, missing)):
        raise InputError(
            f"{folder} has no mask for {join_truncated(case.id for case in missing)}. "
            f"Name each after its case, such as {missing[0].file_stem}.nii.gz."
        )
    findings += _check_unshared({case: chosen[case] for case in chosen if case not in by_tag})
    announce(findings, on_event)
    return {case: candidate.files(classes) for case, candidate in chosen.items()}


def _masks_in(folder: Path, cases: Sequence[Case]) -> Tags:
    """Find the masks and read their tags. The folder may also contain the cases' scans."""
    images = {os.path.realpath(image) for case in cases for image in case.images}
    return {
        path: read_tag(path)
        for path in walk_files(folder)
        if ".probabilities." not in path.name
        and os.path.realpath(path) not in images
        and is_mask(path)
    }


def _candidates_by_tag(tags: Tags, cases: Sequence[Case]) -> dict[str, list[_Candidate]]:
    """For each case that has any, the masks whose tags say that they were predicted from it."""
    siblings = defaultdict(list)
    for path in tags:
        siblings[path.parent, path.suffix].append(path)
    by_digest = defaultdict(set)
    for path, tag in tags.items():
        if not tag or tag.kind not in PREDICTION_TAGS:
            continue
        candidate = _Candidate((path,))
        if tag.kind == "class":
            # A class's file loses its tag when it is edited, but it is still part of the mask.
            files = [
                file for file in siblings[path.parent, path.suffix] if tags[file] in (tag, None)
            ]
            candidate = _Candidate(tuple(files), is_by_class=True)
        for digest in tag.origin:
            by_digest[digest].add((tag, candidate))
    if not by_digest:  # There is no need to hash the scans.
        return {}
    by_case = {}
    for case in cases:
        with suppress(InputError):  # An unreadable scan is reported when it is read.
            location, content = location_and_content_digests(case.images)
            matches = by_digest[content]
            # Two cases may be copies of one scan. Each then gets the mask made from its own path.
            exact = [candidate for tag, candidate in matches if location in tag.origin]
            if matches:
                by_case[case.id] = sorted(exact or (candidate for _, candidate in matches))
    return by_case


def _distinct_candidates(
    by_tag: Sequence[_Candidate], by_name: Sequence[_Candidate], tags: Tags, case: Case
) -> list[_Candidate]:
    """The candidates for a case that may differ. One prediction in several formats counts once."""
    by_content: dict[object, _Candidate] = {}
    for candidate in by_tag:
        tag = tags[candidate.path]
        is_unchanged = tag and tag.model and all(is_own(path, tag.kind) for path in candidate.paths)
        by_content.setdefault(tag.model if tag and is_unchanged else candidate, candidate)
    # A match by name does not count if its tag points to another scan, or if it is the reference.
    case_files = set(map(os.path.realpath, case.paths))
    others = [
        candidate
        for candidate in by_name
        if not tags[candidate.path] and os.path.realpath(candidate.path) not in case_files
    ]
    return [*by_content.values(), *others]


class _NameIndex:
    """Looks up masks by name.

    A name matches a file, or a folder that contains either one mask or one file per class.
    """

    def __init__(self, folder: Path, masks: Sequence[Path], classes: Mapping[str, str]) -> None:
        self._classes = classes
        self._files: defaultdict[str, list[Path]] = defaultdict(list)
        self._folders: defaultdict[str, list[Path]] = defaultdict(list)
        for path in masks:
            parts = [composed(part) for part in path.relative_to(folder).parent.parts]
            self._files["/".join([*parts, _stem(path)])].append(path)
            for depth in range(1, len(parts) + 1):
                self._folders["/".join(parts[:depth])].append(path)

    def first_match(self, names: Sequence[str]) -> list[_Candidate]:
        """The candidates for the first of the names that has any, also trying `NAME_pred`."""
        suffixed = [f"{name}_pred" for name in names]
        return next(filter(None, map(self._candidates, [*names, *suffixed])), [])

    def _candidates(self, name: str) -> list[_Candidate]:
        files, in_folder = self._files[composed(name)], self._folders[composed(name)]
        by_class = tuple(path for path in in_folder if _class_key(path) in self._classes)
        is_one_per_class = 0 < len(by_class) == len(set(map(_class_key, by_class)))
        if is_one_per_class and not files:
            return [_Candidate(by_class, is_by_class=True)]
        return [_Candidate((path,)) for path in files or by_class or in_folder]


def _stem(path: Path) -> str:
    return composed(class_name(path).removesuffix(".rtstruct"))


def _class_key(path: Path) -> str:
    return name_key(_stem(path))


def _candidates_by_name(
    folder: Path, cases: Sequence[Case], index: _NameIndex, tagged: Collection[str]
) -> dict[str, list[_Candidate]]:
    """Match masks to cases by id or by image name.

    If the two ways assign a mask to different cases, exactly one of them must cover every case.
    """
    by_id = {case.id: index.first_match([case.id, case.file_stem]) for case in cases}
    by_image = dict(zip(by_id, map(index.first_match, _image_names(cases)), strict=True))
    untagged = [case for case in by_id if case not in tagged]
    case_by_id = {candidate: case for case in untagged for candidate in by_id[case]}
    conflicts = [
        (candidate, case)
        for case in untagged
        for candidate in by_image[case]
        if case_by_id.get(candidate, case) != case
    ]
    if not conflicts:
        return {case: by_id[case] or by_image[case] for case in by_id}
    complete = [matches for matches in (by_id, by_image) if all(matches[case] for case in untagged)]
    if len(complete) == 1:
        return complete[0]
    candidate, case = conflicts[0]
    raise InputError(
        f"the names in {folder} can be read in two ways: {candidate.path.name} has the id of the "
        f"case {case_by_id[candidate]}, and the name of the image of the case {case}. Give the "
        "cases ids that are not other cases' file names."
    )


def _image_names(cases: Sequence[Case]) -> Iterator[list[str]]:
    """For each case, the names that identify its first image and no other case's.

    A name is the image's stem, with or without nnU-Net's `_0000`, after any of its parent folders.
    """
    images = [split_selector(case.images[0])[0].absolute() for case in cases]
    folder_names = distinct_names([image.parent for image in images])
    by_case = []
    for case, image, folder_name in zip(cases, images, folder_names, strict=True):
        folders = [f"{part}/" for part in image.parent.parts[1:]]
        prefixes = ["".join(folders[start:]) for start in range(len(folders) + 1)]
        prefixes.append(f"{folder_name}_")
        stem = scan_stem(case.images[0])
        stems = dict.fromkeys([stem, stem.removesuffix("_0000")])
        by_case.append([prefix + safe_name(name) for prefix in prefixes for name in stems])
    counts = Counter(composed(name) for names in by_case for name in names)
    for names in by_case:
        yield [name for name in names if counts[composed(name)] == 1]


def _check_unshared(chosen: Mapping[str, _Candidate]) -> Iterator[Finding]:
    """Report each mask that was matched to more than one case."""
    cases_by_path = defaultdict(list)
    for case, candidate in chosen.items():
        cases_by_path[candidate.path].append(case)
    for path, ids in cases_by_path.items():
        if len(ids) > 1:
            message = f"{path} may be the mask of any of {join_truncated(ids)}."
            yield Finding("error", message, "Name each mask after its case.")
