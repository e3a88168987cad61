"""The metadata that SEG, RTSTRUCT and .seg.nrrd store for a class: its type and how it was made.

A class's RT ROI Interpreted Type is inferred from its name, in radiotherapy's abbreviations
(`Glnd_Submand_L`) or in plain English. Treatment planning systems act on the type, so a name gets
one only if it is unambiguous: a target, the body, or a known organ with an optional side.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self

from segtrain.hashing import sha256
from segtrain.labels import Colour

# GTV, CTV or PTV, with an optional I (internal) before it and a classifier such as p or n after.
TARGET = re.compile(r"(?i:i?([gcp]tv)(?:p|n|t|sb|par|v|vas)?)(?![a-z])")
# Planning aids derived from a target, and differences such as PTV-GTV, are not targets.
NO_TARGET = re.compile(r"ring|shell|avoid|opt|minus|-\s*[a-z]", re.IGNORECASE)
SIDE_WORDS = frozenset({"l", "r", "left", "right", "lt", "rt"})
FILLERS = SIDE_WORDS | {"glnd", "gland", "glands", "bone"}
EXTERNALS = ("external", "body")
ORGAN_NAMES = """
    brain, brainstem, brain stem, cerebellum, hippocampus, hippocampi, pituitary, lobe temporal,
    spinal cord, spinalcord, spinal canal, cauda equina, brachial plex, brachial plexus,
    eye, lens, retina, cornea, lacrimal, optic nrv, optic nerve, optic chiasm, chiasm, cochlea,
    parotid, submand, submandibular, thyroid, cavity oral, lips, tongue, mandible, larynx, pharynx,
    glottis, musc constrict, esophagus, oesophagus, trachea, bronchus, lung, heart, pericardium,
    aorta, a aorta, breast, chestwall, chest wall, rib, liver, gallbladder, gall bladder, spleen,
    pancreas, stomach, duodenum, jejunum, ileum, bowel, bowel small, bowel large, bag bowel, colon,
    colon sigmoid, sigmoid, rectum, anus, canal anal, kidney, adrenal, ureter, urethra, bladder,
    urinary bladder, prostate, seminal ves, seminal vesicle, penile bulb, testis, uterus, cervix,
    ovary, vagina, femur, femur head, femoral head, humerus, sacrum, skin
"""
ORGANS = {frozenset(name.split()) for name in ORGAN_NAMES.split(",")}


class NamedModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str: ...


@dataclass(frozen=True)
class Algorithm:
    """The model or program that made a mask, or the draft that the mask was edited from."""

    name: str = ""
    digest: str = ""  # a digest of the weights, if they are known
    members: tuple[tuple[str, str], ...] = ()  # the name and digest of each model in an ensemble

    @classmethod
    def of(cls, models: Sequence[NamedModel]) -> Self:
        """Describe a model or an ensemble. The digest ignores the models' order and names."""
        members = tuple(sorted((model.name, model.digest) for model in models))
        if len(members) == 1:
            return cls(*members[0])
        digests = sorted(digest for _, digest in members)
        digest = sha256([" ".join(digests).encode()])[: len(digests[0])]
        return cls("+".join(dict.fromkeys(name for name, _ in members)), digest, members)


UNNAMED = Algorithm()


@dataclass(frozen=True)
class Description:
    """One class, as it is to be written."""

    name: str
    roi_type: str = ""  # from the source file; if empty, it is inferred from the name
    algorithm: Algorithm | None = None  # None unless an algorithm is known to have been used
    may_be_corrected: bool = False  # a person may have edited the algorithm's output
    is_manual: bool = False  # the source file says that a person annotated it
    colour: Colour = (255, 255, 255)
    value: int = 1  # its label value in a .seg.nrrd

    @property
    def generation(self) -> Literal["AUTOMATIC", "SEMIAUTOMATIC", "MANUAL"] | None:
        """DICOM's term for how the class was made, or None if that is unknown."""
        if self.algorithm is None:
            return "MANUAL" if self.is_manual else None
        return "SEMIAUTOMATIC" if self.may_be_corrected else "AUTOMATIC"


def roi_types(descriptions: Sequence[Description]) -> list[str]:
    """Return each ROI's type from its source file, or else from its name. It may be empty."""
    types = [roi.roi_type or type_of_name(roi.name) for roi in descriptions]
    # A planning system accepts only one EXTERNAL, and the names cannot say which it should be.
    if types.count("EXTERNAL") > 1:
        pairs = zip(descriptions, types, strict=True)
        return [roi.roi_type if kind == "EXTERNAL" else kind for roi, kind in pairs]
    return types


def type_of_name(name: str) -> str:
    """Infer an RT ROI Interpreted Type from a name. Return an empty string if it is unclear."""
    target = TARGET.match(name)
    if target:
        return "" if NO_TARGET.search(name) else target[1].upper()
    words = [word for word in name_words(name) if word not in FILLERS]
    if len(words) == 1 and words[0] in EXTERNALS:
        return "EXTERNAL"
    if "prv" in words:  # A planning organ-at-risk volume. Its margin may follow, as in PRV05.
        return "AVOIDANCE" if _is_organ(words[: words.index("prv")]) else ""
    return "ORGAN" if _is_organ(words) else ""


def name_words(name: str) -> list[str]:
    """Split a name such as `LeftParotid` or `Parotid_L` into lower-case words.

    A run of digits or symbols, other than separators, also counts as a word.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[a-z]+|[^a-z\s_.-]+", spaced.lower())


def _is_organ(words: Sequence[str]) -> bool:
    return frozenset(words) in ORGANS or frozenset(w.removesuffix("s") for w in words) in ORGANS
