"""`data.group` as a pattern, such as `{patient}_*`, that finds the patient in a case's id."""

from collections.abc import Mapping, Sequence

from segtrain.discovery.cases import Case
from segtrain.discovery.patterns import FIELD, fields_in_name

# Columns that can mean nothing else. `pt`, say, may be a PET scan or a tumour's stage.
PATIENT_KEYS = ("patient", "patientid", "subject", "subjectid")


def patients_of(cases: Sequence[Case]) -> dict[str, str | None]:
    """Each case's group if they are grouped, or else its cell in a column of patients, if any."""
    if any(case.group != case.id for case in cases):
        return {case.id: case.group for case in cases}
    return {case.id: next(filter(None, map(case.fields.get, PATIENT_KEYS)), None) for case in cases}


def is_id_pattern(group: str) -> bool:
    return bool(FIELD.search(group)) and not FIELD.fullmatch(group)


def group_in_id(pattern: str, case: str) -> str:
    """What the pattern's fields span in the id. An id that does not fit is its own group."""
    return fields_in_name(pattern, case) or case


def id_pattern_for(patients: Mapping[str, str]) -> str | None:
    """A pattern that groups the ids just as `patients` does."""
    for head in ("{patient}", "{study}_{patient}"):
        for tail in ("_*", "_*_*", "_*_*_*"):
            for separator in "_- ":
                pattern = (head + tail).replace("_", separator)
                pairs = {(group_in_id(pattern, case), own) for case, own in patients.items()}
                if len(pairs) == len(dict(pairs)) == len(set(patients.values())):
                    return pattern
    return None
