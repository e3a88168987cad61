"""An audit's suspects on stdout."""

from segtrain.audit.page import suspects_by_case
from segtrain.cli.display import out
from segtrain.cli.tables import print_path, print_table
from segtrain.workflows.audit import Audit

MOST_ROWS = 20


def print_audit(audit: Audit) -> None:
    worst = [own[0] for own in suspects_by_case(audit.verdicts).values()]
    rows = [(v.case, audit.names[v.class_index], f"{v.score:.1f}", v.reason) for v in worst]
    if rows:
        print_table(("case", "class", "score", "reason"), rows[:MOST_ROWS])
    out.print(f"Cases to look at: {len(worst)} of {len({v.case for v in audit.verdicts})}.")
    print_path("Report:", audit.page)
