"""The commands, their options and their help.

Each command imports its implementation when it runs, so that `--help` does not load torch.
`scripts/make_reference.py` turns the help into docs/reference/commands.md.
"""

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

NEWEST_RUN = "Default: the newest run under ./runs."
RUNS_HELP = f"A run folder or a model file. Several make an ensemble. {NEWEST_RUN}"
ConfigArgument = Annotated[str, Argument(metavar="CONFIG", help="A YAML file or a data folder.")]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="Config overrides, such as train.time=10m."),
]
RunArgument = Annotated[
    Path | None, Argument(metavar="RUN", help=f"A run folder or a model file. {NEWEST_RUN}")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
DeviceOption = Annotated[str, Option(metavar="NAME", help="auto, cuda, cuda:N, mps or cpu.")]
PrecisionOption = Annotated[str, Option(metavar="NAME", help="auto, fp16, bf16 or fp32.")]
MemoryOption = Annotated[
    str, Option(metavar="SIZE", help="A limit on device memory, such as 8GB. auto: what is free.")
]
Tta = Annotated[
    bool,
    Option(
        "--tta", help="Average over the mirrorings used in training. Each axis doubles the time."
    ),
]
OverlapOption = Annotated[
    str,
    Option(
        metavar="auto|FRACTION",
        help="The overlap of sliding windows, from 0 to 0.9. auto: 0.5, but none where the model "
        "is sure of background.",
    ),
]
PostprocessOption = Annotated[
    Postprocess,
    Option(
        case_sensitive=False,
        help="Which classes keep only their largest connected component. auto: those that the "
        "model file lists. largest: all.",
    ),
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Allow importing the custom network that a model file names.")
]
Preview = Annotated[bool, Option("--preview", help="Draw each mask over its scan, as a PNG.")]


def _parse_overlap(text: str) -> Overlap:
    if text.lower() == "auto":
        return "auto"
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--overlap is {text!r}. Give auto, or a fraction such as 0.5.") from None


def _parse_channels(options: list[str]) -> dict[str, str]:
    patterns = {}
    for text in options:
        name, equals, pattern = text.partition("=")
        if not equals:
            raise InputError(f"--channel {text} has no name. Write it as NAME=PATTERN.")
        if name in patterns:
            raise InputError("--channel gives one name twice. Give each channel once.")
        patterns[name] = pattern
    return patterns


@app.callback(invoke_without_command=True)
def options(
    # `main.run` handles --debug, wherever it is given. It is declared here for the help.
    debug: Annotated[bool, Option("--debug", help="Show a traceback with any error.")] = False,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        out.print(f"segtrain {installed_version('segtrain')}")
        raise typer.Exit


@app.command()
def init(
    data: Annotated[Path, Argument(metavar="DATA", help="A folder of scans and masks.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The config to write. Default: config.yaml, with a run named after DATA.",
        ),
    ] = None,
) -> None:
    """Detect a data folder's layout, and write a config for it."""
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
    """Summarise the data, and list every problem in it.

    Each mask is drawn over its image in `<output>/<name>.check/`. Look at these contact sheets:
    nothing else reveals a flipped mask whose header looks right.
    """
    loaded = load_config(config, overrides or ())
    from segtrain.commands.check import check

    with displaying() as display:
        result = check(loaded, display, trust_code)
    if as_json:
        printing.print_json(result.to_json())
    else:
        printing.print_check(result)
    if result.errors:
        raise InputError(f"fix the errors listed above ({result.errors} in all) before training.")


@app.command()
def plan(
    config: ConfigArgument,
    overrides: Overrides = None,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Show what `train` would do, why, and the memory it needs."""
    loaded = load_config(config, overrides or ())
    from segtrain.commands.plan import plan

    with displaying() as display:
        report = plan(loaded, display, trust_code)
    if as_json:
        printing.print_json(report.to_json())
    else:
        printing.print_plan_report(report)


@app.command()
def train(
    config: ConfigArgument,
    overrides: Overrides = None,
    restart: Annotated[
        bool, Option("--restart", help="Move the existing run aside, and start again.")
    ] = False,
    cv: Annotated[
        bool,
        Option("--cv", help="Train every fold, or with the override data.fold=N, only that one."),
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Check the data, plan, train and validate.

    Repeat the command to resume an interrupted run.
    """
    loaded = load_config(config, overrides or ())
    from segtrain.commands.train import train
    from segtrain.step.distributed import is_rank_zero

    with displaying() as display:
        result = train(loaded, restart=restart, cv=cv, trust_code=trust_code, on_event=display)
    if is_rank_zero():
        printing.print_result(result)


@app.command()
def predict(
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT", help="Files, DICOM folders, folders of scans or patterns."),
    ] = None,
    run: Annotated[list[Path] | None, Option("--run", metavar="RUN", help=RUNS_HELP)] = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="FOLDER", help="Where the masks go.")
    ] = "predictions",
    format: Annotated[
        MaskFormat, Option(case_sensitive=False, help="The masks' file format.")
    ] = "nifti",
    channel: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATTERN", help="One channel's files. Repeat it for each channel."),
    ] = None,
    tta: Tta = False,
    overlap: OverlapOption = "auto",
    postprocess: PostprocessOption = "auto",
    frames: Annotated[
        bool, Option("--frames", help="Treat the fourth axis as time, and write a 4D mask.")
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write each class's probability map.")
    ] = False,
    uncertainty: Annotated[
        bool,
        Option("--uncertainty", help="Also write uncertainty maps, and rank the scans by them."),
    ] = False,
    preview: Preview = False,
    skip_existing: Annotated[
        bool, Option("--skip-existing", help="Skip unchanged scans whose output files all exist.")
    ] = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    memory: MemoryOption = "auto",
    trust_code: TrustCode = False,
) -> None:
    """Write a mask for each scan, on that scan's grid."""
    if not inputs and not channel:
        raise InputError("there is no scan to predict. Give one: segtrain predict volume.nii.gz")
    channels = _parse_channels(channel or [])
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
def validate(
    runs: Annotated[list[Path] | None, Argument(metavar="RUN", help=RUNS_HELP)] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="CONFIG",
            help="Score this config's or folder's test cases, or all its cases if it has none.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FOLDER",
            help="Where the results go. Default: RUN/validation, with a suffix for other data, "
            "masks or prediction options.",
        ),
    ] = None,
    predictions: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Score these masks, from any tool, instead of predicting."),
    ] = None,
    by: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Also score by each value of a column or pattern field."),
    ] = None,
    tolerance: Annotated[float, Option(metavar="MM", help="The tolerance of surface Dice.")] = 2.0,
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
    """Score a model on its held-out cases, or on other data.

    It writes the masks, the scores and a report.
    """
    for run in runs or ():
        if run.suffix.lower() in (".yaml", ".yml"):
            raise InputError(
                f"{run} is a config, but RUN must be a run folder or a model file. Leave it out "
                f"to use the newest run, or score its data with --data {run}."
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
        Argument(metavar="RUN", help="Two or more runs or validation folders, the baseline first."),
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FOLDER", help="Where the results go. Default: comparison."
        ),
    ] = None,
    score: Annotated[
        str, Option(metavar="NAME", help="A score from metrics.json, such as hd95_mm.")
    ] = "dice",
    as_json: AsJson = False,
) -> None:
    """Test whether runs differ on the cases that they share."""
    from segtrain.commands.compare import compare

    with displaying() as display:
        comparison = compare(runs, output, display, score)
    if as_json:
        printing.print_json(comparison.content)
    else:
        printing.print_comparison(comparison)


@app.command()
def audit(
    run: Annotated[Path | None, Argument(metavar="RUN", help=f"A run folder. {NEWEST_RUN}")] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    memory: MemoryOption = "auto",
    trust_code: TrustCode = False,
) -> None:
    """Rank held-out annotations by how likely they are wrong.

    The results go to `RUN/audit/`.
    """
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
def info(run: RunArgument = None, as_json: AsJson = False) -> None:
    """Describe a model, without running any of its code."""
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
            help="Its suffix sets the format: .nii.gz, .nii, .nrrd or .mha; or for a mask with "
            "class names, .seg.nrrd, .rtstruct.dcm or .seg.dcm.",
        ),
    ],
    like: Annotated[
        Path | None,
        Option(
            metavar="IMAGE",
            help="Resample to this image's grid. For a DICOM mask, give its series.",
        ),
    ] = None,
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="Take the class names from this model.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        Option(
            "--class", metavar="NAME=VALUE", help="Name a mask value. Repeat it for each class."
        ),
    ] = None,
) -> None:
    """Convert an image or a mask to another format or grid."""
    from segtrain.commands.convert import convert

    with displaying() as display:
        for path in convert(source, output, like, display, run, classes or ()):
            printing.print_path("Wrote", path)


@app.command()
def export(
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL.onnx", help="The file to write.")
    ],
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
        Path,
        Argument(metavar="NNUNET_MODEL_FOLDER", help="The folder with plans.json and the folds."),
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="RUN",
            help="The run folder to create. Default: runs/DATASET_CONFIGURATION.",
        ),
    ] = None,
    orientation: Annotated[
        str | None,
        Option(
            metavar="CODE",
            help="The training scans' axis codes, such as RAS. stored: use each file's own.",
        ),
    ] = None,
) -> None:
    """Turn a trained nnU-Net v2 model into a run."""
    from segtrain.commands.import_model import import_model

    with displaying() as display:
        run = import_model(folder, output, orientation, display)
    printing.print_path("Wrote", run)


@app.command()
def selftest(
    device: DeviceOption = "auto",
    speed: Annotated[
        bool, Option("--speed", help="Also time each implementation of the training step.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Test that training works on this machine's device."""
    from segtrain.commands.selftest import selftest, time_paths
    from segtrain.device import find_device

    with displaying() as display:
        tested = find_device(device, "auto", display)
        verdicts = selftest(tested, device, display)
        timings = time_paths(tested, display) if speed else []
    if as_json:
        report = {"device": tested.name, "checks": [asdict(verdict) for verdict in verdicts]}
        if speed:
            report["speed"] = [asdict(timing) for timing in timings]
        printing.print_json(report)
    else:
        printing.print_verdicts(tested.name, verdicts)
        if speed:
            printing.print_timings(timings)
    failed = [verdict.check for verdict in verdicts if not verdict.passed]
    if failed:
        raise SegtrainError(f"the self-test failed: {', '.join(failed)}.")


@app.command()
def demo(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="Where the scans and results go.")
    ] = Path("segtrain-demo"),
) -> None:
    """Train on synthetic CT scans for a minute, then predict."""
    from segtrain.commands.demo import demo

    with displaying() as display:
        result, prediction = demo(folder, display)
    printing.print_result(result)
    printing.print_prediction(prediction)
