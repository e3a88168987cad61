"""The units of a PET series, and its conversion to body-weight SUV."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path

from pydicom import Dataset
from pydicom.valuerep import DA, DT, TM

from segtrain.errors import InputError
from segtrain.io.dicom.datasets import DicomFrame, items, made_by, number, private_text, text
from segtrain.io.dicom.pixels import mapped_units

SUV, BQ_ML, COUNTS = "SUV", "Bq/ml", "counts"
UNIT_NAMES = {"BQML": BQ_ML, "CNTS": COUNTS, "GML": SUV, "CM2ML": "SUV (BSA)"}
# An enhanced image gives the kind of SUV in its units' code, such as g/ml{SUVlbm(James128)}.
SUV_CODE = re.compile(r"\{SUV(.+)\}")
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
# Some writers give grams or centimetres, and enhanced images give the dose in MBq.
MAX_WEIGHT_KG, MAX_HEIGHT_M, MAX_DOSE_MBQ = 1000, 3, 1e4


def describe_units(frame: DicomFrame, as_suv: bool) -> str:
    """Describe the units, such as `Bq/ml without attenuation correction`. Empty if unknown."""
    units = SUV if as_suv else _units(frame)
    if not units:
        return ""
    if units == BQ_ML and text(frame.header, "DecayCorrection") == "ADMIN":
        units += " at injection"
    missing = _missing_corrections(frame.header)
    if as_suv and "decay" in missing:
        missing.remove("decay")
    return f"{units} without {' or '.join(missing)} correction" if missing else units


def suv_factors(path: Path, frames: Sequence[DicomFrame], true_decay: bool) -> list[float]:
    """Return each frame's factor to body-weight SUV, following QIBA and the IBSI.

    Raises `InputError` if the header lacks a value that is needed. For `true_decay`, see
    `FileReading`.
    """
    header, units = frames[0].header, _units(frames[0])
    missing = _missing_corrections(header)
    if "attenuation" in missing:
        raise _no_suv(path, "it has no attenuation correction")
    suv_per_count = float(private_text(header, "SUV factor") or 0) if units == COUNTS else 0
    if units.startswith(SUV) or suv_per_count:
        if "decay" in missing:
            raise _no_suv(path, "it has no decay correction")
        return [suv_per_count or _to_body_weight(path, header, units)] * len(frames)
    to_bq_ml = float(private_text(header, "activity factor") or 0) if units == COUNTS else 1
    if units not in (BQ_ML, COUNTS) or not to_bq_ml:
        raise _no_suv(path, f"its units are {units or 'not given'}")

    weight_g = 1000 * _weight_kg(path, header)
    tracer = next(iter(items(header, "RadiopharmaceuticalInformationSequence")), Dataset())
    dose = _positive(path, tracer, "RadionuclideTotalDose")
    dose_bq = dose * 1e6 if dose < MAX_DOSE_MBQ else dose
    if text(header, "DecayCorrection") == "ADMIN" and "decay" not in missing:
        return [to_bq_ml * weight_g / dose_bq] * len(frames)
    half_life_s = _positive(path, tracer, "RadionuclideHalfLife")
    if "decay" in missing:
        times = [_measurement_time(path, frame.header, half_life_s) for frame in frames]
    else:
        times = [_decay_reference_time(path, frames, half_life_s, true_decay)] * len(frames)
    half_lives = (_half_lives_since_injection(path, tracer, time, half_life_s) for time in times)
    return [to_bq_ml * weight_g / (dose_bq * 0.5**count) for count in half_lives]


def _no_suv(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} cannot be read as body-weight SUV, which the model or data.suv asks for: {cause}. "
        "Export it again with its dose and weight, or in SUV."
    )


def _positive(path: Path, dataset: Dataset, keyword: str) -> float:
    value = number(dataset, keyword, 0)
    if value <= 0:
        raise _no_suv(path, f"it has no valid {keyword}")
    return value


def _weight_kg(path: Path, header: Dataset) -> float:
    weight = _positive(path, header, "PatientWeight")
    return weight if weight < MAX_WEIGHT_KG else weight / 1000


def _to_body_weight(path: Path, header: Dataset, units: str) -> float:
    """Return the factor from another kind of SUV, by the formulas that PS3.3 C.8.9.1 names."""
    if units == SUV:
        return 1.0
    height = number(header, "PatientSize", 0)
    if height <= 0:
        raise _no_suv(path, f"its units are {units}, and it has no valid PatientSize")
    kg = _weight_kg(path, header)
    cm = 100 * height if height < MAX_HEIGHT_M else height
    if units == "SUV (BSA)":
        surface_cm2 = 71.84 * kg**0.425 * cm**0.725
        return float(1000 * kg / surface_cm2)
    bmi = kg / (cm / 100) ** 2
    female_lean_kg = 1.07 * kg - 148 * (kg / cm) ** 2
    masses_kg = {  # (male, female)
        "SUV (LBM)": (1.1 * kg - 120 * (kg / cm) ** 2, female_lean_kg),
        "SUV (LBMJAMES128)": (1.1 * kg - 128 * (kg / cm) ** 2, female_lean_kg),
        "SUV (LBMJANMA)": (9270 * kg / (6680 + 216 * bmi), 9270 * kg / (8780 + 244 * bmi)),
        "SUV (IBW)": (48 + 1.06 * (cm - 152), 45.5 + 0.91 * (cm - 152)),
    }
    if units not in masses_kg:
        raise _no_suv(path, f"its units are {units}")
    male, female = masses_kg[units]
    mass_kg = {"M": male, "F": female, "O": (male + female) / 2}.get(text(header, "PatientSex"), 0)
    if mass_kg <= 0:
        raise _no_suv(path, f"its units are {units}, and its PatientSex or PatientSize is invalid")
    return kg / mass_kg


def _units(frame: DicomFrame) -> str:
    code = mapped_units(frame) or text(frame.header, "Units")
    kind = text(frame.header, "SUVType") if code == "GML" else ""
    match = SUV_CODE.search(code)
    if match:
        kind = re.sub(r"\W", "", match[1]).upper()
    if kind:
        return SUV if kind == "BW" else f"{SUV} ({kind})"
    return UNIT_NAMES.get(code, code)


def _missing_corrections(header: Dataset) -> list[str]:
    listed = text(header, "CorrectedImage")
    is_undecayed = text(header, "DecayCorrection") == "NONE"
    return [
        name
        for name, (code, keyword) in CORRECTIONS.items()
        if (listed and code not in listed)
        or text(header, keyword) == "NO"
        or (name == "decay" and is_undecayed)
    ]


def _half_lives_since_injection(
    path: Path, tracer: Dataset, scanned: datetime, half_life_s: float
) -> float:
    injected = _parse_datetime(text(tracer, "RadiopharmaceuticalStartDateTime"))
    is_same_day = half_life_s <= SAME_DAY_HALF_LIFE_S
    time = TM(text(tracer, "RadiopharmaceuticalStartTime")) if is_same_day else None
    if time:
        injected = datetime.combine(scanned, time)
    if injected is None:
        raise _no_suv(path, "it has no RadiopharmaceuticalStartDateTime")
    elapsed_s = (scanned - injected).total_seconds()
    if is_same_day:
        # Anonymisers shift some dates and not others, so only the time of day is used. It may be
        # up to an hour negative, because a dynamic scan starts before the injection.
        elapsed_s = (elapsed_s + HOUR_S) % DAY_S - HOUR_S
    if not -min(HOUR_S, half_life_s) < elapsed_s < MAX_HALF_LIVES * half_life_s:
        raise _no_suv(path, f"its times put the scan {elapsed_s / HOUR_S:.1f} h after injection")
    return elapsed_s / half_life_s


def _decay_reference_time(
    path: Path, frames: Sequence[DicomFrame], half_life_s: float, true_decay: bool
) -> datetime:
    """Return the scan's start, which is the time that its values are decay-corrected to.

    SeriesTime is not enough: a series that was reprocessed may carry the time of reprocessing.
    """
    header = frames[0].header
    stated = _parse_datetime(text(header, "DecayCorrectionDateTime"))
    if true_decay and not stated:
        with suppress(ValueError):  # Anonymisers overwrite private tags with any text.
            stated = _parse_datetime(private_text(header, "scan start"))
    if stated:
        return stated
    series = _start_time(header, "Series")
    acquired = min(
        filter(None, (_start_time(f.header, "Acquisition") for f in frames)), default=None
    )
    if series and (not acquired or series <= acquired):
        return series
    if not acquired:
        raise _no_suv(path, "it has no SeriesTime or AcquisitionTime")
    # FrameReferenceTime runs from the scan's start to the frame's mean activity; GE's to its start.
    is_ge = made_by(header, "ge")
    measured = (
        _start_time(header, "Acquisition") if is_ge else _mean_activity_time(header, half_life_s)
    )
    offset_ms = number(header, "FrameReferenceTime", 0)
    if true_decay and measured and offset_ms > 0:
        return measured - timedelta(milliseconds=offset_ms)
    return acquired


def _measurement_time(path: Path, header: Dataset, half_life_s: float) -> datetime:
    """Return the time that a frame's values refer to, if it has no decay correction."""
    moment = _mean_activity_time(header, half_life_s)
    if not moment or text(header, "DecayCorrection") != "NONE":
        needs = "DecayCorrection NONE, AcquisitionTime and ActualFrameDuration"
        raise _no_suv(path, f"it has no decay correction, and making one takes {needs}")
    return moment


def _mean_activity_time(header: Dataset, half_life_s: float) -> datetime | None:
    """Return the time at which the decaying activity equalled its mean over the frame."""
    start = _start_time(header, "Acquisition")
    rate = math.log(2) / half_life_s
    decay = rate * number(header, "ActualFrameDuration", 0) / 1000
    if not start or decay <= 0:
        return None
    return start + timedelta(seconds=math.log(decay / -math.expm1(-decay)) / rate)


def _start_time(header: Dataset, prefix: str) -> datetime | None:
    """Return the start of the "Series" or "Acquisition". A missing date is the other one's."""
    days = (text(header, f"{name}Date") for name in (prefix, "Series", "Acquisition"))
    time = TM(text(header, f"{prefix}Time"))
    return datetime.combine(DA(next(filter(None, days), "")) or date.min, time) if time else None


def _parse_datetime(value: str) -> datetime | None:
    moment = DT(value)
    return datetime.combine(moment.date(), moment.time()) if moment else None
