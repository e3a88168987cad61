"""`segtrain init`: a short, commented config for a folder of labelled scans."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from segtrain.config.values import absolute_path, folder_name
from segtrain.data.discovery.cases import Case, Dataset
from segtrain.data.discovery.patients import describe_patients
from segtrain.data.discovery.patterns import exists
from segtrain.data.guessing.settings import Guess, Settings, guess_settings, tried
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent, announce, ignore_event
from segtrain.io import read_mask, read_scan
from segtrain.outputs import write_text

MAX_REPORTED_FINDINGS = 5
MAX_MASKS_READ = 5
MAX_DOUBTS = 3
MAX_UNUSED = 8
MAX_EXAMPLE_FILES = 12
_ASK_MISSING = "Some cases lack some classes. Say `unknown` if they were not drawn, or `absent`:"
_TRAINING_SECTION = """\
train:
  time: 1h  # for example 10m or 8h
"""


def init(data: Path, output: Path | None = None, on_event: OnEvent = ignore_event) -> Path:
    """Write a config for the folder `data`, and return its path. No file is overwritten.

    If the folder can be read in several ways, nothing is written, and the error gives each.
    """
    root, output = absolute_path(str(data)), output or Path("config.yaml")
    if output.is_dir():
        output /= "config.yaml"
    if os.path.lexists(output):
        raise InputError(f"{output} already exists. Remove it, or name another file with -o.")
    if not exists(root) or not root.is_dir():
        raise InputError(f"{data} is not a folder. Give the folder that holds the scans and masks.")
    guesses, doubts = guess_settings(root, on_event)
    guess, dataset = guesses[0], guesses[0].dataset
    if len(guesses) > 1 or "align" in guess.settings:
        raise _undecided(data, root, output, guesses, doubts)
    comments = [f"Not used: {pattern}" for pattern in guess.unused[:MAX_UNUSED]]
    comments += _class_comments(guess)
    unmasked = _unmasked_scans(root, guess)
    if unmasked:
        comments += [
            f"To learn from the {unmasked} scans that have no mask too:",
            "unlabelled: true",
        ]
    lines = [
        "# Run `segtrain check` on this file, then `segtrain train`.",
        *_config_lines(root, output, guess.settings),
        *(f"  # {comment}" for comment in comments),
    ]
    write_text(output, "\n".join([*lines, _TRAINING_SECTION]))
    on_event(Note(f"Found {len(dataset.cases)} labelled cases in {data}. {_example(root, guess)}"))
    if _ASK_MISSING in comments:
        message = f"Some cases lack some classes, so choose data.missing_labels in {output}."
        on_event(Note(message))
    announce(describe_patients(dataset.cases), on_event)
    announce((finding for finding in dataset.findings if finding.severity == "note"), on_event)
    problems = [finding for finding in dataset.findings if finding.severity != "note"]
    for finding in problems[:MAX_REPORTED_FINDINGS]:
        on_event(WarningEvent(str(finding)))
    if more := problems[MAX_REPORTED_FINDINGS:]:
        on_event(WarningEvent(f"`segtrain check {output}` lists {len(more)} more problems."))
    return output


def _undecided(
    data: Path, root: Path, output: Path, guesses: Sequence[Guess], doubts: Sequence[str]
) -> InputError:
    lines = [f"{data} can be read in {len(guesses)} ways, so no config is written."]
    if "align" in guesses[0].settings:
        lines = [
            f"the masks in {data} have their scans' shapes but other positions, so no config is "
            "written. They may be of other scans, or saved without their geometry."
        ]
    lines += doubts[:MAX_DOUBTS]
    lines.append(f"Save the right one of these as {output}:")
    for number, guess in enumerate(guesses, start=1):
        lines += ["", f"# {number}: {len(guess.dataset.cases)} cases"]
        lines += _config_lines(root, output, guess.settings)
    return InputError("\n".join(lines))


def _example(root: Path, guess: Guess) -> str:
    """What was taken for what, in the case that has the most files."""
    case = max(guess.dataset.cases, key=lambda case: len(case.paths))
    names = guess.dataset.channels if len(case.images) > 1 else ()
    roles = [f"channel {name}" for name in names] or ["image"] * len(case.images)
    if isinstance(case.labels, Mapping):
        roles += [f"class {name}" for name in case.labels]
    elif case.labels:
        roles.append("mask")
    chosen = {f"class {name}" for name in guess.settings.get("classes", ())}
    lines = [
        f"{role}: {path.relative_to(root) if path.is_relative_to(root) else path}"
        for role, path in zip(roles, case.paths, strict=False)
        if not (chosen and role.startswith("class") and role not in chosen)
    ]
    if len(lines) > MAX_EXAMPLE_FILES:
        lines[MAX_EXAMPLE_FILES:] = [f"and {len(lines) - MAX_EXAMPLE_FILES} more"]
    if guess.unused:
        lines.append(f"not used: {join_truncated(guess.unused, MAX_UNUSED)}")
    return "\n  ".join([f"In the case {case.id}, it takes as", *lines])


def _unmasked_scans(root: Path, guess: Guess) -> int:
    """How many scans `data.unlabelled: true` would add. It never looks into imagesTs."""
    try:
        found = tried(root, guess.settings | {"unlabelled": True})
    except InputError:
        return 0
    return sum(scan.split not in ("val", "test") for scan in found.dataset.unlabelled)


def _class_comments(guess: Guess) -> list[str]:
    dataset, chosen = guess.dataset, guess.settings.get("classes")
    found = [] if dataset.classes else list(_classes_by_case(dataset))
    if not any(found):
        return []
    names = list(dict.fromkeys(name for own in found if isinstance(own, list) for name in own))
    intro = "Every class in the masks is trained. To choose or name them, edit this line:"
    lines = [] if chosen else [intro, f"classes: {_scalar(names or found[-1])}"]
    if any(set(chosen or names) - set(own) for own in found if isinstance(own, list)):
        lines += [_ASK_MISSING, "missing_labels: unknown"]
    return lines


def _classes_by_case(dataset: Dataset) -> Iterator[list[str] | dict[str, int]]:
    """Those of every case with a file a class; else of a few with names, or of one label map."""
    labelled = [case for case in dataset.cases if case.labels]
    if labelled and isinstance(labelled[0].labels, Path):
        labelled = labelled[:: math.ceil(len(labelled) / MAX_MASKS_READ)]
    for case in labelled:
        with suppress(InputError):
            yield (classes := _classes_of(case))
            if isinstance(classes, dict):
                return


def _classes_of(case: Case) -> list[str] | dict[str, int]:
    if not isinstance(case.labels, Path):
        return list(case.labels or ())
    scan = read_scan(case.images[0])
    mask = read_mask(case.labels, scan.volume.grid, scan.source)
    if mask.values is None:
        return [segment.name for segment in mask.segments]
    if mask.names:
        return [name for _, name in mask.names]
    return {f"class_{value}": int(value) for value in np.unique(mask.values.array) if value}


def _scalar(value: Any) -> str:
    """JSON is YAML, and its quotes keep a pattern's braces from being read as a mapping."""
    return json.dumps(value, ensure_ascii=False)


def _config_lines(root: Path, output: Path, settings: Settings) -> list[str]:
    folder = absolute_path(str(output.parent))
    # A config that lies with its data can be moved with it.
    place = root.relative_to(folder) if root.is_relative_to(folder) else root
    name = root.name if output.stem == "config" else output.stem
    lines = [f"name: {_scalar(folder_name(name))}", "data:"]
    if "table" in settings:
        settings = {**settings, "table": (place / settings["table"]).as_posix()}
    for key, value in {"root": place.as_posix(), **settings}.items():
        if isinstance(value, Mapping):
            lines.append(f"  {key}:  # a pattern a channel; the first sets the grid")
            lines += [f"    {_scalar(name)}: {_scalar(text)}" for name, text in value.items()]
        else:
            lines.append(f"  {key}: {_scalar(value)}")
    return lines
