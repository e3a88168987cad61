"""Converting an nnU-Net model folder into segtrain models, one for each fold."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import get_args

from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent
from segtrain.model.model_file import Model
from segtrain.nnunet.detection import nnunet_model_folder, refuse_unimportable
from segtrain.nnunet.files import (
    RESTORE,
    Checkpoint,
    Configuration,
    Labels,
    Plans,
    find_checkpoints,
    find_configuration,
    read_checkpoint,
    read_file,
)
from segtrain.nnunet.network import describe_network, load_network
from segtrain.nnunet.preprocessing import describe_preprocessing, describe_training_scans
from segtrain.plan import (
    Activation,
    ArrayAxis,
    Decision,
    LabelSchema,
    Objective,
    Plan,
    Recipe,
    Target,
)


class NnunetModel:
    """An nnU-Net model folder, or one fold of it. Opening it checks everything but the weights."""

    def __init__(self, path: Path, orientation: str | None, on_event: OnEvent) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give an nnU-Net v2 model's folder.")
        refuse_unimportable(path)
        folder = nnunet_model_folder(path)
        if not folder:
            raise InputError(
                f"{path} is not an nnU-Net v2 model. Give a folder with plans.json, dataset.json "
                "and the folds, such as nnUNet_results/Dataset004_Hippocampus/"
                "nnUNetTrainer__nnUNetPlans__3d_fullres."
            )
        plans = read_file(Plans, folder / "plans.json")
        self.checkpoints = find_checkpoints(path, on_event)
        self._first = read_checkpoint(self.checkpoints[0])
        self.name = f"{plans.dataset_name}_{self._first.configuration}"
        self.trainer = self._first.trainer_name
        self.plan = _build_plan(folder, plans, self._first, orientation, on_event)

    def folds(self) -> Iterator[Model]:
        """Yield a model for each of `checkpoints`, loading one at a time."""
        first = self._first
        for path in self.checkpoints:
            checkpoint = first if path == first.path else read_checkpoint(path)
            trainer, configuration = checkpoint.trainer_name, checkpoint.configuration
            if (trainer, configuration) != (first.trainer_name, first.configuration):
                raise InputError(
                    f"{path} is from {trainer} and {configuration}, but {first.path} is "
                    f"from {first.trainer_name} and {first.configuration}. Keep each model's "
                    "folds in its own folder."
                )
            place = f"{path.resolve().parent.name}/{path.name}"
            count = str(checkpoint.current_epoch)
            epochs = Decision(setting="nnU-Net epochs", value=count, reason=place)
            plan = self.plan.replace(decisions=(*self.plan.decisions, epochs))
            yield Model(plan, load_network(plan.network, checkpoint))


def _build_plan(
    folder: Path, plans: Plans, checkpoint: Checkpoint, orientation: str | None, on_event: OnEvent
) -> Plan:
    path = folder / "plans.json"
    configuration = find_configuration(plans, checkpoint.configuration, path)
    labelling, activation = _read_label_schema(folder / "dataset.json", on_event)
    outputs = len(labelling.classes) + (1 if activation == "softmax" else 0)  # the background
    channels = len(configuration.normalization_schemes)
    network = describe_network(configuration, checkpoint, channels, outputs, path)
    preprocessing = describe_preprocessing(plans, configuration, folder, orientation, on_event)
    assert preprocessing.nnunet is not None
    is_reoriented = preprocessing.nnunet.orientation is not None
    return Plan(
        seed=0,
        preprocessing=preprocessing,
        labelling=labelling,
        network=network,
        patch=(1, *configuration.patch_size)[-3:],
        loss=Objective(
            type="dice_ce",
            activation=activation,
            batch_dice=configuration.batch_dice,
            weights=(1, 1),
        ),
        recipe=_recipe(configuration, checkpoint.inference_allowed_mirroring_axes or ()),
        training_range=describe_training_scans(plans, folder, is_reoriented),
        decisions=_origin_decisions(plans, checkpoint),
    )


def _recipe(configuration: Configuration, mirrored: Sequence[int]) -> Recipe:
    """Take the batch size and mirroring from the model. The rest are nnU-Net's defaults, unused."""
    axes = get_args(ArrayAxis)[-len(configuration.patch_size) :]
    return Recipe(
        batch_size=configuration.batch_size,
        optimizer="sgd",
        lr=0.01,
        weight_decay=3e-5,
        clip_norm=12,
        warmup_steps=0,
        augment="strong",
        mirror=tuple(axis for number, axis in enumerate(axes) if number in mirrored),
        validation_batches=50,
    )


def _origin_decisions(plans: Plans, checkpoint: Checkpoint) -> tuple[Decision, ...]:
    """Record where the model came from, for `segtrain info`."""
    facts = (
        ("data set", plans.dataset_name, "plans.json"),
        ("trainer", checkpoint.trainer_name, "the checkpoint"),
        ("plans", plans.plans_name, "plans.json"),
        ("configuration", checkpoint.configuration, "the checkpoint"),
        ("reader", plans.image_reader_writer, "plans.json"),
    )
    return tuple(
        Decision(setting=f"nnU-Net {name}", value=value, reason=f"imported from {source}")
        for name, value, source in facts
    )


def _read_label_schema(path: Path, on_event: OnEvent) -> tuple[LabelSchema, Activation]:
    """Read dataset.json's labels. Plain labels use softmax, and region-based ones use sigmoid."""
    declared = read_file(Labels, path)
    labels = {
        name: value if isinstance(value, list) else [value]
        for name, value in declared.labels.items()
    }
    ignore = next(iter(labels.pop("ignore", ())), None)
    classes = {name: values for name, values in labels.items() if any(values)}
    if not classes:
        raise InputError(f"{path} has no label but the background. {RESTORE}")
    if any(len(values) > 1 for values in classes.values()):
        labelling = _region_schema(classes, declared.regions_class_order or [], path, on_event)
        return labelling.replace(ignore=ignore), "sigmoid"
    names = {values[0]: name for name, values in reversed(classes.items())}
    # nnU-Net's masks hold the argmax, which differs from the label if the labels have gaps.
    targets = (
        Target(name=names[value], sources=(value,), value=output)
        for output, value in enumerate(sorted(names), start=1)
    )
    return LabelSchema(classes=tuple(targets), ignore=ignore), "softmax"


def _region_schema(
    classes: dict[str, list[int]], class_order: list[int], path: Path, on_event: OnEvent
) -> LabelSchema:
    """Build the schema of region-based labels.

    nnU-Net paints the regions in order, each with its value from `class_order`.
    """
    if len(class_order) != len(classes):
        raise InputError(
            f"{path} has {len(classes)} regions, and {len(class_order)} values in "
            f"`regions_class_order`. {RESTORE}"
        )
    regions = {name: set(values) - {0} for name, values in classes.items()}
    for first, later in combinations(regions, 2):
        if regions[first] & regions[later] and not regions[later] < regions[first]:
            message = (
                f"The region {later} is painted over {first}, which it overlaps and does not lie "
                f"in. Masks are as nnU-Net's, so they hold less of {first} than the network finds."
            )
            on_event(WarningEvent(message))
    targets = tuple(
        Target(
            name=name,
            sources=tuple(sorted(members)),
            value=value,
            inside=tuple(n for n, other in enumerate(regions.values()) if members < other),
        )
        for (name, members), value in zip(regions.items(), class_order, strict=True)
    )
    return LabelSchema(
        classes=targets,
        arrangement="nested" if any(target.inside for target in targets) else "exclusive",
        precedence=tuple(range(len(targets))),
    )
