"""Tiny plans, batches, engines and runs."""

import multiprocessing
from unittest import mock

import torch

from segtrain.commands.train import train
from segtrain.config import load_config
from segtrain.data.phantoms import write_phantoms
from segtrain.device import Device
from segtrain.events import Note, Progress, WarningEvent
from segtrain.model.building import seeded_network
from segtrain.model.losses import IGNORED, term_count
from segtrain.model.model_file import write_model
from segtrain.plan import (
    Channel,
    LabelSchema,
    Network,
    Objective,
    Plan,
    Preprocessing,
    Recipe,
    Stage,
    Target,
    TrainingRange,
)
from segtrain.runs.folder import Run
from segtrain.step.batches import Batch
from segtrain.step.distributed import Ranks
from segtrain.step.engine import Engine
from segtrain.step.execution import PLAIN, Execution
from segtrain.training import run as training_run
from segtrain.training.checkpoint import read_checkpoint
from segtrain.training.recovery import Recovery

CPU = Device(torch.device("cpu"), 2**33)


def tiny_plan(
    *,
    loss="dice_ce",
    activation="softmax",
    batch_dice=True,
    learned=False,
    norm="instance",
    optimizer="muon",
    features=(4, 8),
    side=8,
    slices=None,
    batch_size=4,
    channels=1,
    classes=2,
    missing="absent",
    class_weights=None,
):
    depth = 1 if slices else 3
    stages = [
        Stage(
            features=width,
            kernel=(depth, 3, 3),
            stride=(1 if slices else 2, 2, 2) if level else (1, 1, 1),
            encoder_depth=2,
            decoder_depth=2,
        )
        for level, width in enumerate(features)
    ]
    ones = ((1.0,) * 3,) * 2
    return Plan(
        seed=0,
        preprocessing=Preprocessing(
            channels=[Channel(name=str(n), modality="mr", scaling=None) for n in range(channels)],
            slice_axis="SI",
            spacing_mm=(None,) * 3,
        ),
        labelling=LabelSchema(
            classes=[Target(name=str(n), sources=(n,), value=n) for n in range(1, classes + 1)],
            missing=missing,
        ),
        network=Network(
            in_channels=channels,
            out_channels=classes + (activation == "softmax"),
            slices=slices,
            stages=stages,
            norm=norm,
        ),
        patch=(slices or side, side, side),
        loss=Objective(
            type=loss,
            activation=activation,
            batch_dice=batch_dice,
            weights="learned" if learned else (1.0,) * term_count(loss),
            class_weights=class_weights,
        ),
        recipe=Recipe(
            batch_size=batch_size,
            optimizer=optimizer,
            lr=0.01,
            weight_decay=0.05,
            clip_norm=1,
            warmup_steps=1,
            augment="none",
            mirror=(),
            validation_batches=1,
        ),
        training_range=TrainingRange(spacing_mm=ones, extent_mm=ones, intensity=()),
    )


def random_batch(plan, seed=0, device=CPU):
    """Samples that differ in how much of each is foreground, and how much is ignored."""
    random, size = torch.Generator().manual_seed(seed), plan.recipe.batch_size
    classes, is_softmax = len(plan.labelling.classes), plan.loss.activation == "softmax"
    images = torch.randn(size, plan.network.in_channels, *plan.patch, generator=random)
    shape = (size, 1, *plan.network.output_shape(plan.patch))
    share = torch.linspace(0.02, 0.6, size).view(-1, 1, 1, 1, 1)
    labels = torch.randint(1, classes + 1, shape, generator=random)
    labels *= torch.rand(shape, generator=random) < share
    known = None
    if plan.labelling.missing == "unknown":  # The first sample has only the first class, and so on.
        known = (torch.arange(1, size + 1)[:, None] >> torch.arange(classes)) % 2 == 1
        for row, number in (~known).nonzero().tolist():
            labels[row][labels[row] == number + 1] = 0
        known = device.upload(known)
    if not is_softmax:
        labels = torch.cat([labels == number for number in range(1, classes + 1)], 1)
    ignored = torch.rand(shape, generator=random) < share.flip(0)
    labels = labels.to(torch.int16).masked_fill(ignored, IGNORED)
    cases = tuple(f"case_{n}" for n in range(size))
    return Batch(device.upload(images.half().float()), device.upload(labels), cases, known)


class GivenBatches:
    """In place of `Batches`: `make(step)` gives each."""

    def __init__(self, make):
        self._make = make

    def at(self, step, micro_batch):
        return self._make(step)

    def free_device_cache(self):
        return False


def recovering_step(engine, batch, lr=0.01, fallbacks=(), on_event=None, step=0):
    events = Events() if on_event is None else on_event
    recovery = Recovery(engine, GivenBatches(lambda _: batch), fallbacks, events)
    return (recovery.step(step, lr) | recovery.finish())[step]


def engine_for(plan, precision="fp32", device=CPU, ranks=None, path=PLAIN, **execution):
    execution = Execution(
        precision=precision, **{"micro_batch": plan.recipe.batch_size} | execution
    )
    return Engine(plan, seeded_network(plan.network, 0), device, execution, ranks or Ranks(), path)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu().float() for tensor in tensors])


def weights_of(engine):
    return flat([*engine.network.parameters(), *engine.loss.parameters()])


def gradient_of(engine):
    return flat(p.grad for p in (*engine.network.parameters(), *engine.loss.parameters()))


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


class Events(list):
    """An `on_event` that keeps what it hears, and calls `on_step` after each training step."""

    def __init__(self, on_step=lambda step: None):
        self._on_step = on_step

    def __call__(self, event):
        self.append(event)
        if isinstance(event, Progress) and event.task == "Training":
            self._on_step(int(event.done))

    @property
    def warnings(self):
        return "\n".join(event.message for event in self if isinstance(event, WarningEvent))

    @property
    def notes(self):
        return "\n".join(event.message for event in self if isinstance(event, Note))


TINY_CONFIG = """
data: {root: data, folds: 4}
model: {features: [4, 8]}
loss: {weights: learned, batch_dice: true}
train: {steps: 8, patch: [8, 8, 8], batch_size: 4, augment: strong, optimizer: muon, lr: 0.01}
engine: {device: cpu}
"""


def write_tiny_job(folder):
    """Four small phantoms and a config for them. Returns the config's path."""
    write_phantoms(folder / "data", 4, (16, 16, 12))
    (folder / "tiny.yaml").write_text(TINY_CONFIG)
    return folder / "tiny.yaml"


def config_of(job, output, *overrides):
    return load_config(job, [f"output={output}", f"engine.cache={job.parent}/cache", *overrides])


def train_only(config, on_event=None, **options):
    """`train`, less the final validation and its report, which take longer than these runs."""

    def only_write(run, model, *_):
        write_model(run.model, model)

    with mock.patch.object(training_run, "finish_run", only_write):
        train(config, on_event=Events() if on_event is None else on_event, **options)
    return Run(config.output / config.name)


def saved_weights(run):
    engine = read_checkpoint(run.checkpoint).engine
    return flat([*engine["network"].values(), *engine["loss"].values()])


def start_process(function, *args):
    """A real process that can be killed. All are forked from one, which imports torch once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.training.builders"])
    process = context.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def exit_status(process):
    process.join(300)
    process.kill()  # If it hangs, its status is None.
    return process.exitcode
