"""`segtrain train`: trains one run, or every fold of a cross-validation."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segtrain.config import Config, load_config
from segtrain.custom.training import import_custom_code, with_trusted_network
from segtrain.data.discovery.finder import find_cases
from segtrain.device import find_device
from segtrain.errors import InputError
from segtrain.evaluation.results import Result
from segtrain.events import OnEvent, WarningLog, ignore_event, log_event
from segtrain.runs.folder import Run
from segtrain.step.distributed import is_rank_zero, join_ranks
from segtrain.training.cross_validation import cross_validate
from segtrain.training.preparation import config_to_train
from segtrain.training.run import Trainer


def train(
    config: Config | str | Path | Mapping[str, Any],
    *,
    restart: bool = False,
    cv: bool = False,
    trust_code: bool = False,
    on_event: OnEvent = log_event,
) -> Result:
    """Check the data, plan, train and validate. Calling it again resumes an interrupted run.

    Args:
        config: A `Config`, or anything that `load_config` accepts.
        restart: Move an existing run of the same name aside, and start again.
        cv: Train every fold. If the config was loaded with the override `data.fold=N`, train only
            that fold.
        trust_code: Allow importing the custom network of the model in `train.init_from`.
        on_event: Called with each `Event`. By default, notes and warnings are logged.

    Returns:
        A `Result` with the run folder and the scores on the held-out cases.

    Raises:
        SegtrainError: The config or the data is invalid, the config conflicts with the existing
            run, or training failed or was interrupted.

    Example:
        >>> config = segtrain.load_config("config.yaml", ["name=quick", "train.steps=5"])
        >>> result = segtrain.train(config)
        >>> result.run.name
        'quick'
    """
    config = config if isinstance(config, Config) else load_config(config)
    log = WarningLog(on_event if is_rank_zero() else ignore_event)
    if config.engine.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("engine.tensorboard needs a missing package: pip install tensorboard")
    run = Run(config.output / config.name)
    config = with_trusted_network(config, trust_code, [] if restart else [run, *run.folds()])
    import_custom_code(config)
    device = find_device(config.engine.device, config.engine.memory, log)
    config = config_to_train(run, config, cv, restart)
    dataset = find_cases(config.data)
    trained_the_other_way = run.checkpoint.exists() if cv else run.folds()
    if trained_the_other_way and not restart:
        raise InputError(
            f"{run.folder} was trained {'without' if cv else 'with'} --cv. Resume it the same way, "
            "use --restart, or give this run another name with name=NAME."
        )
    with join_ranks(device) as ranks:
        trainer = Trainer(device, ranks, log)
        if cv:
            return cross_validate(trainer, run, config, dataset, restart)
        return trainer.train(run, config, dataset, restart)
