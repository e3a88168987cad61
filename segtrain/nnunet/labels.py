"""The classes that a model's outputs stand for."""

from itertools import combinations
from pathlib import Path

from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent
from segtrain.nnunet.files import RESTORE, Labels, read
from segtrain.plan import Activation, Labelling, Target


def read_labelling(path: Path, on_event: OnEvent) -> tuple[Labelling, Activation]:
    declared = read(Labels, path)
    given = {name: own if isinstance(own, list) else [own] for name, own in declared.labels.items()}
    ignore = next(iter(given.pop("ignore", ())), None)
    classes = {name: values for name, values in given.items() if any(values)}
    if not classes:
        raise InputError(f"{path} has no label but the background. {RESTORE}")
    if any(len(values) > 1 for values in classes.values()):
        labelling = _regions(classes, declared.regions_class_order or [], path, on_event)
        return labelling.replace(ignore=ignore), "sigmoid"
    names = {values[0]: name for name, values in reversed(classes.items())}
    # nnU-Net writes the number of the output that wins.
    targets = (
        Target(name=names[value], sources=(value,), value=output)
        for output, value in enumerate(sorted(names), start=1)
    )
    return Labelling(classes=tuple(targets), ignore=ignore), "softmax"


def _regions(
    classes: dict[str, list[int]], written: list[int], path: Path, on_event: OnEvent
) -> Labelling:
    """nnU-Net paints the regions in turn, each with its entry in `written`."""
    if len(written) != len(classes):
        raise InputError(
            f"{path} has {len(classes)} regions, and {len(written)} values in "
            f"`regions_class_order`. {RESTORE}"
        )
    regions = {name: set(values) - {0} for name, values in classes.items()}
    for first, later in combinations(regions, 2):
        if regions[first] & regions[later] and not regions[later] < regions[first]:
            message = (
                f"The region {later} is painted over {first}, which it overlaps and does not lie "
                f"in. Masks are as nnU-Net's, so they hold less of {first} than the network finds."
            )
            on_event(WarningEvent(message))
    targets = tuple(
        Target(
            name=name,
            sources=tuple(sorted(own)),
            value=value,
            inside=tuple(n for n, other in enumerate(regions.values()) if own < other),
        )
        for (name, own), value in zip(regions.items(), written, strict=True)
    )
    return Labelling(
        classes=targets,
        arrangement="nested" if any(target.inside for target in targets) else "exclusive",
        precedence=tuple(range(len(targets))),
    )
