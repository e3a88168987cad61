"""Match the channels of a dataset to the channels of a model, by their names."""

import re
import unicodedata
from collections.abc import Sequence

from segtrain.errors import InputError, join_truncated
from segtrain.files import name_key
from segtrain.plan import Channel, Modality

# Names that do not identify a channel: defaults, numbers, a repeated name with its number, and
# nnU-Net's normalisation schemes.
_PLACEHOLDER = re.compile(
    r"image|(channel_|ct_|mri?_)?\d+|(nonorm|zscore|rescale_to_0_1|rgb_to_0_1)(_\d+)?"
)
_MODALITY_WORDS: dict[Modality, str] = {
    "pet": r"pet|pt|suv",
    "ct": r"ct|cta|cect|ncct|ctres",
    "mr": r"mri?|mra|t[12]\w{0,3}|flair|adc|dwi",
}
_BARE_MODALITY = re.compile(r"pet|pt|suv|ct|ctres|mri?")


def modality_in(name: str) -> Modality | None:
    """Return the modality that a channel name implies, such as `mr` for `T2_flair`."""
    words = re.findall(r"[a-z0-9]+", unicodedata.normalize("NFKC", name).lower())
    for modality, regex in _MODALITY_WORDS.items():
        if any(re.fullmatch(regex, word) for word in words):
            return modality
    return None


def order_by_name(data_names: Sequence[str], model_names: Sequence[str]) -> list[int] | None:
    """Return the data's index for each model channel, or None unless the names all match."""
    matched = _match_by_name(data_names, model_names)
    if len(matched) == len(data_names) == len(model_names):
        return [matched[slot] for slot in range(len(model_names))]
    return None


def channel_order(data_names: Sequence[str], model_names: Sequence[str]) -> list[int]:
    """Return the data's index for each model channel. Unnamed channels are matched by position.

    The two lists must have the same length.

    Raises:
        InputError: The names conflict, or the position of an unnamed channel is ambiguous.
    """
    matched = _match_by_name(data_names, model_names)
    free_indices = [index for index in range(len(data_names)) if index not in matched.values()]
    free_slots = [slot for slot in range(len(model_names)) if slot not in matched]
    for index, slot in zip(free_indices, free_slots, strict=True):
        names = _key(data_names[index]), _key(model_names[slot])
        is_unnamed = any(map(_PLACEHOLDER.fullmatch, names))
        if len(free_slots) == 1:
            is_match = is_unnamed or _are_compatible(*names)
        else:
            is_match = is_unnamed and free_indices == free_slots
        if not is_match:
            images = ", ".join(f"{name}: PATTERN" for name in model_names)
            raise InputError(
                f"the data's channels are {join_truncated(data_names)} and the model's are "
                f"{join_truncated(model_names)}, so none is known to be its {model_names[slot]}. "
                f"Say which is which with `data.images: {{{images}}}`, or rename them in "
                "dataset.json."
            )
        matched[slot] = index
    return [matched[slot] for slot in range(len(model_names))]


def shared_channels(data: Sequence[Channel], model: Sequence[Channel]) -> list[int | None]:
    """For fine-tuning, return the model's index for each data channel, or None if it is new.

    An unnamed channel is matched by modality, if the data and the model each have only one of it.

    Raises:
        InputError: The data and the model have no channel in common.
    """
    data_names = [channel.name for channel in data]
    model_names = [channel.name for channel in model]
    matched = _match_by_name(data_names, model_names)
    if len(data) == len(model):
        try:
            matched = dict(enumerate(channel_order(data_names, model_names)))
        except InputError:
            if not matched:
                raise
    data_modalities = [modality_in(channel.name) or channel.modality for channel in data]
    model_modalities = [modality_in(channel.name) or channel.modality for channel in model]
    for slot, index in _unique_pairs(data_modalities, model_modalities).items():
        names = _key(data_names[index]), _key(model_names[slot])
        is_free = slot not in matched and index not in matched.values()
        if is_free and any(map(_PLACEHOLDER.fullmatch, names)):
            matched[slot] = index
    if not matched:
        raise InputError(
            f"the data's channels are {join_truncated(data_names)} and the model's are "
            f"{join_truncated(model_names)}, so none is known to be the same. In data.images, "
            "use the model's names for the channels that they share."
        )
    slots = {index: slot for slot, index in matched.items()}
    return [slots.get(index) for index in range(len(data))]


def _match_by_name(data_names: Sequence[str], model_names: Sequence[str]) -> dict[int, int]:
    """Map each model channel's index to the data's, by equal names or else by modality."""
    data_keys = [_key(name) for name in data_names]
    model_keys = [_key(name) for name in model_names]
    if data_keys == model_keys:
        return {slot: slot for slot in range(len(model_keys))}
    by_name = _unique_pairs(data_keys, model_keys)
    data_modalities = [modality_in(key) for key in data_keys]
    model_modalities = [modality_in(key) for key in model_keys]
    by_modality = {
        slot: index
        for slot, index in _unique_pairs(data_modalities, model_modalities).items()
        if _are_compatible(data_keys[index], model_keys[slot])
    }
    return by_modality | by_name


def _unique_pairs(data: Sequence[object], model: Sequence[object]) -> dict[int, int]:
    """Map an index in `model` to one in `data`, for each value that occurs exactly once in both."""
    return {
        slot: data.index(value)
        for slot, value in enumerate(model)
        if data.count(value) == model.count(value) == 1
    }


def _are_compatible(data_name: str, model_name: str) -> bool:
    """Return whether one name is a bare modality that the other does not contradict: MRI and T1."""
    modalities = {modality_in(data_name), modality_in(model_name)} - {None}
    # nnU-Net users name an SUV channel "CT" to get CT normalisation. A model that was trained on
    # real CT checks the intensities later.
    may_agree = len(modalities) == 1 or (model_name == "ct" and "pet" in modalities)
    return may_agree and any(map(_BARE_MODALITY.fullmatch, (data_name, model_name)))


def _key(name: str) -> str:
    """Normalise a name for comparison. `T1w` is the BIDS spelling of `T1`."""
    return re.sub(r"^(t[12]|pd)w$", r"\1", name_key(name))
