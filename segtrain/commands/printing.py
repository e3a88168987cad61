"""Prints each command's result on stdout."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from segtrain.commands.display import out, print_message, printable
from segtrain.errors import collapse_missing_files, deduplicated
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
MAX_AUDIT_ROWS = 20
NOT_RECORDED = "not recorded"


def print_json(value: object) -> None:
    out.print(json.dumps(value, indent=2))


def print_path(label: str, path: Path) -> None:
    here = Path.cwd()
    out.print(printable(f"{label} {path.relative_to(here) if path.is_relative_to(here) else path}"))


def _print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: bool = False
) -> None:
    """Print a table. With `numeric`, every column but the first is right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, title in enumerate(header):
        justify: JustifyMethod = "right" if numeric and number else "left"
        table.add_column(Text(printable(title)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if not out.is_terminal:
        out.width = PIPED_WIDTH
    out.print("", table, "", sep="\n", soft_wrap=False)


def _format_number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _format_cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"


def _format_interval(ends: Sequence[float] | None, patients: int) -> str:
    from segtrain.metrics.summary import FEW_PATIENTS

    if not ends:
        return "-"
    caution = f"\nonly {patients} patients" if patients < FEW_PATIENTS else ""
    return f"{ends[0]:.3f} to {ends[1]:.3f}{caution}"


def _print_classes(classes: dict[str, Any]) -> None:
    rows = (
        (
            name,
            scores["cases"],
            _format_number(scores["dice"]["mean"]),
            _format_number(scores["dice"].get("sd")),  # Older stored results lack it.
            _format_interval(scores["dice"]["interval"], scores["patients"]),
            _format_number(scores["hd95_mm"]["mean"], 1),
            scores["outcomes"]["missed"] + scores["no_overlap"],
            scores["outcomes"]["spurious"],
        )
        for name, scores in classes.items()
    )
    header = ("class", "cases", "Dice", "SD", "95% interval", "HD95 mm")
    _print_table((*header, "missed", "spurious"), rows, numeric=True)


def _print_lesions(classes: dict[str, Any]) -> None:
    counts = ("found", "missed", "spurious")
    rows = []
    for name, scores in classes.items():
        if scores["several_pieces"]:
            lesions = scores["lesions"]
            rows.append((name, *(lesions[key] for key in counts), _format_number(lesions["f1"])))
    if rows:
        _print_table(("lesions of", *counts, "F1"), rows, numeric=True)


def _print_breakdown(by: dict[str, Any]) -> None:
    rows = (
        (
            value or "(blank)",
            len(scores["cases"]),
            _format_number(scores["mean_dice"]),
            _format_interval(scores["mean_dice_interval"], scores["patients"]),
        )
        for value, scores in by["values"].items()
    )
    _print_table((by["column"], "cases", "mean Dice", "95% interval"), rows, numeric=True)


def print_result(result: "Result") -> None:
    metrics = result.metrics
    if metrics:
        _print_classes(metrics["classes"])
        _print_lesions(metrics["classes"])
        if "by" in metrics:
            _print_breakdown(metrics["by"])
        mean_dice = _format_number(metrics["mean_dice"], 4)
        out.print(f"Mean Dice {mean_dice} on {_format_cases(len(metrics['cases']))}.")
    else:
        out.print("Nothing was held out, so there are no scores.")
    print_path("Report:", result.folder / "report.html")


def print_prediction(prediction: "Prediction") -> None:
    by_frame = prediction.volumes_ml_by_frame
    if by_frame:
        volumes = [f"{name} {min(ml):,.2f} to {max(ml):,.2f} ml" for name, ml in by_frame.items()]
    else:
        volumes = [f"{name} {ml:,.2f} ml" for name, ml in prediction.volumes_ml.items()]
    place = prediction.masks[0].parent if len(prediction.masks) > 1 else prediction.masks[0]
    line = f"{place}: {', '.join(volumes)}"
    if prediction.uncertainty is not None:
        line += f"; uncertainty {prediction.uncertainty:.3f}"
    out.print(printable(line))


def print_check(result: "CheckResult") -> None:
    summary = result.summary
    split = ", ".join(f"{count} {side}" for side, count in summary["split"].items() if count)
    counts = f"{_format_cases(summary['cases'])}, {summary['readable']} readable"
    out.print(f"{counts}: {split}" if split else counts)
    if summary["readable"]:
        _print_data_summary(summary)
    for finding in deduplicated(f for f in result.findings if f.severity != "error"):
        print_message(finding, f"{finding.severity}: ", SEVERITY_STYLES[finding.severity], out)
    errors = [str(finding) for finding in result.findings if finding.severity == "error"]
    for error in collapse_missing_files(errors):
        print_message(error, "error: ", SEVERITY_STYLES["error"], out)
    if not result.findings:
        out.print("No problems found.")
    if result.contact_sheets:
        print_path("Check that each mask matches its anatomy:", result.contact_sheets[0].parent)


def _print_data_summary(summary: dict[str, Any]) -> None:
    out.print(f"Channels: {summary['channels']}. Empty masks: {summary['empty_masks']}.")
    if "unlabelled" in summary:
        out.print(
            "Unlabelled scans: {scans}. To learn from: {usable}. Copies: {copies}. "
            "Of held-out patients: {held_out}.".format_map(summary["unlabelled"])
        )
    ranges = []
    for key in ("shape", "spacing_mm"):
        cells = [" x ".join(f"{n:g}" for n in axes) for axes in summary[key].values()]
        ranges.append((key, *cells))
    _print_table(("LR x AP x SI", "min", "median", "max"), ranges)
    rows = (
        (
            name,
            stats["value"],
            stats.get("drawn", "-"),
            stats["cases"],
            _format_number(stats["median_ml"], 2),
        )
        for name, stats in summary["classes"].items()
    )
    _print_table(("class", "value", "annotated in", "present in", "median ml"), rows, numeric=True)


def print_plan_report(report: "PlanReport") -> None:
    device = report.device
    footprint = report.fit.footprint
    decisions = ((d.setting, d.value, d.reason) for d in report.plan.decisions)
    _print_table(("setting", "value", "why"), decisions)
    parts = {
        "weights": footprint.weights,
        "gradients": footprint.gradients,
        "optimiser state": footprint.optimizer,
        **{f"activations: {stage}": size for stage, size in footprint.activations.items()},
        "peak of a training step": footprint.peak,
        "one validation window, at most": report.validation_window_bytes,
    }
    sizes = ((part, format_bytes(size)) for part, size in parts.items())
    _print_table(("memory", "estimated"), sizes, numeric=True)
    out.print(
        f"Training fits on {device.name}, where {format_bytes(device.available_bytes)} of "
        f"{format_bytes(device.memory_bytes)} is available for tensors: {report.fit.execution}."
    )
    if report.assumption:
        out.print(report.assumption)


def print_verdicts(device_name: str, verdicts: Sequence["Verdict"]) -> None:
    out.print(f"Self-test on {device_name}")
    rows = ((v.check, "pass" if v.passed else "FAIL", v.detail) for v in verdicts)
    _print_table(("check", "result", "found"), rows)


def print_timings(timings: Sequence["Timing"]) -> None:
    rows = (
        (t.job, t.shape, t.path, f"{t.patches_per_second:,.1f}", "chosen" if t.chosen else "")
        for t in timings
    )
    _print_table(("job", "shape", "path", "patches per second", ""), rows)


def print_audit(audit: "Audit") -> None:
    worst = [verdicts[0] for verdicts in audit.suspects.values()]
    rows = [(v.case, audit.names[v.class_index], f"{v.score:.1f}", v.reason) for v in worst]
    if rows:
        _print_table(("case", "class", "score", "reason"), rows[:MAX_AUDIT_ROWS])
    out.print(f"Cases to look at: {len(worst)} of {len({v.case for v in audit.verdicts})}.")
    print_path("Report:", audit.page)


def print_comparison(comparison: "Comparison") -> None:
    from segtrain.evaluation.comparison.results import Score, format_p_value, format_training

    content = comparison.content
    score = Score(content["score"])
    runs = (
        (
            run["name"],
            score.text(run["mean"]),
            format_training(run),
            " ".join(f"{key}={value}" for key, value in run["settings"].items()) or "-",
        )
        for run in content["runs"]
    )
    _print_table(("run", f"mean {score.title}", "training", "settings that differ"), runs)
    for pair in content["differences"]:
        out.print(printable(f"{pair['run']} minus {pair['against']}:"))
        rows = [
            (
                name,
                score.change_text(difference["mean"]),
                score.interval_text(difference),
                format_p_value(difference["p"]),
                format_p_value(difference["p_corrected"]),
                difference["verdict"],
            )
            for name, difference in [("mean", pair), *pair["classes"].items()]
        ]
        header = ("class", score.title, "95% interval", "p", "corrected", "verdict")
        _print_table(header, rows, numeric=True)
    out.print(
        f"Cases in common: {len(content['cases'])}. Patients: {content['patients']}. "
        "p comes from a permutation test over patients. The correction is Holm's."
    )
    print_path("Report:", comparison.page)


def print_info(info: dict[str, Any]) -> None:
    _print_table(("model", info["name"]), _info_rows(info))
    scores = info["scores"]
    dice = scores["dice"] if scores else {}
    rows = (
        (name, value, _format_number(dice.get(name))) for name, value in info["classes"].items()
    )
    _print_table(("class", "value", "held-out Dice"), rows, numeric=True)
    if info["decisions"]:
        _print_table(("setting", "value", "why"), (d.values() for d in info["decisions"]))


def _info_rows(info: dict[str, Any]) -> Iterator[tuple[str, str]]:
    inputs = info["inputs"]
    network = info["network"]
    training = info["training"]
    scores = info["scores"]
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
        yield "mean Dice", f"{_format_number(scores['mean_dice'])} on {scores['cases']} held out"
    if info["largest_component_only"]:
        yield "largest component only", ", ".join(info["largest_component_only"])
    versions = [f"{package} {version}" for package, version in info["versions"].items()]
    yield "software", ", ".join(versions) or NOT_RECORDED
