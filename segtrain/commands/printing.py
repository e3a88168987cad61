"""Each command's result, printed on stdout."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from segtrain.commands.display import out, plain, say
from segtrain.errors import deduplicated, without_most_missing
from segtrain.plan import format_axes
from segtrain.units import format_bytes, format_duration

if TYPE_CHECKING:
    from segtrain.commands.audit import Audit
    from segtrain.commands.check import CheckResult
    from segtrain.commands.compare import Comparison
    from segtrain.commands.plan import PlanReport
    from segtrain.commands.selftest import Timing, Verdict
    from segtrain.evaluation.results import Result
    from segtrain.inference.pipeline import Prediction

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
PIPED_WIDTH = 160

MOST_ROWS = 20

NOT_RECORDED = "not recorded"


def print_json(value: object) -> None:
    out.print(json.dumps(value, indent=2))


def print_path(label: str, path: Path) -> None:
    here = Path.cwd()
    out.print(plain(f"{label} {path.relative_to(here) if path.is_relative_to(here) else path}"))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: bool = False
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, title in enumerate(header):
        justify: JustifyMethod = "right" if numeric and number else "left"
        table.add_column(Text(plain(title)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    if not out.is_terminal:
        out.width = PIPED_WIDTH
    out.print("", table, "", sep="\n", soft_wrap=False)


def format_number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"


def _interval(ends: Sequence[float] | None, patients: int) -> str:
    from segtrain.metrics.summary import FEW_PATIENTS

    if not ends:
        return "-"
    caution = f"\nonly {patients} patients" if patients < FEW_PATIENTS else ""
    return f"{ends[0]:.3f} to {ends[1]:.3f}{caution}"


def _print_classes(classes: dict[str, Any]) -> None:
    rows = (
        (
            name,
            own["cases"],
            format_number(own["dice"]["mean"]),
            format_number(own["dice"].get("sd")),  # Results of earlier releases have none.
            _interval(own["dice"]["interval"], own["patients"]),
            format_number(own["hd95_mm"]["mean"], 1),
            own["outcomes"]["missed"] + own["no_overlap"],
            own["outcomes"]["spurious"],
        )
        for name, own in classes.items()
    )
    header = ("class", "cases", "Dice", "SD", "95% interval", "HD95 mm")
    print_table((*header, "missed", "spurious"), rows, numeric=True)


def _print_lesions(classes: dict[str, Any]) -> None:
    counts = ("found", "missed", "spurious")
    rows = [
        (name, *(own["lesions"][count] for count in counts), format_number(own["lesions"]["f1"]))
        for name, own in classes.items()
        if own["several_pieces"]
    ]
    if rows:
        print_table(("lesions of", *counts, "F1"), rows, numeric=True)


def _print_breakdown(by: dict[str, Any]) -> None:
    rows = (
        (
            value or "(blank)",
            len(own["cases"]),
            format_number(own["mean_dice"]),
            _interval(own["mean_dice_interval"], own["patients"]),
        )
        for value, own in by["values"].items()
    )
    print_table((by["column"], "cases", "mean Dice", "95% interval"), rows, numeric=True)


def print_result(result: "Result") -> None:
    if metrics := result.metrics:
        _print_classes(metrics["classes"])
        _print_lesions(metrics["classes"])
        if "by" in metrics:
            _print_breakdown(metrics["by"])
        mean_dice = format_number(metrics["mean_dice"], 4)
        out.print(f"Mean Dice {mean_dice} on {_cases(len(metrics['cases']))}.")
    else:
        out.print("Nothing was held out, so there are no scores.")
    print_path("Report:", result.folder / "report.html")


def print_prediction(prediction: "Prediction") -> None:
    volumes = ", ".join(f"{name} {ml:,.2f} ml" for name, ml in prediction.volumes_ml.items())
    if by_frame := prediction.volumes_ml_by_frame:
        ranges = (f"{name} {min(ml):,.2f} to {max(ml):,.2f} ml" for name, ml in by_frame.items())
        volumes = ", ".join(ranges)
    if prediction.uncertainty is not None:
        volumes += f"; uncertainty {prediction.uncertainty:.3f}"
    place = prediction.masks[0].parent if len(prediction.masks) > 1 else prediction.masks[0]
    out.print(plain(f"{place}: {volumes}"))


def print_check(result: "CheckResult") -> None:
    summary: dict[str, Any] = result.summary
    split = ", ".join(f"{count} {side}" for side, count in summary["split"].items() if count)
    counts = f"{_cases(summary['cases'])}, {summary['readable']} readable"
    out.print(f"{counts}: {split}" if split else counts)
    if summary["readable"]:
        out.print(f"Channels: {summary['channels']}. Empty masks: {summary['empty_masks']}.")
        if "unlabelled" in summary:
            out.print(
                "Unlabelled scans: {scans}. To learn from: {usable}. Copies: {copies}. "
                "Of held-out patients: {held_out}.".format_map(summary["unlabelled"])
            )
        spreads = (
            (key, *(" x ".join(f"{n:g}" for n in axes) for axes in summary[key].values()))
            for key in ("shape", "spacing_mm")
        )
        print_table(("LR x AP x SI", "least", "median", "most"), spreads)
        rows = (
            (
                name,
                own["value"],
                own.get("drawn", "-"),
                own["cases"],
                format_number(own["median_ml"], 2),
            )
            for name, own in summary["classes"].items()
        )
        print_table(("class", "value", "drawn in", "present in", "median ml"), rows, numeric=True)
    for finding in deduplicated(f for f in result.findings if f.severity != "error"):
        say(f"{finding.severity}: ", SEVERITY_STYLES[finding.severity], finding, out)
    for error in without_most_missing([str(f) for f in result.findings if f.severity == "error"]):
        say("error: ", SEVERITY_STYLES["error"], error, out)
    if not result.findings:
        out.print("No problems found.")
    if result.contact_sheets:
        print_path("See that each mask lies on its anatomy:", result.contact_sheets[0].parent)


def print_plan_report(report: "PlanReport") -> None:
    device, footprint = report.device, report.fit.footprint
    print_table(
        ("setting", "value", "why"),
        ((d.setting, d.value, d.reason) for d in report.plan.decisions),
    )
    parts = {
        "weights": footprint.weights,
        "gradients": footprint.gradients,
        "optimiser state": footprint.optimizer,
        **{f"activations: {stage}": size for stage, size in footprint.activations.items()},
        "peak of a training step": footprint.peak,
        "one validation window, at most": report.validation_window_bytes,
    }
    print_table(
        ("memory", "estimated"), ((k, format_bytes(v)) for k, v in parts.items()), numeric=True
    )
    out.print(
        f"It fits {device.name}, whose {format_bytes(device.memory_bytes)} leave "
        f"{format_bytes(device.available_bytes)} for tensors: {report.fit.execution}."
    )
    if report.assumption:
        out.print(report.assumption)


def print_verdicts(device_name: str, verdicts: Sequence["Verdict"]) -> None:
    out.print(f"Self-test on {device_name}")
    rows = ((v.check, "pass" if v.passed else "FAIL", v.detail) for v in verdicts)
    print_table(("check", "result", "found"), rows)


def print_timings(timings: Sequence["Timing"]) -> None:
    rows = (
        (t.job, t.shape, t.path, f"{t.patches_per_second:,.1f}", "chosen" if t.chosen else "")
        for t in timings
    )
    print_table(("job", "shape", "path", "patches a second", ""), rows)


def print_audit(audit: "Audit") -> None:
    worst = [own[0] for own in audit.suspects.values()]
    rows = [(v.case, audit.names[v.class_index], f"{v.score:.1f}", v.reason) for v in worst]
    if rows:
        print_table(("case", "class", "score", "reason"), rows[:MOST_ROWS])
    out.print(f"Cases to look at: {len(worst)} of {len({v.case for v in audit.verdicts})}.")
    print_path("Report:", audit.page)


def print_comparison(comparison: "Comparison") -> None:
    from segtrain.evaluation.comparison.results import Score, p_text, training_text

    content = comparison.content
    score = Score(content["score"])
    runs = (
        (
            run["name"],
            score.text(run["mean"]),
            training_text(run),
            " ".join(f"{key}={value}" for key, value in run["settings"].items()) or "-",
        )
        for run in content["runs"]
    )
    print_table(("run", f"mean {score.title}", "training", "settings that differ"), runs)
    for each in content["differences"]:
        out.print(plain(f"{each['run']} minus {each['against']}:"))
        rows = [
            (
                name,
                score.change_text(difference["mean"]),
                score.interval_text(difference),
                p_text(difference["p"]),
                p_text(difference["p_corrected"]),
                difference["verdict"],
            )
            for name, difference in [("mean", each), *each["classes"].items()]
        ]
        header = ("class", score.title, "95% interval", "p", "corrected", "verdict")
        print_table(header, rows, numeric=True)
    out.print(
        f"Cases in common: {len(content['cases'])}. Patients: {content['patients']}. "
        "p is of a permutation test over patients, and corrected by Holm's method."
    )
    print_path("Report:", comparison.page)


def print_info(info: dict[str, Any]) -> None:
    print_table(("model", info["name"]), _facts(info))
    scores = info["scores"]
    dice = scores["dice"] if scores else {}
    rows = ((name, value, format_number(dice.get(name))) for name, value in info["classes"].items())
    print_table(("class", "value", "held-out Dice"), rows, numeric=True)
    if info["decisions"]:
        print_table(("setting", "value", "why"), (d.values() for d in info["decisions"]))


def _facts(info: dict[str, Any]) -> Iterator[tuple[str, str]]:
    inputs, network, training, scores = (
        info[key] for key in ("inputs", "network", "training", "scores")
    )
    for model in info["models"]:
        yield "file", f"{model['file']} (weights {model['checksum']})"
    yield "inputs", ", ".join(f"{c['name']} ({c['modality'].upper()})" for c in inputs["channels"])
    yield "spacing in mm", format_axes(inputs["spacing_mm"][::-1])
    yield "network", f"{network['description']}, with {network['weights']:,} weights"
    if network["imports"]:
        yield "imports", f"{network['imports']}, so it needs --trust-code"
    yield "patch", format_axes(network["patch"][::-1])
    done = [f"{training['steps']:,} steps"] if training["steps"] else []
    if training["seconds"]:
        done.append(f"{format_duration(round(training['seconds']))} on {training['device']}")
    if training["cases"]:
        done.append(f"{training['cases']} scans")
    if not info["finished"]:
        done.append("not finished")
    yield "training", ", ".join(done) or NOT_RECORDED
    if scores:
        yield "mean Dice", f"{format_number(scores['mean_dice'])} on {scores['cases']} held out"
    if info["largest_component_only"]:
        yield "largest component only", ", ".join(info["largest_component_only"])
    yield "software", ", ".join(map(" ".join, info["versions"].items())) or NOT_RECORDED
