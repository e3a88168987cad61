"""Training imports a user's network only by the name that their config gives."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segtrain.config import Config
from segtrain.custom.loading import file_checksum, load_factory, trusted_code, untrusted
from segtrain.custom.references import is_reference
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent, ignore_event
from segtrain.model.building import seeded_network
from segtrain.model.model_file import Weights, read_model_file
from segtrain.plan import Factory, Network
from segtrain.planning.architecture import examined
from segtrain.planning.fine_tuning import read_source
from segtrain.runs.folder import Run


def with_trusted_network(config: Config, trust_code: bool, started: Sequence[Run] = ()) -> Config:
    """The config, naming the network of `train.init_from` if that is a user's and is trusted.

    A run or a fold that has `started` holds the network itself, and no longer needs its source.
    """
    if "network" in config.model.model_fields_set or config.train.init_from is None:
        return config
    checkpoints = [run.checkpoint for run in started if run.checkpoint.exists()]
    source = read_model_file(checkpoints[0]) if checkpoints else None
    with suppress(InputError):  # Planning refuses it, and another machine's rank may lack it.
        source = source or read_source(config, ignore_event)
    factory = source.plan.network.custom_factory if source else None
    if source is None or factory is None:
        return config
    source.refuse_untrusted(trust_code)
    reference = trusted_code(factory, source.path, ignore_event).reference
    model = config.model.model_copy(update={"network": reference})
    return config.model_copy(update={"model": model})


def import_custom_code(config: Config) -> None:
    """A mistyped name is refused before any scan is read."""
    for reference in filter(is_reference, (config.model.network, config.loss.type)):
        load_factory(Factory(reference=reference))


def with_configs_code(spec: Network, config: Config, origin: Path, on_event: OnEvent) -> Network:
    """The network that `origin` holds, built from the file that the config names.

    A file that has changed is tried again: it may have gained dropout, say.
    """
    if spec.external is None or (stored := spec.custom_factory) is None:
        return spec
    factory = stored.replace(reference=config.model.network)
    if factory.name != stored.name:
        raise untrusted(stored, origin)
    factory = factory.replace(checksum=file_checksum(factory))
    if factory.checksum == stored.checksum:
        return spec.with_factory(factory)
    found = f"{factory.file} has changed since {origin} was made"
    on_event(WarningEvent(f"{found}. The weights go into the network as it is now."))
    untried = spec.external.replace(factory=factory, unused=())
    return examined(spec.replace(external=untried), ignore_event)


def refuse_unresumable(spec: Network, stored: Network, weights: Weights, run: Run) -> None:
    """The run's copy of the code is about to be replaced, and may be the last that fits."""
    now, before = spec.external, stored.external
    if not now or not before:
        return
    shapes = {name: own.shape for name, own in seeded_network(spec, 0).state_dict().items()}
    is_same = shapes == {name: own.shape for name, own in weights.items()}
    if not is_same or (now.frozen, now.unused) != (before.frozen, before.unused):
        raise InputError(
            f"{now.factory.name} now has other weights to train than {run.checkpoint} holds. To go "
            f"on, restore its code from the copy in {run.folder}. For a new experiment, give it "
            "another name with name=NAME."
        )
