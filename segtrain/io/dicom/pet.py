"""What a PET series' values are in, and the factor that takes them to body-weight SUV."""

from collections.abc import Sequence
from datetime import date, datetime
from pathlib import Path

from pydicom import Dataset
from pydicom.valuerep import DA, DT, TM

from segtrain.errors import InputError
from segtrain.io.dicom.datasets import items, number, text
from segtrain.io.dicom.frames import DicomFrame
from segtrain.io.dicom.instances import PHILIPS_SUV_FACTOR
from segtrain.io.dicom.values import mapped_units

SUV, BQ_ML, COUNTS = "SUV", "Bq/ml", "counts"
UNIT_NAMES = {"BQML": BQ_ML, "CNTS": COUNTS, "GML": SUV, "g/ml{SUVbw}": SUV, "{SUVbw}g/ml": SUV}
# Each correction's code in a classic image, and its attribute in an enhanced one.
CORRECTIONS = {
    "attenuation": ("ATTN", "AttenuationCorrected"),
    "decay": ("DECY", "DecayCorrected"),
    "scatter": ("SCAT", "ScatterCorrected"),
}
HOUR_S, DAY_S = 3600, 86400
# With a longer half-life than this, the scan may be on another day than the injection.
SAME_DAY_HALF_LIFE_S = 4 * HOUR_S
MAX_HALF_LIVES = 10
MAX_WEIGHT_KG = 1000
# Enhanced images, and some classic ones, give the dose in MBq. No dose in Bq is this small.
MAX_DOSE_MBQ = 1e4


def describe_units(frame: DicomFrame, as_suv: bool) -> str:
    """Such as `Bq/ml without attenuation correction`; empty if the header does not say."""
    if not (units := SUV if as_suv else _units(frame)):
        return ""
    if units == BQ_ML and text(frame.header, "DecayCorrection") == "ADMIN":
        units += " at injection"
    lacking = _lacking_corrections(frame.header)
    return f"{units} without {' or '.join(lacking)} correction" if lacking else units


def suv_factor(path: Path, frames: Sequence[DicomFrame]) -> float:
    """After QIBA's vendor-neutral method. A series that lacks what it needs is refused."""
    header, units = frames[0].header, _units(frames[0])
    if lacking := [name for name in _lacking_corrections(header) if name != "scatter"]:
        raise _no_suv(path, f"it has no {' or '.join(lacking)} correction")
    if units == SUV:
        return 1.0
    if units == COUNTS and (factor := _philips_factor(header)):
        return factor
    if units != BQ_ML:
        raise _no_suv(path, f"its units are {units or 'not given'}")
    if not 0 < (weight_kg := number(header, "PatientWeight", 0)) < MAX_WEIGHT_KG:
        raise _no_suv(path, "it has no valid PatientWeight")
    drug = next(iter(items(header, "RadiopharmaceuticalInformationSequence")), Dataset())
    if (dose := number(drug, "RadionuclideTotalDose", 0)) <= 0:
        raise _no_suv(path, "it has no valid RadionuclideTotalDose")
    dose_bq = dose * 1e6 if dose < MAX_DOSE_MBQ else dose
    if text(header, "DecayCorrection") != "ADMIN":
        dose_bq *= 0.5 ** _half_lives_since_injection(path, frames, drug)
    return 1000 * weight_kg / dose_bq


def _no_suv(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} cannot be read as body-weight SUV, which data.suv asks for: {cause}. "
        "Export it again with its dose and weight, or in SUV."
    )


def _units(frame: DicomFrame) -> str:
    header = frame.header
    code = mapped_units(frame) or text(header, "Units")
    if code == "GML" and (kind := text(header, "SUVType")) not in ("", "BW"):
        return f"{SUV} ({kind})"
    return UNIT_NAMES.get(code, code)


def _lacking_corrections(header: Dataset) -> list[str]:
    listed = text(header, "CorrectedImage")
    is_undecayed = text(header, "DecayCorrection") == "NONE"
    return [
        name
        for name, (code, keyword) in CORRECTIONS.items()
        if (listed and code not in listed)
        or text(header, keyword) == "NO"
        or (name == "decay" and is_undecayed)
    ]


def _philips_factor(header: Dataset) -> float:
    element = header.get_item(PHILIPS_SUV_FACTOR)
    if element is None or "philips" not in text(header, "Manufacturer").casefold():
        return 0
    return float(element.value or 0)


def _half_lives_since_injection(path: Path, frames: Sequence[DicomFrame], drug: Dataset) -> float:
    if (half_life_s := number(drug, "RadionuclideHalfLife", 0)) <= 0:
        raise _no_suv(path, "it has no valid RadionuclideHalfLife")
    if (scanned := _corrected_to(frames)) is None:
        raise _no_suv(path, "it has no SeriesTime or AcquisitionTime")
    injected = _moment(drug, "RadiopharmaceuticalStartDateTime")
    is_same_day = half_life_s <= SAME_DAY_HALF_LIFE_S
    if is_same_day and (time := TM(text(drug, "RadiopharmaceuticalStartTime"))):
        injected = datetime.combine(scanned, time)
    if injected is None:
        raise _no_suv(path, "it has no RadiopharmaceuticalStartDateTime")
    elapsed_s = (scanned - injected).total_seconds()
    if is_same_day:
        # Anonymisers shift some dates and not others. A dynamic scan starts before the injection.
        elapsed_s = (elapsed_s + HOUR_S) % DAY_S - HOUR_S
    if not -min(HOUR_S, half_life_s) < elapsed_s < MAX_HALF_LIVES * half_life_s:
        raise _no_suv(path, f"its times put the scan {elapsed_s / HOUR_S:.1f} h after injection")
    return elapsed_s / half_life_s


def _corrected_to(frames: Sequence[DicomFrame]) -> datetime | None:
    """The scan's start. A series that was processed later may bear that later time."""
    header = frames[0].header
    if stated := _moment(header, "DecayCorrectionDateTime"):
        return stated
    starts = [_start(header, "Series"), *(_start(frame.header, "Acquisition") for frame in frames)]
    return min(filter(None, starts), default=None)


def _start(header: Dataset, of: str) -> datetime | None:
    days = (text(header, f"{each}Date") for each in (of, "Series", "Acquisition"))
    time = TM(text(header, f"{of}Time"))
    return datetime.combine(DA(next(filter(None, days), "")) or date.min, time) if time else None


def _moment(dataset: Dataset, keyword: str) -> datetime | None:
    moment = DT(text(dataset, keyword))
    return datetime.combine(moment.date(), moment.time()) if moment else None
