"""Training imports a user's network only by the name that their config gives."""

from contextlib import suppress
from pathlib import Path

from segtrain.config import Config
from segtrain.config.factories import is_reference
from segtrain.errors import InputError
from segtrain.events import OnEvent, WarningEvent, ignore_event
from segtrain.model.factories import file_checksum, load_factory
from segtrain.model.trust import find_code, untrusted
from segtrain.plan import Factory, Network
from segtrain.planning.transfer import read_source


def with_trusted_network(config: Config, trust_code: bool) -> Config:
    """The config, naming the network of `train.init_from` if that is a user's and is trusted."""
    source = None
    if "network" not in config.model.model_fields_set:
        with suppress(InputError):  # A run that resumes has no need of its source.
            source = read_source(config, ignore_event)
    if source is None or (factory := source.plan.network.own_factory) is None:
        return config
    source.refuse_untrusted(trust_code)
    reference = find_code(factory, source.path, ignore_event).reference
    model = config.model.model_copy(update={"network": reference})
    return config.model_copy(update={"model": model})


def import_own_code(config: Config) -> None:
    """A mistyped name is refused before any scan is read."""
    for reference in filter(is_reference, (config.model.network, config.loss.type)):
        load_factory(Factory(reference=reference))


def with_configs_code(spec: Network, config: Config, origin: Path, on_event: OnEvent) -> Network:
    """The network that `origin` holds, built from the file that the config names."""
    if (stored := spec.own_factory) is None:
        return spec
    factory = stored.replace(reference=config.model.network)
    if factory.name != stored.name:
        raise untrusted(stored, origin)
    factory = factory.replace(checksum=file_checksum(factory))
    if factory.checksum != stored.checksum:
        found = f"{factory.file} has changed since {origin} was made"
        on_event(WarningEvent(f"{found}. The weights go into the network as it is now."))
    return spec.with_factory(factory)
