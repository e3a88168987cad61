"""Matches a stored custom network with the code in the config, to resume or to fine-tune."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segtrain.config import Config
from segtrain.custom.dry_run import with_dry_run_results
from segtrain.custom.loading import factory_from_config, load_factory, prepare_import, require_trust
from segtrain.custom.references import is_reference
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent, ignore_event
from segtrain.model.building import seeded_network
from segtrain.model.model_file import Weights, read_model_file
from segtrain.plan import Factory, Network
from segtrain.planning.fine_tuning import read_source
from segtrain.runs.folder import Run


def with_trusted_network(config: Config, trust_code: bool, started: Sequence[Run] = ()) -> Config:
    """Return the config with `model.network` set to the custom network of `train.init_from`.

    That network must be trusted. A run or fold in `started` that has a checkpoint supplies the
    network itself, so the source model need not exist any more.
    """
    if "network" in config.model.model_fields_set or config.train.init_from is None:
        return config
    checkpoints = [run.checkpoint for run in started if run.checkpoint.exists()]
    source = read_model_file(checkpoints[0]) if checkpoints else None
    # Planning reports an unreadable source later, and a rank on another machine may lack the file.
    with suppress(InputError):
        source = source or read_source(config, ignore_event)
    factory = source.plan.network.custom_factory if source else None
    if source is None or factory is None:
        return config
    require_trust(factory, source.path, trust_code)
    reference = prepare_import(factory, source.path, ignore_event).reference
    model = config.model.model_copy(update={"network": reference})
    return config.model_copy(update={"model": model})


def import_custom_code(config: Config) -> None:
    """Import the config's custom code, so that a mistyped name fails before any scan is read."""
    for reference in filter(is_reference, (config.model.network, config.loss.type)):
        load_factory(Factory(reference=reference))


def with_config_network(spec: Network, config: Config, origin: Path, on_event: OnEvent) -> Network:
    """Return the network stored in `origin`, to be built from the file that the config names.

    If that file has changed, the dry run is repeated, since it may have gained dropout, say.
    """
    stored = spec.custom_factory
    if stored is None:
        return spec
    factory = factory_from_config(stored, config.model.network, origin)
    if factory.checksum == stored.checksum:
        return spec.with_factory(factory)
    change = f"{factory.file} has changed since {origin} was made"
    on_event(WarningEvent(f"{change}. The weights are loaded into the network as it is now."))
    return with_dry_run_results(_with_new_factory(spec, factory), ignore_event)


def for_fine_tuning(spec: Network, config: Config, on_event: OnEvent) -> Network:
    """Return the external network of `train.init_from` with the config's code and options."""
    assert config.train.init_from is not None
    spec = with_config_network(spec, config, config.train.init_from, on_event)
    assert spec.external is not None
    factory = spec.external.factory
    return _with_new_factory(spec, factory.replace(options=factory.options | config.model.options))


def _with_new_factory(spec: Network, factory: Factory) -> Network:
    """Replace the factory, and forget which weights the old one left unused."""
    assert spec.external is not None
    return spec.replace(external=spec.external.replace(factory=factory, unused=()))


def refuse_unresumable(spec: Network, stored: Network, weights: Weights, run: Run) -> None:
    """Refuse to resume if the network's trainable weights no longer match the checkpoint's.

    Call this before replacing the run's copy of the code, which may be the last that matches.
    """
    now, before = spec.external, stored.external
    if not now or not before:
        return
    shapes = {name: weight.shape for name, weight in seeded_network(spec, 0).state_dict().items()}
    is_same = shapes == {name: weight.shape for name, weight in weights.items()}
    if not is_same or (now.frozen, now.unused) != (before.frozen, before.unused):
        raise InputError(
            f"{now.factory.name} now has other weights to train than {run.checkpoint} holds. To "
            f"resume, restore its code from the copy in {run.folder}. For a new experiment, give "
            "it another name with name=NAME."
        )
