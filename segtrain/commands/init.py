"""`segtrain init`: write a short, commented config for a folder of labelled scans."""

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
from segtrain.data.guessing.settings import Guess, Settings, guess_settings, try_settings
from segtrain.errors import InputError, join_truncated
from segtrain.events import Note, OnEvent, WarningEvent, announce, ignore_event
from segtrain.io import read_mask, read_scan
from segtrain.outputs import write_text

MAX_REPORTED_FINDINGS = 5
MAX_MASKS_READ = 5
MAX_AMBIGUITIES = 3
MAX_UNUSED = 8
MAX_EXAMPLE_FILES = 12
_ASK_MISSING = "Some cases lack some classes. Set `unknown` if not annotated, or else `absent`:"
_TRAINING_SECTION = """\
train:
  time: 1h  # for example 10m or 8h
"""


def init(data: Path, output: Path | None = None, on_event: OnEvent = ignore_event) -> Path:
    """Write a config for the folder `data`, and return its path. No file is overwritten.

    If the folder has several plausible interpretations, nothing is written, and the error shows a
    config for each.
    """
    root = absolute_path(str(data))
    output = output or Path("config.yaml")
    if output.is_dir():
        output /= "config.yaml"
    if os.path.lexists(output):
        raise InputError(f"{output} already exists. Remove it, or name another file with -o.")
    if not exists(root) or not root.is_dir():
        raise InputError(f"{data} is not a folder. Give the folder that holds the scans and masks.")
    guesses, ambiguities = guess_settings(root, on_event)
    guess = guesses[0]
    if len(guesses) > 1 or "align" in guess.settings:
        raise _ambiguity_error(data, root, output, guesses, ambiguities)
    comments = [f"Not used: {pattern}" for pattern in guess.unused[:MAX_UNUSED]]
    comments += _class_comments(guess)
    count = _count_unlabelled(root, guess)
    if count:
        comments += [f"To learn from the {count} scans that have no mask too:", "unlabelled: true"]
    lines = [
        "# Run `segtrain check` on this file, then `segtrain train`.",
        *_config_lines(root, output, guess.settings),
        *(f"  # {comment}" for comment in comments),
    ]
    write_text(output, "\n".join([*lines, _TRAINING_SECTION]))

    dataset = guess.dataset
    on_event(Note(f"Found {len(dataset.cases)} labelled cases in {data}. {_example(root, guess)}"))
    if _ASK_MISSING in comments:
        message = f"Some cases lack some classes, so choose data.missing_labels in {output}."
        on_event(Note(message))
    announce(describe_patients(dataset.cases), on_event)
    announce((finding for finding in dataset.findings if finding.severity == "note"), on_event)
    problems = [finding for finding in dataset.findings if finding.severity != "note"]
    for finding in problems[:MAX_REPORTED_FINDINGS]:
        on_event(WarningEvent(str(finding)))
    remaining = len(problems) - MAX_REPORTED_FINDINGS
    if remaining > 0:
        on_event(WarningEvent(f"`segtrain check {output}` lists {remaining} more problems."))
    return output


def _ambiguity_error(
    data: Path, root: Path, output: Path, guesses: Sequence[Guess], ambiguities: Sequence[str]
) -> InputError:
    lines = [f"{data} can be read in {len(guesses)} ways, so no config is written."]
    if "align" in guesses[0].settings:
        lines = [
            f"the masks in {data} have their scans' shapes but other positions, so no config is "
            "written. They may be of other scans, or saved without their geometry."
        ]
    lines += ambiguities[:MAX_AMBIGUITIES]
    lines.append(f"Save the right one of these as {output}:")
    for number, guess in enumerate(guesses, start=1):
        lines += ["", f"# {number}: {len(guess.dataset.cases)} cases"]
        lines += _config_lines(root, output, guess.settings)
    return InputError("\n".join(lines))


def _example(root: Path, guess: Guess) -> str:
    """List the role of each file in the case that has the most files."""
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
    return "\n  ".join([f"The files of the case {case.id} are", *lines])


def _count_unlabelled(root: Path, guess: Guess) -> int:
    """Count the scans that `data.unlabelled: true` would add. That never includes imagesTs."""
    try:
        dataset = try_settings(root, guess.settings | {"unlabelled": True}).dataset
    except InputError:
        return 0
    return sum(scan.split not in ("val", "test") for scan in dataset.unlabelled)


def _class_comments(guess: Guess) -> list[str]:
    """Return commented-out `classes` and `missing_labels` lines, where they may be needed."""
    by_case = [] if guess.dataset.classes else list(_classes_by_case(guess.dataset))
    if not any(by_case):
        return []
    name_lists = [classes for classes in by_case if isinstance(classes, list)]
    names = list(dict.fromkeys(name for classes in name_lists for name in classes))
    chosen = guess.settings.get("classes")
    intro = "Every class in the masks is trained. To choose or name them, edit this line:"
    lines = [] if chosen else [intro, f"classes: {_yaml(names or by_case[-1])}"]
    if any(set(chosen or names) - set(classes) for classes in name_lists):
        lines += [_ASK_MISSING, "missing_labels: unknown"]
    return lines


def _classes_by_case(dataset: Dataset) -> Iterator[list[str] | dict[str, int]]:
    """Yield each case's class names, or the values of a label map that has no names.

    Mask files are read for only a few cases, and the first label map without names is the last.
    """
    labelled = [case for case in dataset.cases if case.labels]
    if labelled and isinstance(labelled[0].labels, Path):
        labelled = labelled[:: math.ceil(len(labelled) / MAX_MASKS_READ)]
    for case in labelled:
        with suppress(InputError):
            classes = _classes_of(case)
            yield classes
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


def _yaml(value: Any) -> str:
    """Format a value as JSON, which is valid YAML and puts quotes around a pattern's braces."""
    return json.dumps(value, ensure_ascii=False)


def _config_lines(root: Path, output: Path, settings: Settings) -> list[str]:
    folder = absolute_path(str(output.parent))
    # A relative path lets the config be moved together with the data below it.
    data_path = root.relative_to(folder) if root.is_relative_to(folder) else root
    name = root.name if output.stem == "config" else output.stem
    lines = [f"name: {_yaml(folder_name(name))}", "data:"]
    if "table" in settings:
        settings = {**settings, "table": (data_path / settings["table"]).as_posix()}
    for key, value in {"root": data_path.as_posix(), **settings}.items():
        if isinstance(value, Mapping):
            lines.append(f"  {key}:  # one pattern per channel; the first sets the grid")
            lines += [f"    {_yaml(name)}: {_yaml(text)}" for name, text in value.items()]
        else:
            lines.append(f"  {key}: {_yaml(value)}")
    return lines
