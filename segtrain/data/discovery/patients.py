"""Decide which cases belong to one patient, for splits, leak checks, intervals and comparisons.

In order of precedence, the patient is given by `data.group`, a patient or subject column or field,
DICOM's Patient ID, or the case's name. Identical scans always belong to one patient.
`assign_patients` applies what is known before any file is read, and `join_by_scans` the rest.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from segtrain.data.discovery.cases import Case, PatientSource, column_value
from segtrain.data.discovery.patterns import distinct_parts
from segtrain.errors import Finding

# `pt` needs a suffix such as `id`, since on its own it may mean a PET scan or a tumour stage.
PATIENT_COLUMN = re.compile(
    r"(patient|pat|pt(?=.)|subject|subj|sub|participant|person|animal|donor|mrn|pid)"
    r"(id|uid|no|nr|num|number|name|code)?"
)
# These columns also group cases, but their values identify people and are kept out of reports.
_PRIVATE_COLUMN = re.compile(r"mrn.*|.*name")
_PATIENT_IN_NAME = re.compile(
    r"(?<![a-z])(sub-[a-z0-9]+|((patient|subject)(?!s)[-_ ]?[a-z]*|(sub|pat)([-_ ][a-z]*)?)\d+)",
    re.IGNORECASE,
)
NOT_A_PATIENT = re.compile(
    r"((site|center|centre|hospital|scanner|batch|fold)[-_ ]?[^-_ /]*|(train|val|test)[a-z]*)$",
    re.IGNORECASE,
)
VISIT = (
    r"[-_ /](ed|es|pre|post|baseline|follow-?up|fu|visit|ses|session|frame|tp|timepoint|day|week)"
    r"(?![a-z])"
)
MAX_SCANS_PER_PATIENT = 15
_SOURCE_DESCRIPTIONS: dict[PatientSource | None, str] = {
    "group": "data.group",
    "column": "the patient's column or field",
    "dicom": "DICOM's Patient ID",
    "name": "their names",
    "copy": "identical scans",
}


def assign_patients(cases: Sequence[Case], group: str | None) -> tuple[Case, ...]:
    """Set each case's patient from `data.group`, or else from its columns, fields and name."""
    if group == "none":
        return tuple(replace(case, group=case.id, group_source="group") for case in cases)
    if group:
        assigned = [
            replace(case, group=column_value(case, group) or case.id, group_source="group")
            for case in cases
        ]
        return _merge(assigned, [(c.id, normalised_id(c.group)) for c in assigned], "group")

    assigned = []
    by_column: list[tuple[str, Hashable]] = []
    for case in cases:
        cells = _patient_cells(case)
        public = [cell for key, cell in cells.items() if not _PRIVATE_COLUMN.fullmatch(key)]
        source: PatientSource | None = "column" if cells else None
        assigned.append(replace(case, group=public[0] if public else case.id, group_source=source))
        by_column += [(case.id, (key, normalised_id(cell))) for key, cell in cells.items()]
    # A `{patient}` field that matches the whole id may include the visit, as in `patient01_ED`.
    whole_ids = {case.id: case.id for case in assigned if case.patient == case.id}
    by_column += _explicit_patients(whole_ids).items()

    unassigned = [case for case in assigned if not case.group_source]
    paths = distinct_parts({case.id: case.images[0] for case in unassigned if case.images})
    by_name = [
        *_patients_in_names({case.id: case.id for case in unassigned}).items(),
        *_patients_in_names({case: "/".join(parts) for case, parts in paths.items()}).items(),
    ]
    return _merge(_merge(assigned, by_column, "column"), by_name, "name")


def join_by_scans(
    cases: Sequence[Case], image_digests: Mapping[str, str], dicom_ids: Mapping[str, str | None]
) -> tuple[Case, ...]:
    """Merge patients further by DICOM's Patient ID and by identical images.

    Both mappings are keyed by case id, and hold only the cases that were read.
    """
    undecided = {case.id for case in cases if case.group_source in (None, "name")}
    relevant_ids = {dicom_ids.get(case_id) for case_id in undecided} - {None}
    cases = [
        replace(case, group=case.id, group_source="dicom")
        if case.id in undecided and dicom_ids.get(case.id)
        else case
        for case in cases
    ]
    by_dicom = [(case, patient) for case, patient in dicom_ids.items() if patient in relevant_ids]
    return _merge(_merge(cases, by_dicom, "dicom"), image_digests.items(), "copy")


def patients_of_ids(ids: Sequence[str]) -> dict[str, str]:
    """Return each case's patient, judging by the case ids alone."""
    cases = assign_patients([Case(name, name, (), None, name) for name in ids], None)
    return {case.id: case.group for case in cases}


def scans_of_patients(
    ids: Collection[str],
    cases: Sequence[Case],
    unlabelled: Sequence[Case],
    group: str | None,
    image_digests: Mapping[str, str],
    dicom_ids: Mapping[str, str | None],
) -> set[str]:
    """Return the ids of the unlabelled scans that may share a patient with the scans in `ids`.

    A pool is often laid out and named differently from the labelled cases, so a match by any one
    rule is enough. If `data.group` covers the pool too, it replaces only the guesses at groups.
    """
    scans = [*cases, *unlabelled]
    pool = {scan.id for scan in unlabelled}
    ungrouped = [replace(scan, group=scan.id, group_source=None) for scan in scans]

    def patients_by(rule: str | None) -> dict[str, str]:
        """Map the scans in `ids`, and the other scans of their patients, to those patients."""
        joined = join_by_scans(assign_patients(ungrouped, rule), image_digests, dicom_ids)
        patients = {scan.group for scan in joined if scan.id in ids}
        return {scan.id: scan.group for scan in joined if scan.group in patients}

    patients = patients_by(group) if group else {}
    if group == "none":
        return set(patients) & pool
    related = set(patients)
    is_stated = bool(group and all(column_value(scan, group) for scan in unlabelled))
    if not is_stated:
        patients = patients_by(None)
        related.update(patients)
    held_out = [scan for scan in scans if scan.id in related and scan.id not in pool]
    held_out += [scan for scan in unlabelled if scan.id in ids]
    if not is_stated:
        related |= _sharing_patient_in_id(held_out, scans)
    cells = {cell for scan in held_out for cell in _patient_cells(scan).values()}
    names = {*patients.values(), *ids, *cells, *_identifying_prefixes(held_out, cases)}
    related |= _sharing_dicom_id(held_out, cases, dicom_ids) | _sharing_prefix(names, unlabelled)
    return related & pool


def evidence(cases: Iterable[Case]) -> str:
    """Describe, for a message, what identified the patients of these cases."""
    sources = {case.group_source for case in cases}
    return " and ".join(text for source, text in _SOURCE_DESCRIPTIONS.items() if source in sources)


def describe_patients(cases: Sequence[Case]) -> list[Finding]:
    """Return a note if cases were grouped by anything other than `data.group`."""
    sizes = Counter(case.group for case in cases)
    joined = [case for case in cases if sizes[case.group] > 1 and case.group_source != "group"]
    if not joined:
        return []
    example = " and ".join([case.id for case in joined if case.group == joined[0].group][:2])
    message = (
        f"By {evidence(joined)}, the {len(cases)} cases are of {len(sizes)} patients. "
        f"For example, {example} stay together in every split."
    )
    return [Finding("note", message)]


def overruled_dicom_ids(
    cases: Sequence[Case], dicom_ids: Mapping[str, str | None]
) -> list[Finding]:
    """Return a warning if a patient column separates two cases that share a DICOM Patient ID."""
    if len(set(dicom_ids.values())) <= 1:  # An anonymiser gave every scan the same ID.
        return []
    first_with: dict[str | None, Case] = {}
    for case in cases:
        if case.group_source == "column" and dicom_ids.get(case.id):
            first = first_with.setdefault(dicom_ids[case.id], case)
            if first.group != case.group:
                message = (
                    f"{first.id} and {case.id} share DICOM's Patient ID, but the patient's column "
                    "or field takes precedence and makes them two patients."
                )
                remedy = "If they are one patient, correct or rename that column or field."
                return [Finding("warning", message, remedy)]
    return []


def normalised_id(name: str) -> str:
    """Drop case, punctuation and leading zeros, so that `P01`, `p1` and `P-1` compare equal."""
    tokens = re.findall(r"\d+|[^\W\d_]+", name.casefold())
    return " ".join(token.lstrip("0") or "0" for token in tokens) or name


def _patient_cells(case: Case) -> dict[str, str]:
    return {k: cell for k, cell in case.fields.items() if cell and PATIENT_COLUMN.fullmatch(k)}


def _merge(
    cases: Sequence[Case], keys: Iterable[tuple[str, Hashable]], source: PatientSource
) -> tuple[Case, ...]:
    """Merge the groups of cases that share a key, given pairs of a case id and a key.

    This is a union-find. A merged group takes the name that sorts first, and records `source`.
    """
    group_of = {case.id: case.group for case in cases}
    parent = {group: group for group in group_of.values()}

    def root(group: str) -> str:
        while parent[group] != group:
            group = parent[group]
        return group

    first_with: dict[Hashable, str] = {}
    for case_id, key in keys:
        first = first_with.setdefault(key, group_of[case_id])
        kept, merged = sorted([root(first), root(group_of[case_id])])
        parent[merged] = kept
    grown = {root(group) for group in parent if root(group) != group}
    return tuple(
        replace(case, group=root(case.group), group_source=source)
        if root(case.group) in grown
        else case
        for case in cases
    )


def _patients_in_names(names: Mapping[str, str]) -> dict[str, str]:
    """Find the patient in each name: explicit, as in `sub-ab`, or a prefix, as in `017_ED`."""
    explicit = _explicit_patients(names)
    others = {case: name for case, name in names.items() if case not in explicit}
    return explicit | _patient_prefixes(others)


def _explicit_patients(names: Mapping[str, str]) -> dict[str, str]:
    matches = {case: _PATIENT_IN_NAME.search(name) for case, name in names.items()}
    return {case: normalised_id(match[0]) for case, match in matches.items() if match}


def _patient_prefixes(names: Mapping[str, str]) -> dict[str, str]:
    """Return the shortest prefixes of the names that look like patients, or nothing if none do.

    Prefixes qualify if a word such as `visit` follows them, or if no prefix has more scans than
    there are prefixes. The second test rules out sites, which are few and have many scans each.
    """
    options = {case: _prefixes(name) for case, name in names.items()}
    for depth in range(max(map(len, options.values()), default=0)):
        patients = {case: texts[min(depth, len(texts) - 1)] for case, texts in options.items()}
        scan_counts = Counter(patients.values())
        rests = (names[case].removeprefix(patient) for case, patient in patients.items())
        are_visits = all(re.match(f"{VISIT}|$", rest, re.IGNORECASE) for rest in rests)
        are_few = max(scan_counts.values()) <= min(len(scan_counts), MAX_SCANS_PER_PATIENT)
        if 1 < len(scan_counts) < len(names) and (are_visits or are_few):
            return patients
    return {}


def _prefixes(name: str) -> list[str]:
    """Return the prefixes that end after a number or folder or before a visit, and then `name`."""
    ends = re.finditer(rf"\d[^-_ /]*|.(?=/|{VISIT})", name, re.IGNORECASE)
    prefixes = (name[: match.end()] for match in ends)
    return [*(prefix for prefix in prefixes if not NOT_A_PATIENT.search(prefix)), name]


def _identifying_prefixes(held_out: Sequence[Case], cases: Sequence[Case]) -> set[str]:
    """Return the first part of each held-out id that no other patient has, as `017` of `017_ED`."""

    def parts_of(scan: Case) -> list[str]:
        return [
            normalised_id(prefix)
            for name in scan.id.split("/")
            for prefix in _prefixes(name)
            # A folder with no number is more often a site or a sequence than a patient.
            if (prefix != name or re.search(r"\d", name)) and not NOT_A_PATIENT.search(prefix)
        ]

    scans = list({scan.id: scan for scan in (*cases, *held_out)}.values())
    patient_by_id = patients_of_ids([scan.id for scan in scans])
    groups, patients = defaultdict(set), defaultdict(set)
    for scan in scans:
        for part in parts_of(scan):
            groups[part].add(scan.group)
            patients[part].add(patient_by_id[scan.id])
    of_one = {part for part in groups if 1 in (len(groups[part]), len(patients[part]))}
    own = ([part for part in parts_of(scan) if part in of_one] for scan in held_out)
    return {parts[0] for parts in own if parts}


def _sharing_dicom_id(
    held_out: Sequence[Case], cases: Sequence[Case], dicom_ids: Mapping[str, str | None]
) -> set[str]:
    """Return the scans that have the DICOM Patient ID of a held-out scan."""
    held_out_ids = {scan.id for scan in held_out}
    # An ID that other cases have too was set by an anonymiser, and identifies nobody.
    of_others = {dicom_ids.get(case.id) for case in cases if case.id not in held_out_ids}
    patients = {dicom_ids.get(scan_id) for scan_id in held_out_ids} - of_others - {None}
    return {scan_id for scan_id, patient in dicom_ids.items() if patient in patients}


def _sharing_patient_in_id(held_out: Sequence[Case], scans: Sequence[Case]) -> set[str]:
    """Return the scans with no patient column that their ids alone link to a held-out scan."""
    patient_of = patients_of_ids([scan.id for scan in scans])
    patients = {patient_of[scan.id] for scan in held_out}
    return {s.id for s in scans if patient_of[s.id] in patients and not _patient_cells(s)}


def _sharing_prefix(patients: Collection[str], scans: Sequence[Case]) -> set[str]:
    """Return the scans whose name extends a patient's, as `017_ES` extends `17`, or the reverse."""

    def prefixes(name: str) -> set[str]:
        words = normalised_id(name).split()
        return {" ".join(words[:count]) for count in range(1, len(words) + 1)}

    patient_ids = {normalised_id(patient) for patient in patients}
    patient_prefixes = {prefix for patient in patients for prefix in prefixes(patient)}
    related = set()
    for scan in scans:
        for name in (
            *scan.id.split("/"),
            scan.fields.get("id", ""),
            *_patient_cells(scan).values(),
        ):
            is_prefix = normalised_id(name) in patient_prefixes and re.search(r"\d", name)
            if is_prefix or prefixes(name) & patient_ids:
                related.add(scan.id)
    return related
