"""Who a case's patient is: the one definition for splits, leak checks, intervals and comparisons.

`data.group` decides; else a patient or subject column or field; else DICOM's Patient ID; else the
cases' names. Identical scans are always one patient. `name_patients` applies what is known before
any file is read, and `join_by_scans` applies the rest.
"""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from segtrain.data.discovery.cases import Case, PatientSource, column_value
from segtrain.data.discovery.patterns import distinct_parts
from segtrain.errors import Finding

# Alone, `pt` may be a PET scan or a tumour's stage.
PATIENT_COLUMN = re.compile(
    r"(patient|pat|pt(?=.)|subject|subj|sub|participant|person|animal|donor|mrn|pid)"
    r"(id|uid|no|nr|num|number|name|code)?"
)
# These columns join cases too, but their cells stay out of the reports.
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
MAX_SCANS_A_PATIENT = 15
_EVIDENCE: dict[PatientSource | None, str] = {
    "group": "data.group",
    "column": "the patient's column or field",
    "dicom": "DICOM's Patient ID",
    "name": "their names",
    "copy": "identical scans",
}
Links = Iterable[tuple[str, Hashable]]  # a case's id, and a sign of who its patient is


def name_patients(cases: Sequence[Case], group: str | None) -> tuple[Case, ...]:
    """The cases with their patients, as far as `data.group`, columns, fields and names tell."""
    if group == "none":
        return tuple(replace(case, group=case.id, group_source="group") for case in cases)
    if group:
        named = [
            replace(case, group=column_value(case, group) or case.id, group_source="group")
            for case in cases
        ]
        return _joined(named, ((case.id, spelling(case.group)) for case in named), "group")

    named, links = [], list[tuple[str, Hashable]]()
    for case in cases:
        cells = _patient_cells(case)
        shown = [cell for key, cell in cells.items() if not _PRIVATE_COLUMN.fullmatch(key)]
        source: PatientSource | None = "column" if cells else None
        named.append(replace(case, group=shown[0] if shown else case.id, group_source=source))
        links += [(case.id, (key, spelling(cell))) for key, cell in cells.items()]
    unnamed = [case for case in named if not case.group_source]
    # A `{patient}` that spans the whole name may still be `patient01_ED`.
    whole = {case.id: case.id for case in named if case.group_source and case.group == case.id}
    links += _stated_patients(whole).items()
    paths = distinct_parts({case.id: case.images[0] for case in unnamed if case.images})
    by_name = [
        *_name_links({case.id: case.id for case in unnamed}),
        *_name_links({case: "/".join(parts) for case, parts in paths.items()}),
    ]
    return _joined(_joined(named, links, "column"), by_name, "name")


def join_by_scans(
    cases: Sequence[Case], image_digests: Mapping[str, str], dicom_ids: Mapping[str, str | None]
) -> tuple[Case, ...]:
    """The cases with their final patients. Both mappings are by the ids of the cases read."""
    undecided = {case.id for case in cases if case.group_source in (None, "name")}
    deciding = {dicom_ids.get(case) for case in undecided} - {None}
    cases = [
        replace(case, group=case.id, group_source="dicom")
        if case.id in undecided and dicom_ids.get(case.id)
        else case
        for case in cases
    ]
    by_dicom = [(case, patient) for case, patient in dicom_ids.items() if patient in deciding]
    return _joined(_joined(cases, by_dicom, "dicom"), image_digests.items(), "copy")


def scans_of_patients(
    ids: Collection[str],
    cases: Sequence[Case],
    unlabelled: Sequence[Case],
    group: str | None,
    image_digests: Mapping[str, str],
    dicom_ids: Mapping[str, str | None],
) -> set[str]:
    """The unlabelled scans that may be of the same patients as the scans with these `ids`.

    A pool is often laid out and named unlike the cases, so any one sign is enough.
    """
    scans = [*cases, *unlabelled]
    has_own_groups = group == "none" or (group and all(column_value(s, group) for s in unlabelled))
    found, pool = set(), {scan.id for scan in unlabelled}
    for rule in [group] if has_own_groups else dict.fromkeys([group, None]):
        named = name_patients([replace(s, group=s.id, group_source=None) for s in scans], rule)
        joined = join_by_scans(named, image_digests, dicom_ids)
        patients = {scan.group for scan in joined if scan.id in ids}
        found |= {scan.id for scan in joined if scan.group in patients}
        if rule is None:
            theirs = [scan for scan in scans if scan.id in found and scan.id not in pool]
            theirs += [scan for scan in unlabelled if scan.id in ids]
            cells = {cell for scan in theirs for cell in _patient_cells(scan).values()}
            found |= _with_their_dicom_ids(theirs, cases, dicom_ids)
            found |= _named_alike(theirs, scans)
            found |= _named_after({*patients, *ids, *cells}, unlabelled)
    return found & pool


def _patient_cells(case: Case) -> dict[str, str]:
    return {k: cell for k, cell in case.fields.items() if cell and PATIENT_COLUMN.fullmatch(k)}


def _with_their_dicom_ids(
    theirs: Sequence[Case], cases: Sequence[Case], dicom_ids: Mapping[str, str | None]
) -> set[str]:
    """The scans with a Patient ID of theirs. One that other cases have too is an anonymiser's."""
    ids = {scan.id for scan in theirs}
    of_others = {dicom_ids.get(case.id) for case in cases if case.id not in ids}
    telling = {dicom_ids.get(scan) for scan in ids} - of_others - {None}
    return {scan for scan, patient in dicom_ids.items() if patient in telling}


def _named_alike(theirs: Sequence[Case], scans: Sequence[Case]) -> set[str]:
    """The scans with no patient's cell that the names alone join to theirs."""
    patient_of = patients_of_ids([scan.id for scan in scans])
    patients = {patient_of[scan.id] for scan in theirs}
    return {s.id for s in scans if patient_of[s.id] in patients and not _patient_cells(s)}


def _named_after(patients: Collection[str], scans: Sequence[Case]) -> set[str]:
    """The scans whose name goes on from a patient's, as `017_ES` from `17`, or the reverse."""

    def starts(name: str) -> set[str]:
        words = spelling(name).split()
        return {" ".join(words[:count]) for count in range(1, len(words) + 1)}

    whole = {spelling(patient) for patient in patients}
    begun = {start for patient in patients for start in starts(patient)}
    return {
        scan.id
        for scan in scans
        for part in (*scan.id.split("/"), scan.fields.get("id", ""), *_patient_cells(scan).values())
        if starts(part) & whole or (spelling(part) in begun and re.search(r"\d", part))
    }


def patients_of_ids(ids: Sequence[str]) -> dict[str, str]:
    """Each case's patient, where nothing but the ids is known."""
    cases = name_patients([Case(name, name, (), None, name) for name in ids], None)
    return {case.id: case.group for case in cases}


def evidence(cases: Iterable[Case]) -> str:
    """What shows who the patients of these cases are, in words."""
    sources = {case.group_source for case in cases}
    return " and ".join(words for source, words in _EVIDENCE.items() if source in sources)


def describe_patients(cases: Sequence[Case]) -> list[Finding]:
    """A note, if cases are kept together that the config does not itself join."""
    sizes = Counter(case.group for case in cases)
    joined = [case for case in cases if sizes[case.group] > 1 and case.group_source != "group"]
    if not joined:
        return []
    example = " and ".join([case.id for case in joined if case.group == joined[0].group][:2])
    message = (
        f"By {evidence(joined)}, the {len(cases)} cases are of {len(sizes)} patients. "
        f"{example}, for one, stay on one side of every split."
    )
    return [Finding("note", message)]


def overruled_dicom_ids(
    cases: Sequence[Case], dicom_ids: Mapping[str, str | None]
) -> list[Finding]:
    """A warning if a column parts what DICOM joins. One ID for all is an anonymiser's."""
    first_with: dict[str | None, Case] = {}
    for case in cases if len(set(dicom_ids.values())) > 1 else ():
        if case.group_source == "column" and dicom_ids.get(case.id):
            first = first_with.setdefault(dicom_ids[case.id], case)
            if first.group != case.group:
                message = (
                    f"{first.id} and {case.id} share DICOM's Patient ID, and are two patients by "
                    "the patient's column or field, which decides."
                )
                return [Finding("warning", message, "If they are one, correct or rename that.")]
    return []


def spelling(name: str) -> str:
    """What `P01`, `p1` and `P-1` have in common."""
    pieces = re.findall(r"\d+|[^\W\d_]+", name.casefold())
    return " ".join(piece.lstrip("0") or "0" for piece in pieces) or name


def _joined(cases: Sequence[Case], links: Links, source: PatientSource) -> tuple[Case, ...]:
    """Make one patient of those that share a sign. The least of their names is kept."""
    group_of = {case.id: case.group for case in cases}
    parent = {group: group for group in group_of.values()}

    def root(group: str) -> str:
        while parent[group] != group:
            group = parent[group]
        return group

    first_with: dict[Hashable, str] = {}
    for name, sign in links:
        first = first_with.setdefault(sign, group_of[name])
        kept, merged = sorted([root(first), root(group_of[name])])
        parent[merged] = kept
    grown = {root(group) for group in parent if root(group) != group}
    return tuple(
        replace(case, group=root(case.group), group_source=source)
        if root(case.group) in grown
        else case
        for case in cases
    )


def _name_links(names: Mapping[str, str]) -> Links:
    """A name may say `patient12` or `sub-ab`, or go on after a patient, as `017_ED` does."""
    stated = _stated_patients(names)
    others = {case: name for case, name in names.items() if case not in stated}
    return (stated | _shared_starts(others)).items()


def _stated_patients(names: Mapping[str, str]) -> dict[str, str]:
    matches = {case: _PATIENT_IN_NAME.search(name) for case, name in names.items()}
    return {case: spelling(match[0]) for case, match in matches.items() if match}


def _shared_starts(names: Mapping[str, str]) -> dict[str, str]:
    """The start of each name, if the starts look like patients and the rests like their scans.

    Unless a word such as `visit` says so, it takes more patients than any of them has scans:
    sites are few, and have many.
    """
    starts = {case: _starts(name) for case, name in names.items()}
    for depth in range(max(map(len, starts.values()), default=0)):
        patients = {case: own[min(depth, len(own) - 1)] for case, own in starts.items()}
        scans = Counter(patients.values())
        rests = (names[case].removeprefix(patient) for case, patient in patients.items())
        are_visits = all(re.match(f"{VISIT}|$", rest, re.IGNORECASE) for rest in rests)
        are_few = max(scans.values()) <= min(len(scans), MAX_SCANS_A_PATIENT)
        if 1 < len(scans) < len(names) and (are_visits or are_few):
            return patients
    return {}


def _starts(name: str) -> list[str]:
    """`name` up to each number, folder and visit, and then the whole of it."""
    ends = re.finditer(rf"\d[^-_ /]*|.(?=/|{VISIT})", name, re.IGNORECASE)
    starts = (name[: found.end()] for found in ends)
    return [*(start for start in starts if not NOT_A_PATIENT.search(start)), name]
