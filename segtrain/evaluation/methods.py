"""The report's methods paragraph, for use in a paper. It states only what the runs recorded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from segtrain.errors import InputError
from segtrain.evaluation.scoring import Evaluation
from segtrain.metrics.summary import RESAMPLES, Summary
from segtrain.model.losses import LOSSES
from segtrain.model.model_file import ModelFile
from segtrain.plan import Channel, SplitManifest, format_axes
from segtrain.runs.folder import Run
from segtrain.runs.resuming import read_config
from segtrain.step.augmentation import transforms_of
from segtrain.units import format_count, format_duration

OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}


def describe_methods(
    evaluation: Evaluation, summary: Summary, largest_only: Sequence[str], are_trained_on: bool
) -> str:
    """Write the paragraph. With several models, it states only what is true of them all."""
    models = evaluation.model_files
    sentences = []
    if models:
        first, *others = [list(_model_sentences(model)) for model in models]
        sentences += [text for text in first if all(text in other for other in others)]
    sentences += _training_lengths(models)
    sentences += _case_sentences(evaluation, summary, are_trained_on)
    if evaluation.inference.tta and any(model.plan.recipe.mirror for model in models):
        sentences.append("Predictions were averaged over mirrored copies of each scan.")
    if largest_only:
        names = ", ".join(largest_only)
        is_chosen = evaluation.inference.postprocess == "auto"
        how = ", as chosen on the held-out cases" if is_chosen else ""
        sentences.append(f"For {names}, only the largest connected component was kept{how}.")
    return " ".join([*sentences, *_score_sentences(evaluation, summary)])


def _model_sentences(model: ModelFile) -> Iterator[str]:
    plan, run = model.plan, Run(model.path.parent)
    if not model.provenance.steps:  # An imported model has no record of how it was trained.
        yield f"The network was a {plan.network}."
        return
    version = model.provenance.versions.get("segtrain", "")
    yield f"A {plan.network} was trained with {f'segtrain {version}'.strip()}."
    with suppress(InputError):
        if model.path in (run.model, run.checkpoint) and read_config(run).train.init_from:
            yield "It started from the weights of an earlier model."
    spacing_mm = plan.preprocessing.spacing_mm
    if all(spacing_mm):
        yield f"Scans were resampled to {format_axes(spacing_mm)} mm."
    elif all(spacing_mm[1:]):
        yield f"Slices were resampled to {format_axes(spacing_mm[1:])} mm."
    for channel in plan.preprocessing.channels:
        whose = f" of {channel.name}" if len(plan.preprocessing.channels) > 1 else ""
        yield f"Intensities{whose} were {_normalisation(channel)}."
    recipe = plan.recipe
    yield f"Each batch contained {recipe.batch_size} patches of {format_axes(plan.patch)} voxels."
    if plan.loss.type == "own":
        assert plan.loss.own
        loss = f"the loss {plan.loss.own.factory.name}"
    else:
        loss = LOSSES[plan.loss.type].description
    yield f"Training used {loss} and the {OPTIMIZERS[recipe.optimizer]} optimiser."
    yield f"The peak learning rate was {recipe.lr:g}."
    if recipe.augment != "none":
        yield f"Data were augmented with segtrain's {recipe.augment} setting."
    if recipe.changes:
        used = (name for name, (probability, _, _) in transforms_of(recipe).items() if probability)
        listed = ", ".join(name.replace("_", " ") for name in used)
        yield f"The augmentations were {listed or 'all switched off'}."
    if recipe.self_training:
        yield "It also learned from unlabelled scans, by self-training with a mean teacher."
    if recipe.mirror:
        yield f"Patches were mirrored at random along {', '.join(recipe.mirror)}."


def _normalisation(channel: Channel) -> str:
    if channel.scaling:
        how = "compressed by an inverse hyperbolic sine" if channel.scaling.asinh else "rescaled"
        return f"clipped to [{channel.scaling.low:.4g}, {channel.scaling.high:.4g}] and {how}"
    if channel.unit_range:
        return "scaled from 0 to 1 in each scan"
    return "z-scored in each scan" + (", over its nonzero voxels" if channel.nonzero_only else "")


def _training_lengths(models: Sequence[ModelFile]) -> Iterator[str]:
    records = [model.provenance for model in models]
    if not records or not all(record.steps for record in records):
        return
    steps = _range_text([record.steps for record in records], "{:,}".format)
    time = _range_text([record.seconds for record in records], format_duration)
    devices = " and ".join(sorted({record.device for record in records} - {""}))
    subject = "Each model" if len(models) > 1 else "The model"
    on_devices = f" on {devices}" if devices else ""
    yield f"{subject} took {steps} steps in {time}{on_devices}."


def _case_sentences(evaluation: Evaluation, summary: Summary, trained_on: bool) -> Iterator[str]:
    models = evaluation.model_files
    cases = format_count(len(summary.cases), "case")
    if all(case.patient for case in summary.cases):
        cases += f" from {format_count(summary.group_count, 'patient')}"
    splits = list(filter(None, map(_split_of, models)))
    if splits and len(splits) == len(models):
        sizes = _range_text([len(split.train) for split in splits], str)
        yield f"{'Each' if len(models) > 1 else 'It'} was trained on {sizes} cases."
    ensemble_size = max(map(len, evaluation.models.values()), default=0)
    if ensemble_size > 1:
        yield f"Each case was predicted by an ensemble of {ensemble_size} models."
    if not models:
        yield f"Existing predictions for {cases} were scored."
    elif trained_on:
        yield f"Scores were computed on {cases} that were used in training."
    elif summary.folds:
        done, planned = len(summary.folds.summaries), models[0].plan.folds
        which = f"{done} folds of " if done < planned else ""
        kind = f"{max(done, planned)}-fold cross-validation"
        yield f"In {which}a {kind}, {cases} were each predicted by the model that held it out."
    elif all(model.trained_on for model in models):
        yield f"Scores were computed on {cases} that were not used in training."
    else:
        yield f"Scores were computed on {cases}."


def _score_sentences(evaluation: Evaluation, summary: Summary) -> Iterator[str]:
    yield (
        "Each scan was scored whole, on its own grid, by the Dice coefficient, the 95th percentile "
        f"Hausdorff distance (HD95) and the surface Dice at {summary.tolerance_mm:g} mm."
    )
    outcomes = {score.outcome for case in summary.cases for score in case.classes}
    if "unknown" in outcomes:
        yield "A class was scored only in the cases where it was annotated."
    if "absent" in outcomes:
        yield "Where neither mask contained a class, the case was left out of that class's scores."
    if outcomes & {"missed", "spurious"}:
        yield "A class in only one mask got a Dice of 0, and the scan's diagonal as its HD95."
    if evaluation.reader.labelling.ignore is not None:
        yield "Voxels that were marked as unlabelled were not scored."
    if summary.mean_dice_interval:
        unit = "cases" if summary.group_count == len(summary.cases) else "patients"
        yield f"The 95% intervals of the means are from {RESAMPLES:,} bootstrap samples of {unit}."


def _split_of(model: ModelFile) -> SplitManifest | None:
    run = Run(model.path.parent)
    with suppress(InputError):
        return run.read_plan().split if model.path in (run.model, run.checkpoint) else None
    return None


def _range_text(values: Sequence[float], format_value: Callable[[float], str]) -> str:
    low, high = format_value(min(values)), format_value(max(values))
    return low if low == high else f"{low} to {high}"
