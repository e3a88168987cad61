"""Finding each case's mask in a folder that any tool wrote."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from segtrain.discovery.cases import Case, LabelFiles
from segtrain.errors import InputError, join_truncated
from segtrain.files import safe_name
from segtrain.io import is_mask, scan_stem
from segtrain.plan import Labelling


def find_predictions(
    folder: Path, cases: Sequence[Case], labelling: Labelling
) -> dict[str, LabelFiles]:
    """Each case's mask: a file named as the case, or the masks in a folder of its name."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --predictions a folder of masks.")
    named: dict[str, Path] = {}
    below: defaultdict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        if path.is_file() and ".probabilities." not in path.name and is_mask(path):
            parts = path.relative_to(folder).parent.parts
            stem = scan_stem(path).removesuffix(".seg").removesuffix(".rtstruct")
            named["/".join([*parts, stem])] = path
            for depth in range(1, len(parts) + 1):
                below["/".join(parts[:depth])].append(path)

    found: dict[str, LabelFiles] = {}
    image_stems = Counter(scan_stem(case.images[0]) for case in cases)
    for case in cases:
        keys = [case.id, case.file_stem]
        if image_stems[stem := scan_stem(case.images[0])] == 1:
            keys.append(stem)
        for key in keys:
            stems = {scan_stem(path).casefold(): path for path in below[key]}
            by_class = {name: stems.get(safe_name(name).casefold()) for name in labelling.names}
            class_files = {name: path for name, path in by_class.items() if path}
            only_file = below[key][0] if len(below[key]) == 1 else None
            if files := named.get(key) or class_files or only_file:
                found.setdefault(case.id, files)
    if missing := [case for case in cases if case.id not in found]:
        raise InputError(
            f"{folder} has no mask for {join_truncated(case.id for case in missing)}. "
            "Name each as its "
            f"case, such as {missing[0].file_stem}.nii.gz."
        )
    return found
