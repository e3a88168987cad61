"""What a channel's name says, and the one rule by which data's channels meet a model's."""

import re
import unicodedata
from collections.abc import Sequence

from segtrain.errors import InputError, join_truncated
from segtrain.files import name_key
from segtrain.plan import Channel, Modality

# No name at all, one of nnU-Net's words for a normalisation, or a repeated name with its number.
UNNAMED = re.compile(
    r"image|(channel_|ct_|mri?_)?\d+|(nonorm|zscore|rescale_to_0_1|rgb_to_0_1)(_\d+)?"
)
MODALITY_WORDS: dict[Modality, str] = {
    "pet": r"pet|pt|suv",
    "ct": r"ct|cta|cect|ncct|ctres",
    "mr": r"mri?|mra|t[12]\w{0,3}|flair|adc|dwi",
}
ONLY_A_MODALITY = re.compile(r"pet|pt|suv|ct|ctres|mri?")


def modality_in(name: str) -> Modality | None:
    words = re.findall(r"[a-z0-9]+", unicodedata.normalize("NFKC", name).lower())
    for modality, regex in MODALITY_WORDS.items():
        if any(re.fullmatch(regex, word) for word in words):
            return modality
    return None


def order_by_name(given: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """For each of the model's channels, the index of the given one, if names settle them all."""
    found = _namesakes(given, wanted)
    if len(found) == len(given) == len(wanted):
        return [found[place] for place in range(len(wanted))]
    return None


def channel_order(given: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """`order_by_name` for as many channels in a row: those that lack a name go by position.

    Raises:
        InputError: Both sides name a channel and the names differ, or its place is in doubt.
    """
    found = _namesakes(given, wanted)
    ours = [index for index in range(len(given)) if index not in found.values()]
    theirs = [place for place in range(len(wanted)) if place not in found]
    is_last = len(ours) == 1
    for index, place in zip(ours, theirs, strict=True):
        name, its = _key(given[index]), _key(wanted[place])
        is_unnamed = UNNAMED.fullmatch(name) or UNNAMED.fullmatch(its)
        if not (is_unnamed and (is_last or ours == theirs)) and not (
            is_last and _covers(name, its)
        ):
            images = ", ".join(f"{own}: PATTERN" for own in wanted)
            raise InputError(
                f"the data's channels are {join_truncated(given)} and the model's are "
                f"{join_truncated(wanted)}, so none is known to be its {wanted[place]}. Say which "
                f"is which with `data.images: {{{images}}}`, or rename them in dataset.json."
            )
        found[place] = index
    return [found[place] for place in range(len(wanted))]


def shared_channels(given: Sequence[Channel], wanted: Sequence[Channel]) -> list[int | None]:
    """For fine-tuning: each given channel's place among the model's, or None if it is new.

    A channel with no name meets the only one of its modality.

    Raises:
        InputError: They have no channel in common.
    """
    ours, theirs = ([channel.name for channel in own] for own in (given, wanted))
    found = _namesakes(ours, theirs)
    if len(given) == len(wanted):
        try:
            found = dict(enumerate(channel_order(ours, theirs)))
        except InputError:
            if not found:
                raise
    our_kinds, their_kinds = (
        [modality_in(channel.name) or channel.modality for channel in own]
        for own in (given, wanted)
    )
    for place, kind in enumerate(their_kinds):
        if place not in found and our_kinds.count(kind) == their_kinds.count(kind) == 1:
            index = our_kinds.index(kind)
            is_unnamed = any(UNNAMED.fullmatch(_key(name)) for name in (ours[index], theirs[place]))
            if is_unnamed and index not in found.values():
                found[place] = index
    if not found:
        raise InputError(
            f"the data's channels are {join_truncated(ours)} and the model's are "
            f"{join_truncated(theirs)}, so none is known to be the same. In data.images, give "
            "those that are the model's names."
        )
    places = {index: place for place, index in found.items()}
    return [places.get(index) for index in range(len(given))]


def _namesakes(given: Sequence[str], wanted: Sequence[str]) -> dict[int, int]:
    """By the model's channel, the given one of its name; else the only one of its modality."""
    ours, theirs = list(map(_key, given)), list(map(_key, wanted))
    if ours == theirs:
        return {place: place for place in range(len(ours))}
    our_kinds, their_kinds = list(map(modality_in, ours)), list(map(modality_in, theirs))
    found = {}
    for place, (name, kind) in enumerate(zip(theirs, their_kinds, strict=True)):
        if ours.count(name) == theirs.count(name) == 1:
            found[place] = ours.index(name)
        elif kind and our_kinds.count(kind) == their_kinds.count(kind) == 1:
            index = our_kinds.index(kind)
            if _covers(ours[index], name):
                found[place] = index
    return found


def _covers(name: str, its: str) -> bool:
    """Whether one of the names says no more than a modality, which the other may have."""
    kinds = {modality_in(name), modality_in(its)}
    # nnU-Net's users call SUV "CT", to have a window. A real CT's model checks the voxels.
    is_possible = len(kinds - {None}) == 1 or (its == "ct" and "pet" in kinds)
    return is_possible and any(map(ONLY_A_MODALITY.fullmatch, (name, its)))


def _key(name: str) -> str:
    """`T1w` is BIDS's spelling of `T1`."""
    return re.sub(r"^(t[12]|pd)w$", r"\1", name_key(name))
