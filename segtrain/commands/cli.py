"""The commands. Each imports its workflow when it runs, so that `--help` needs no torch."""

from dataclasses import asdict
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from segtrain.commands import printing
from segtrain.commands.display import displaying, out
from segtrain.config import load_config
from segtrain.errors import InputError, SegtrainError
from segtrain.io import MaskFormat
from segtrain.plan import Overlap, Postprocess

app = typer.Typer(
    help="Train 3D and 2.5D U-Nets on medical scans, in the time and memory that you have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RUN_HELP = "A run folder or a model file. Default: the newest run under ./runs."
ConfigArgument = Annotated[str, Argument(metavar="CONFIG", help="A YAML file or a data folder.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.time=10m.")
]
RunArgument = Annotated[Path | None, Argument(metavar="[RUN]", help=RUN_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
DeviceOption = Annotated[str, Option(help="auto, cuda, cuda:N, mps or cpu.")]
PrecisionOption = Annotated[str, Option(help="auto, fp16, bf16 or fp32.")]
MemoryOption = Annotated[str, Option(help="The most device memory to use, such as 8GB.")]
Tta = Annotated[bool, Option("--tta", help="Average over training's mirrorings.")]
OverlapOption = Annotated[
    str,
    Option(
        metavar="auto|SHARE",
        help="Of neighbouring windows, from 0 to 0.9. auto: half, but none over sure background.",
    ),
]
PostprocessOption = Annotated[
    Postprocess,
    Option(
        case_sensitive=False,
        help="Keep only the largest component: where the model says so, never, or of every class.",
    ),
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Import the network that a model file names.")
]
Preview = Annotated[bool, Option("--preview", help="Draw each mask over its scan, as a PNG.")]


def _parse_overlap(text: str) -> Overlap:
    if text.lower() == "auto":
        return "auto"
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--overlap is {text!r}. Give auto, or a share such as 0.5.") from None


@app.callback(invoke_without_command=True)
def options(
    debug: Annotated[bool, Option("--debug", help="Show a traceback with any error.")] = False,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        out.print(f"segtrain {installed_version('segtrain')}")
        raise typer.Exit


@app.command()
def train(
    config: ConfigArgument,
    overrides: Overrides = None,
    restart: Annotated[bool, Option("--restart", help="Move the old run aside.")] = False,
    cv: Annotated[bool, Option("--cv", help="Train every fold, or only data.fold=N.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Check the data, plan, train and validate. Run again, it resumes."""
    loaded = load_config(config, overrides or ())
    from segtrain.commands.train import train
    from segtrain.step.distributed import is_rank_zero

    with displaying() as display:
        result = train(loaded, restart=restart, cv=cv, trust_code=trust_code, on_event=display)
    if is_rank_zero():
        printing.print_result(result)


@app.command()
def validate(
    runs: Annotated[
        list[Path] | None, Argument(metavar="[RUN]...", help=f"{RUN_HELP} Several are combined.")
    ] = None,
    data: Annotated[str | None, Option(help="A config or folder to score instead.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The results' folder.")] = None,
    predictions: Annotated[Path | None, Option(help="Score this folder's masks instead.")] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Also score each of this column's values apart.")
    ] = None,
    tolerance: Annotated[float, Option(metavar="MM", help="Of surface Dice.")] = 2.0,
    tta: Tta = False,
    overlap: OverlapOption = "auto",
    postprocess: PostprocessOption = "auto",
    preview: Preview = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    memory: MemoryOption = "auto",
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Score whole scans: the run's held-out cases, or other data."""
    if run := next((run for run in runs or () if run.suffix.lower() in (".yaml", ".yml")), None):
        raise InputError(
            f"{run} is a config, and RUN is a run folder or a model file. Leave it out to take "
            f"the newest run, or score its data with --data {run}."
        )
    from segtrain.commands.validate import validate

    with displaying() as display:
        result = validate(
            runs,
            data,
            output,
            predictions=predictions,
            by=by,
            tolerance=tolerance,
            tta=tta,
            overlap=_parse_overlap(overlap),
            postprocess=postprocess,
            preview=preview,
            device=device,
            precision=precision,
            memory=memory,
            trust_code=trust_code,
            on_event=display,
        )
    if as_json:
        printing.print_json(result.metrics)
    else:
        printing.print_result(result)


@app.command()
def compare(
    runs: Annotated[
        list[Path],
        Argument(metavar="RUN RUN...", help="Runs or validation folders, the baseline first."),
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: comparison.")] = None,
    score: Annotated[
        str, Option(metavar="NAME", help="A score of metrics.json, such as hd95_mm.")
    ] = "dice",
    as_json: AsJson = False,
) -> None:
    """Set runs side by side on their common cases, and test whether they differ."""
    from segtrain.commands.compare import compare

    with displaying() as display:
        comparison = compare(runs, output, display, score)
    if as_json:
        printing.print_json(comparison.content)
    else:
        printing.print_comparison(comparison)


@app.command()
def audit(
    run: Annotated[
        Path | None, Argument(metavar="[RUN]", help="Default: the newest run under ./runs.")
    ] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    memory: MemoryOption = "auto",
    trust_code: TrustCode = False,
) -> None:
    """Rank a run's held-out masks by how likely they are to be wrong."""
    from segtrain.commands.audit import audit

    with displaying() as display:
        result = audit(
            run,
            device=device,
            precision=precision,
            memory=memory,
            trust_code=trust_code,
            on_event=display,
        )
    printing.print_audit(result)


@app.command()
def predict(
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT...", help="Files, DICOM folders, trees of scans or patterns."),
    ] = None,
    run: Annotated[list[Path] | None, Option(help=f"{RUN_HELP} Repeat it to combine.")] = None,
    output: Annotated[str, Option("--output", "-o", help="The masks' folder.")] = "predictions",
    format: Annotated[MaskFormat, Option(case_sensitive=False, help="Of the masks.")] = "nifti",
    channel: Annotated[
        list[str] | None, Option(metavar="NAME=PATTERN", help="Where one channel's files are.")
    ] = None,
    tta: Tta = False,
    overlap: OverlapOption = "auto",
    postprocess: PostprocessOption = "auto",
    frames: Annotated[
        bool, Option("--frames", help="Take the fourth axis as time, and write a 4D mask.")
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Write each class's probability too.")
    ] = False,
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Map the uncertainty, and rank the scans by it.")
    ] = False,
    preview: Preview = False,
    skip_existing: Annotated[
        bool, Option("--skip-existing", help="Pass over scans that have a mask.")
    ] = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    memory: MemoryOption = "auto",
    trust_code: TrustCode = False,
) -> None:
    """Write a mask for each scan, on that scan's grid."""
    if not inputs and not channel:
        raise InputError("there is no scan to predict. Give one: segtrain predict volume.nii.gz")
    if malformed := [text for text in channel or () if "=" not in text]:
        raise InputError(f"--channel {malformed[0]} has no name. Write it as NAME=PATTERN.")
    channels = dict(text.split("=", 1) for text in channel or ())
    if len(channels) < len(channel or ()):
        raise InputError("--channel gives one name twice. Give each channel once.")
    from segtrain.commands.predict import predict

    with displaying() as display:
        predict(
            inputs or (),
            run,
            output,
            format=format,
            channels=channels,
            tta=tta,
            overlap=_parse_overlap(overlap),
            postprocess=postprocess,
            frames=frames,
            probabilities=probabilities,
            uncertainty=uncertainty,
            preview=preview,
            skip_existing=skip_existing,
            device=device,
            precision=precision,
            memory=memory,
            trust_code=trust_code,
            on_event=display,
            on_prediction=printing.print_prediction,
        )


@app.command()
def init(
    data: Annotated[Path, Argument(metavar="DATA", help="A folder of scans and masks.")],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: config.yaml.")] = None,
) -> None:
    """Write a short config for a folder."""
    from segtrain.commands.init import init

    with displaying() as display:
        printing.print_path("Wrote", init(data, output, display))


@app.command()
def check(
    config: ConfigArgument,
    overrides: Overrides = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """List every problem in the data, and draw each mask over its image."""
    loaded = load_config(config, overrides or ())
    from segtrain.commands.check import check

    with displaying() as display:
        result = check(loaded, display, trust_code)
    if as_json:
        printing.print_json(result.to_json())
    else:
        printing.print_check(result)
    if result.errors:
        raise InputError(f"the data cannot be trained on. Errors, listed above: {result.errors}.")


@app.command()
def plan(
    config: ConfigArgument,
    overrides: Overrides = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Show what `train` would do, why, and where the memory goes."""
    loaded = load_config(config, overrides or ())
    from segtrain.commands.plan import plan

    with displaying() as display:
        report = plan(loaded, display, trust_code)
    if as_json:
        printing.print_json(report.to_json())
    else:
        printing.print_plan_report(report)


@app.command()
def info(run: RunArgument = None, as_json: AsJson = False) -> None:
    """Describe a run or a model file. No code of its network runs."""
    from segtrain.commands.info import info

    with displaying() as display:
        description = info(run, display)
    if as_json:
        printing.print_json(description)
    else:
        printing.print_info(description)


@app.command()
def convert(
    source: Annotated[Path, Argument(metavar="INPUT", help="An image or a mask.")],
    output: Annotated[
        Path,
        Argument(
            metavar="OUTPUT",
            help="A .nii.gz, .nii, .nrrd, .mha, .seg.nrrd, .rtstruct.dcm or .seg.dcm.",
        ),
    ],
    like: Annotated[
        Path | None, Option(metavar="IMAGE", help="Use this image's grid, or this DICOM series.")
    ] = None,
    run: Annotated[Path | None, Option(help="Name a mask's values as this run does.")] = None,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME=VALUE", help="Name a mask's value.")
    ] = None,
) -> None:
    """Write an image or a mask as segtrain reads it, or a mask with its classes' names."""
    from segtrain.commands.convert import convert

    with displaying() as display:
        for path in convert(source, output, like, display, run, classes or ()):
            printing.print_path("Wrote", path)


@app.command()
def export(
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.onnx", help="The file.")],
    run: RunArgument = None,
    trust_code: TrustCode = False,
) -> None:
    """Write the network as ONNX, with its preprocessing recipe."""
    from segtrain.commands.export import export

    with displaying() as display:
        written = export(run, output, display, trust_code)
    printing.print_path("Wrote", written)


@app.command("import")
def import_model(
    folder: Annotated[
        Path, Argument(metavar="NNUNET_MODEL_FOLDER", help="It holds plans.json and the folds.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="RUN", help="Default: a folder under ./runs.")
    ] = None,
    orientation: Annotated[
        str | None,
        Option(help="The training scans' axis codes, such as RAS; or stored, to keep each file's."),
    ] = None,
) -> None:
    """Turn a trained nnU-Net v2 model, with all its folds, into a run."""
    from segtrain.commands.import_model import import_model

    with displaying() as display:
        run = import_model(folder, output, orientation, display)
    printing.print_path("Wrote", run)


@app.command()
def selftest(
    device: DeviceOption = "auto",
    speed: Annotated[bool, Option("--speed", help="Also time each way of taking a step.")] = False,
    as_json: AsJson = False,
) -> None:
    """Prove the engine on this machine's device."""
    from segtrain.commands.selftest import selftest, time_paths
    from segtrain.device import find_device

    with displaying() as display:
        found = find_device(device, "auto", display)
        verdicts = selftest(found, device, display)
        timings = time_paths(found, display) if speed else []
    if as_json:
        report = {"device": found.name, "checks": [asdict(verdict) for verdict in verdicts]}
        printing.print_json(report | {"speed": list(map(asdict, timings))} if speed else report)
    else:
        printing.print_verdicts(found.name, verdicts)
        if speed:
            printing.print_timings(timings)
    if failed := [verdict.check for verdict in verdicts if not verdict.passed]:
        raise SegtrainError(f"the self-test failed: {', '.join(failed)}.")


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[FOLDER]", help="Where to.")] = Path("segtrain-demo"),
) -> None:
    """Make phantom scans, then train, validate and predict."""
    from segtrain.commands.demo import demo

    with displaying() as display:
        result, prediction = demo(folder, display)
    printing.print_result(result)
    printing.print_prediction(prediction)
