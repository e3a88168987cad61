"""From an nnU-Net model folder to segtrain's models, one for each fold."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import get_args

from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent
from segtrain.model.model_file import Model
from segtrain.nnunet.files import (
    RESTORE,
    Checkpoint,
    Configuration,
    Labels,
    Plans,
    find_checkpoints,
    find_configuration,
    read,
    read_checkpoint,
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
from segtrain.runs.foreign import nnunet_model_folder, refuse_unimportable


class NnunetModel:
    """A model folder, or one fold in it. All but the weights is checked on opening."""

    def __init__(self, given: Path, orientation: str | None, on_event: OnEvent) -> None:
        if not given.exists():
            raise InputError(f"{given} does not exist. Give an nnU-Net v2 model's folder.")
        refuse_unimportable(given)
        if not (folder := nnunet_model_folder(given)):
            raise InputError(
                f"{given} is no nnU-Net v2 model: that is a folder with plans.json, dataset.json "
                "and the folds, such as nnUNet_results/Dataset004_Hippocampus/"
                "nnUNetTrainer__nnUNetPlans__3d_fullres."
            )
        plans = read(Plans, folder / "plans.json")
        self.checkpoints = find_checkpoints(given, on_event)
        self._first = read_checkpoint(self.checkpoints[0])
        self.name = f"{plans.dataset_name}_{self._first.configuration}"
        self.trainer = self._first.trainer_name
        self.plan = _describe(folder, plans, self._first, orientation, on_event)

    def folds(self) -> Iterator[Model]:
        """A model for each of `checkpoints`, read when it is asked for."""
        first = self._first
        for path in self.checkpoints:
            own = first if path == first.path else read_checkpoint(path)
            if (own.trainer_name, own.configuration) != (first.trainer_name, first.configuration):
                raise InputError(
                    f"{path} is of {own.trainer_name} and {own.configuration}, and {first.path} "
                    f"of {first.trainer_name} and {first.configuration}. Keep each model's folds "
                    "in its own folder."
                )
            place = f"{path.resolve().parent.name}/{path.name}"
            epochs = Decision(setting="nnU-Net epochs", value=str(own.current_epoch), reason=place)
            plan = self.plan.replace(decisions=(*self.plan.decisions, epochs))
            yield Model(plan, load_network(plan.network, own))


def _describe(
    folder: Path, plans: Plans, checkpoint: Checkpoint, orientation: str | None, on_event: OnEvent
) -> Plan:
    path = folder / "plans.json"
    configuration = find_configuration(plans, checkpoint.configuration, path)
    labelling, activation = read_labelling(folder / "dataset.json", on_event)
    outputs = len(labelling.classes) + (1 if activation == "softmax" else 0)  # the background
    ends = (len(configuration.normalization_schemes), outputs)
    network = describe_network(configuration, checkpoint, ends, path)
    preprocessing = describe_preprocessing(plans, configuration, folder, orientation, on_event)
    assert preprocessing.nnunet is not None
    is_turned = preprocessing.nnunet.orientation is not None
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
        training_range=describe_training_scans(plans, folder, is_turned),
        decisions=_origin(plans, checkpoint),
    )


def _recipe(configuration: Configuration, mirrored: Sequence[int]) -> Recipe:
    """The batch and the mirroring are the model's. The rest is unused, and as nnU-Net's default."""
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


def _origin(plans: Plans, checkpoint: Checkpoint) -> tuple[Decision, ...]:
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


def read_labelling(path: Path, on_event: OnEvent) -> tuple[LabelSchema, Activation]:
    declared = read(Labels, path)
    given = {name: own if isinstance(own, list) else [own] for name, own in declared.labels.items()}
    ignore = next(iter(given.pop("ignore", ())), None)
    classes = {name: values for name, values in given.items() if any(values)}
    if not classes:
        raise InputError(f"{path} has no label but the background. {RESTORE}")
    if any(len(values) > 1 for values in classes.values()):
        labelling = _regions(classes, declared.regions_class_order or [], path, on_event)
        return labelling.replace(ignore=ignore), "sigmoid"
    names = {values[0]: name for name, values in reversed(classes.items())}
    # nnU-Net writes the number of the output that wins.
    targets = (
        Target(name=names[value], sources=(value,), value=output)
        for output, value in enumerate(sorted(names), start=1)
    )
    return LabelSchema(classes=tuple(targets), ignore=ignore), "softmax"


def _regions(
    classes: dict[str, list[int]], written: list[int], path: Path, on_event: OnEvent
) -> LabelSchema:
    """nnU-Net paints the regions in turn, each with its entry in `written`."""
    if len(written) != len(classes):
        raise InputError(
            f"{path} has {len(classes)} regions, and {len(written)} values in "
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
            sources=tuple(sorted(own)),
            value=value,
            inside=tuple(n for n, other in enumerate(regions.values()) if own < other),
        )
        for (name, own), value in zip(regions.items(), written, strict=True)
    )
    return LabelSchema(
        classes=targets,
        arrangement="nested" if any(target.inside for target in targets) else "exclusive",
        precedence=tuple(range(len(targets))),
    )
