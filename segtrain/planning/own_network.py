"""Training imports a user's network only by the name that their config gives."""

from contextlib import suppress
from pathlib import Path

from segtrain.config import Config
from segtrain.config.factories import is_reference
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent, ignore_event
from segtrain.model.building import seeded_network
from segtrain.model.factories import file_checksum, load_factory
from segtrain.model.modelfile import Weights
from segtrain.model.trust import trusted_code, untrusted
from segtrain.plan import Factory, Network
from segtrain.planning.external import examined
from segtrain.planning.transfer import read_source
from segtrain.runs.folder import Run


def with_trusted_network(config: Config, trust_code: bool) -> Config:
    """The config, naming the network of `train.init_from` if that is a user's and is trusted."""
    source = None
    if "network" not in config.model.model_fields_set:
        with suppress(InputError):  # Planning refuses it, and a run that resumes may do without.
            source = read_source(config, ignore_event)
    if source is None or (factory := source.plan.network.own_factory) is None:
        return config
    source.refuse_untrusted(trust_code)
    reference = trusted_code(factory, source.path, ignore_event).reference
    model = config.model.model_copy(update={"network": reference})
    return config.model_copy(update={"model": model})


def import_own_code(config: Config) -> None:
    """A mistyped name is refused before any scan is read."""
    for reference in filter(is_reference, (config.model.network, config.loss.type)):
        load_factory(Factory(reference=reference))


def with_configs_code(spec: Network, config: Config, origin: Path, on_event: OnEvent) -> Network:
    """The network that `origin` holds, built from the file that the config names.

    A file that has changed is tried again: it may have gained dropout, say.
    """
    if spec.external is None or (stored := spec.own_factory) is None:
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
    """The run's copy of the file is about to be replaced, and may be the last that fits."""
    now, before = spec.external, stored.external
    if not now or not before or now.factory.checksum == before.factory.checksum:
        return
    shapes = {name: own.shape for name, own in seeded_network(spec, 0).state_dict().items()}
    is_same = shapes == {name: own.shape for name, own in weights.items()}
    if not is_same or (now.frozen, now.unused) != (before.frozen, before.unused):
        raise InputError(
            f"{now.factory.name} now has other weights to train than {run.checkpoint} holds. To go "
            f"on, restore the file from its copy in {run.folder}. For a new experiment, give it "
            "another name with name=NAME."
        )
