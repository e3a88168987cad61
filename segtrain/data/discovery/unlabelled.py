"""Find the pool of unlabelled scans that `data.unlabelled` asks for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segtrain.config import DataConfig
from segtrain.data.discovery.assigned_splits import assign_splits
from segtrain.data.discovery.cases import Candidate, Case, Dataset, is_excluded
from segtrain.data.discovery.channel_names import order_by_name
from segtrain.data.discovery.patterns import Listings, Pattern, exists, stars_as_fields, valid_text
from segtrain.data.discovery.prediction_inputs import find_named_scans, layout_of
from segtrain.errors import InputError

TEST_FOLDER = "imagesTs"


def find_unlabelled(data: DataConfig, channels: Sequence[str]) -> list[Candidate]:
    """Return the scans in the folder, pattern or per-channel patterns of `data.unlabelled`."""
    if isinstance(data.unlabelled, bool):
        return []
    if isinstance(data.unlabelled, str):
        scans = _scans_at(Pattern(data.unlabelled, data.root), len(channels), layout_of(data))
    else:
        scans = _scans_by_channel(data.root, _in_channel_order(data.unlabelled, channels))
    if not scans:
        raise InputError(
            f"no scan matches data.unlabelled, {data.unlabelled!r}, in {data.root}. Give a folder "
            "of scans or a pattern, relative to data.root."
        )
    return scans


def mark_pool_members(
    candidates: Sequence[Candidate], unlabelled: Sequence[Candidate], data: DataConfig
) -> None:
    """Set `joins_pool` on drafts, and on scans with no mask that `data.unlabelled` asks for."""
    if not data.unlabelled:
        return
    requested = set(map(_first_image, unlabelled))
    for candidate in candidates:
        if candidate.skipped == "no mask":
            candidate.joins_pool = data.unlabelled is True or _first_image(candidate) in requested
        else:
            candidate.joins_pool = candidate.skipped == "draft"


def with_pool(
    dataset: Dataset,
    candidates: Sequence[Candidate],
    unlabelled: Sequence[Candidate],
    data: DataConfig,
) -> Dataset:
    """Add the pool to the dataset: the candidates marked `joins_pool`, and the `unlabelled` scans.

    A scan that is in both lists is taken as the candidate, so its table cells and exclusion apply.
    """
    members = [scan for scan in candidates if scan.joins_pool and not is_excluded(scan, data)]
    known = {_first_image(candidate) for candidate in candidates if candidate.images}
    others = [s for s in unlabelled if _first_image(s) not in known and not is_excluded(s, data)]
    if not members and not unlabelled:
        raise InputError(
            "data.unlabelled is true, but every scan has a mask. Name the folder or the pattern of "
            "the unlabelled scans there, or leave it out."
        )
    for scan in members + others:
        missing = [f"{path} is missing" for path in scan.images if not exists(path)]
        problems = scan.problems + missing
        if problems:
            raise InputError(
                f"the unlabelled scan {scan.id}: {problems[0]}. Correct that, or leave it out "
                "with data.exclude."
            )
    scans = _as_cases(members + others, dataset.cases)
    # A folder that data.unlabelled names is wanted even if it is imagesTs. Its scans are therefore
    # compared only with one another to find their splits, and not with the labelled cases.
    pool = (
        *_with_splits(scans[: len(members)], dataset.cases, data),
        *_with_splits(scans[len(members) :], (), data),
    )
    dataset = replace(dataset, unlabelled=pool)
    return replace(dataset, set_aside=_unused_held_out_scans(dataset, candidates, data))


def _first_image(scan: Candidate | Case) -> Path:
    return scan.images[0].resolve()


def _scans_at(pattern: Pattern, channels: int, layout: Sequence[str]) -> list[Candidate]:
    if pattern.fields:
        return _scans_by_channel(pattern.root, [pattern.text])
    scans = find_named_scans(str(pattern.path({})), channels, layout)
    return [Candidate(name, images=images) for name, images in scans]


def _in_channel_order(patterns: dict[str, str], channels: Sequence[str]) -> list[str]:
    texts = list(patterns.values())
    if len(texts) == 1 and len(channels) <= 1:
        return texts
    order = order_by_name(list(patterns), channels)
    if order is None:
        raise InputError(
            f"data.unlabelled has the channels {', '.join(patterns)}, and the labelled scans have "
            f"{', '.join(channels) or 'one file each'}. Give the same channels."
        )
    return [texts[index] for index in order]


def _scans_by_channel(root: Path, texts: Sequence[str]) -> list[Candidate]:
    patterns = [Pattern(text, root) for text in stars_as_fields(texts)]
    listings = Listings()
    # Every channel is searched, so that a scan that lacks its first channel is reported.
    fields_by_id = {
        "_".join(match.fields.get(key, "") for key in patterns[0].fields): match.fields
        for pattern in reversed(patterns)
        for match in pattern.image_matches({}, listings)
    }
    scans = [Candidate(scan_id, fields_by_id[scan_id]) for scan_id in sorted(fields_by_id)]
    for scan in scans:
        for pattern in patterns:
            paths = [match.path for match in pattern.image_matches(scan.fields, listings)]
            if len(paths) > 1:
                scan.problems.append(f"both {paths[0]} and {paths[1]} match one channel")
            scan.images += (paths[0] if paths else pattern.path(scan.fields),)
    return scans


def _unused_held_out_scans(
    dataset: Dataset, candidates: Sequence[Candidate], data: DataConfig
) -> tuple[Case, ...]:
    """Return the val and test scans that are neither cases nor in the pool, including imagesTs."""
    used = [*dataset.cases, *dataset.unlabelled]
    used_paths = set(map(_first_image, used))
    left_out = [scan for scan in candidates if scan.images and _first_image(scan) not in used_paths]
    test_scans = []
    if data.split != "none" and (data.root / TEST_FOLDER).is_dir():
        in_folder = _scans_at(Pattern(TEST_FOLDER, data.root), len(dataset.channels), ())
        test_scans = [scan for scan in in_folder if _first_image(scan) not in used_paths]
    scans = _as_cases(left_out + test_scans, used)
    with_splits = _with_splits(scans[: len(left_out)], dataset.cases, data)
    held_out = [scan for scan in with_splits if scan.split in ("val", "test")]
    return (*held_out, *scans[len(left_out) :])


def _with_splits(
    scans: Sequence[Case], labelled: Sequence[Case], data: DataConfig
) -> tuple[Case, ...]:
    """Return `scans` with the splits that they get when considered together with `labelled`."""
    cases, _ = assign_splits([*labelled, *scans], data)
    return cases[len(labelled) :]


def _as_cases(scans: Sequence[Candidate], existing: Sequence[Case]) -> list[Case]:
    """Convert scans to cases whose ids differ from one another and from the `existing` ones."""
    taken = {case.id for case in existing}
    cases = []
    for scan in scans:
        case_id = valid_text(scan.id)
        while case_id in taken:
            case_id += " (unlabelled)"
        taken.add(case_id)
        cases.append(Case(case_id, "", scan.images, None, case_id, fields=scan.fields))
    return cases
