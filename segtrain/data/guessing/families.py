"""Sort a folder's files into images and masks, and group them into families by path pattern.

Images are told from masks by their voxels, not by their names. Any text that an image's path shares
with a mask's path may be a case name, and replacing it with `{case}` gives a pattern. A family is
all the files that have one pattern. The right patterns are those that the most cases share.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrain.data.discovery.assigned_splits import parse_split
from segtrain.data.discovery.patients import VISIT
from segtrain.data.discovery.patterns import split_suffix
from segtrain.data.guessing.evidence import is_label_map
from segtrain.errors import InputError
from segtrain.events import OnEvent, Progress
from segtrain.io import is_junk, is_mask, is_scan, read_scan
from segtrain.threads import map_ahead

MODALITIES = ("CT", "MR", "PT")
MAX_DICOM_PROBES = 6
# If a folder has more subfolders than this, they are cases, and not kinds of file.
MAX_KINDS_OF_FOLDER = 30
# In a name of more tokens than this, only prefixes and suffixes are tried as case names.
MAX_TOKENS = 8
MAX_IMAGE_FAMILIES_PER_CASE = 64
_DICOM_ENDINGS = ("", ".dcm", ".dicom", ".ima")
_TOKEN = re.compile(r"\d+|[^\W\d_]+")  # a number or a word
_FIELD_OR_TOKEN = re.compile(rf"\{{\w+\}}|{_TOKEN.pattern}")


@dataclass(frozen=True)
class FoundFile:
    path: Path
    parts: tuple[str, ...]  # relative to the root
    modality: str | None = None  # set for a DICOM series
    needs_selector: bool = False  # its folder also holds a series of another modality


@dataclass(frozen=True, eq=False)
class PathFamily:
    pattern: str
    paths: dict[str, Path]  # by case name

    @property
    def looseness(self) -> int:
        """A penalty for wildcards. A star costs more than a field, which keeps what it matches."""
        return 2 * self.pattern.count("*") + len(re.findall(r"#|\{patient\}", self.pattern))


def find_images_and_masks(root: Path, on_event: OnEvent) -> tuple[list[FoundFile], list[FoundFile]]:
    """Return the images and the masks below `root`. It is an error if either list is empty."""

    def found(path: Path) -> FoundFile:
        return FoundFile(path, path.relative_to(root).parts)

    volumes: list[FoundFile] = []
    dicom_series: list[FoundFile] = []
    dicom_masks: list[FoundFile] = []
    for folder, files in _walk(root):
        maybe_dicom = {f for f in files if split_suffix(f.name)[1].lower() in _DICOM_ENDINGS}
        volumes += [found(file) for file in files if file not in maybe_dicom and is_scan(file)]
        probes = _dicom_probes(sorted(maybe_dicom))
        dicom_masks += [found(file) for file in probes if is_mask(file)]
        if folder != root:
            dicom_series += _series_in(root, folder, [file for file in probes if is_scan(file)])

    groups = _group_similar(volumes)
    is_labels: dict[FoundFile, bool | InputError] = {}
    for done, results in enumerate(map_ahead(_classify_group, groups), start=1):
        is_labels |= results
        on_event(Progress("Reading", done, len(groups)))
    images = [volume for volume in volumes if is_labels[volume] is False] + dicom_series
    masks = [volume for volume in volumes if is_labels[volume] is True] + dicom_masks
    if not images or not masks:
        errors = [error for error in is_labels.values() if isinstance(error, InputError)]
        unreadable = f" {len(errors)} files cannot be read: {errors[0]}" if errors else ""
        raise InputError(
            f"found {len(images)} images and {len(masks)} masks in {root}, and training needs "
            "both. A mask holds whole numbers on a background of 0. Give the folder that holds "
            f"all of them, as NIfTI, NRRD, MHA or DICOM.{unreadable}"
        )
    return images, masks


def find_families(
    images: Sequence[FoundFile], masks: Sequence[FoundFile]
) -> tuple[list[PathFamily], list[PathFamily]]:
    """Return every possible family of the images, and of the masks."""
    image_names = {file: _possible_case_names(file) for file in images}
    mask_names = {file: _possible_case_names(file) for file in masks}
    shared = set[str]().union(*image_names.values()) & set[str]().union(*mask_names.values())
    split_folders = _split_folders(images) & _split_folders(masks)
    if len(set(map(parse_split, split_folders))) < 2:
        split_folders = set()
    return (
        _families(image_names, shared, split_folders),
        _families(mask_names, shared, split_folders),
    )


def best_pair(
    images: Sequence[PathFamily], masks: Sequence[PathFamily], tried: Sequence[set[str]]
) -> tuple[PathFamily, PathFamily] | None:
    """Return the image family and the mask family that have the most cases in common.

    Ties go to the strictest patterns, then the longest case names, then the shallowest masks. A
    pair is skipped if its cases are a subset of one of the sets in `tried`.
    """

    def rank(pair: tuple[PathFamily, PathFamily]) -> tuple[int, int, int, int, str, str]:
        image, mask = pair
        cases = image.paths.keys() & mask.paths.keys()
        looseness = image.looseness + mask.looseness
        depth = mask.pattern.count("/")
        return -len(cases), looseness, -sum(map(len, cases)), depth, mask.pattern, image.pattern

    images_by_case = defaultdict(list)
    for image in sorted(images, key=lambda family: -len(family.paths)):
        for case in image.paths:
            images_by_case[case].append(image)
    best = None
    min_cases = 1
    for mask in sorted(masks, key=lambda family: -len(family.paths)):
        if len(mask.paths) < min_cases:
            break
        partners = (images_by_case[case][:MAX_IMAGE_FAMILIES_PER_CASE] for case in mask.paths)
        for image in set[PathFamily]().union(*partners):
            cases = image.paths.keys() & mask.paths.keys()
            is_new = not any(cases <= earlier for earlier in tried)
            # One pattern for both, such as `{case}/*.nii`, would not tell the two apart.
            if len(cases) >= min_cases and is_new and image.pattern != mask.pattern:
                best = min(best, (image, mask), key=rank) if best else (image, mask)
                min_cases = len(cases)
    return best


def sibling_families(
    first: PathFamily, families: Sequence[PathFamily], cases: set[str], min_cases: float
) -> list[PathFamily]:
    """Return `first` and the families of other files that at least `min_cases` of `cases` have."""
    counts = {family: len(cases & family.paths.keys()) for family in families}
    common = [family for family in families if counts[family] >= min_cases]
    chosen = [first]
    used = set(first.paths.values())
    for family in sorted(common, key=lambda f: (-counts[f], f.looseness, f.pattern)):
        is_new = all(family.pattern != other.pattern for other in chosen)
        if is_new and used.isdisjoint(family.paths.values()):
            chosen.append(family)
            used.update(family.paths.values())
    return chosen


def _walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder with its files. Links are followed, and each folder is visited once."""
    seen = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        # plan.json marks a run folder, whose predicted masks are not training data.
        if real in seen or "plan.json" in files:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_junk(name))
        paths = (Path(folder, name) for name in sorted(files) if not is_junk(name))
        yield Path(folder), [path for path in paths if path.is_file()]


def _dicom_probes(files: list[Path]) -> list[Path]:
    """Pick a few files to open. An RTSTRUCT differs from the slices in its name or its size."""
    if len(files) <= MAX_DICOM_PROBES:
        return files
    by_name = {re.sub(r"[\d.]+", "", file.name): file for file in files}
    by_size = sorted(files, key=lambda file: file.stat().st_size)
    return sorted({*list(by_name.values())[:MAX_DICOM_PROBES], by_size[0], by_size[-1]})


def _series_in(root: Path, folder: Path, slices: list[Path]) -> list[FoundFile]:
    if not slices:
        return []
    present = [name for name in MODALITIES if any(is_scan(Path(f"{s}#{name}")) for s in slices)]
    parts = folder.relative_to(root).parts
    if len(present) < 2:
        return [FoundFile(folder, parts, present[0] if present else None)]
    return [FoundFile(Path(f"{folder}#{m}"), parts, m, needs_selector=True) for m in present]


def _group_similar(volumes: Sequence[FoundFile]) -> list[list[FoundFile]]:
    """Group the files whose paths differ only in their digits and in their case's folder."""
    subfolders = defaultdict(set)
    for volume in volumes:
        for depth, part in enumerate(volume.parts[:-1]):
            subfolders[volume.parts[:depth]].add(part)
    groups = defaultdict(list)
    for volume in volumes:
        text = "/".join(volume.parts)
        for depth, part in enumerate(volume.parts[:-1]):
            if len(subfolders[volume.parts[:depth]]) > MAX_KINDS_OF_FOLDER:
                text = text.replace(part, "0")
        groups[re.sub(r"\d+", "0", text)].append(volume)
    return list(groups.values())


def _classify_group(group: Sequence[FoundFile]) -> dict[FoundFile, bool | InputError]:
    """Decide whether each file is a label map. Only three are read, unless those disagree."""
    results = [_classify(volume) for volume in dict.fromkeys([*group[:2], group[-1]])]
    answers = {result for result in results if isinstance(result, bool)}
    if len(answers) == 1:
        return dict.fromkeys(group, answers.pop())
    return {volume: _classify(volume) for volume in group}


def _classify(volume: FoundFile) -> bool | InputError:
    try:
        return is_label_map(read_scan(volume.path))
    except InputError as error:
        return InputError(str(error))  # The original's traceback would keep the voxels in memory.


def _split_folders(files: Sequence[FoundFile]) -> set[str]:
    """Return the folder names that denote a split. One such as `training01` is a case instead."""
    folders = {part for file in files for part in file.parts[:-1]}
    return {folder for folder in folders if parse_split(folder) and not folder[-1].isdigit()}


def _families(
    names: dict[FoundFile, set[str]], shared_names: set[str], split_folders: set[str]
) -> list[PathFamily]:
    """Group files by pattern. A case is omitted from a family if several of its files match."""
    members: dict[tuple[str, bool], dict[str, set[Path]]] = defaultdict(lambda: defaultdict(set))
    for file, case_names in names.items():
        parts = ["{split}" if part in split_folders else part for part in file.parts]
        selectors = [] if file.needs_selector else [""]
        if file.modality:
            selectors.append(f"#{file.modality}")
        for name in sorted(case_names & shared_names):
            for pattern, case in _patterns(parts, name):
                for selector in selectors:
                    members[pattern + selector, case == name][case].add(file.path)
    families = (
        PathFamily(pattern, {case: min(paths) for case, paths in cases.items() if len(paths) == 1})
        for (pattern, _), cases in members.items()
    )
    return [family for family in families if family.paths]


def _possible_case_names(file: FoundFile) -> set[str]:
    return {name for part in file.parts for name in _token_runs(part)}


def _token_runs(part: str) -> tuple[str, ...]:
    """Return a path component's stem, and its substrings that consist of whole tokens."""
    stem = split_suffix(part)[0]
    spans = [token.span() for token in _TOKEN.finditer(stem)]
    runs = (
        stem[spans[first][0] : spans[last][1]]
        for first in range(len(spans))
        for last in range(first, len(spans))
        if len(spans) <= MAX_TOKENS or first == 0 or last == len(spans) - 1
    )
    return (stem, *runs)


def _with_field(part: str, name: str, field: str) -> str:
    """Replace `name` with `field` in a path component, wherever it matches whole tokens."""
    if name not in part:
        return part
    stem, suffix = split_suffix(part)
    # Tokens are delimited with NUL, since compiling a regex for each of so many names is slow.
    marked_stem, marked_name = (_FIELD_OR_TOKEN.sub("\0\\g<0>\0", text) for text in (stem, name))
    return marked_stem.replace(marked_name, field).replace("\0", "") + suffix


def _patterns(path: Sequence[str], name: str) -> Iterator[tuple[str, str]]:
    """Yield each pattern that `path` matches if `name` is its case, with the case's key in it."""
    parts = [_with_field(part, name, "{case}") for part in path]
    depth = next((index for index, part in enumerate(parts) if "{case}" in part), None)
    if depth is None:
        return
    # The case name may begin with the patient's folder: `sub-01/anat/sub-01_run-2_T1w`.
    patient = next((folder for folder in path[:-1] if name.startswith(folder)), None)
    if patient and "{case}" in parts[-1]:
        folders = ["*" if folder in _token_runs(name) else folder for folder in path[:-1]]
        folders[path.index(patient)] = "{patient}"
        yield "/".join([*folders, parts[-1]]), name

    # Below the case's folder, names may vary by case, so try stars for long numbers and for stems.
    head, tail = parts[: depth + 1], [split_suffix(part) for part in parts[depth + 1 :]]
    variants = [
        parts,
        head + [re.sub(r"\d[\d.]{2,}", "*", stem) + suffix for stem, suffix in tail],
        head + [f"*{suffix}" for _, suffix in tail],
    ]
    if name.isdigit():  # For the case 1, the digit in `T1` or `rib_1` is probably not its name.
        restored = (re.sub(r"(?<=[^\W_])\{case\}", name, part) for part in parts[depth + 1 :])
        variants += [[*head, *restored], [*head, *path[depth + 1 :]]]

    # The folder above the case may be its patient, or may vary for some other reason.
    parent = path[depth - 1] if depth else ""
    is_visit = bool(re.fullmatch(VISIT, f"/{name}", re.IGNORECASE))
    for variant in dict.fromkeys(map(tuple, variants)):
        yield "/".join(variant), name
        if re.search(r"\d", parent) or (parent and is_visit):
            pattern = "/".join(_with_field(part, parent, "{patient}") for part in variant)
            yield pattern, name
            # Visit names repeat between patients, so the key needs both. T1 and CT are not visits.
            if is_visit or re.search(r"(?<![Tt])\d|\d\d", name):
                yield pattern, f"{parent}/{name}"
        elif depth > 1 or (depth and depth < len(parts) - 1):
            yield "/".join(["*", *variant[1:]]), name
        if depth > 1:
            yield "/".join([variant[0], "**", *variant[depth:]]), name
