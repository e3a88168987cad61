"""The one rule by which a scan's channels meet a model's.

Channels that have just the model's names, in any case, go by name. Any others go by position, if
they have one and no name contradicts it.
"""

import re
from collections.abc import Sequence

from segtrain.files import name_key

# What a channel is called when its data gives it no name.
UNNAMED = re.compile(r"image|(channel_)?\d+")


def order_by_name(given: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """For each of the model's channels, the index of the given one, if names settle them all."""
    ours, theirs = list(map(name_key, given)), list(map(name_key, wanted))
    if ours == theirs:
        return list(range(len(ours)))
    if sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours):
        return None
    return [ours.index(name) for name in theirs]


def misplaced(given: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The given channels that have one of the model's names, but not its position."""
    theirs = list(map(name_key, wanted))
    pairs = zip(given, theirs, strict=False)
    return [name for name, its in pairs if name_key(name) != its and name_key(name) in theirs]


def by_position(given: Sequence[str], wanted: Sequence[str]) -> str:
    """The warning for channels that are taken for the model's of another name, or no text."""
    pairs = [
        f"{name} as the model's {its}"
        for name, its in zip(given, wanted, strict=False)
        if name_key(name) != name_key(its) and not any(map(UNNAMED.fullmatch, (name, its)))
    ]
    remedy = "If they are not the same, list them in the model's order in data.images."
    return f"Taking the channel {', '.join(pairs)}, by position. {remedy}" if pairs else ""
