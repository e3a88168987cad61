"""The ways of taking a step. They change its speed, and its result only by rounding."""

from segtrain.plan import Frozen


class StepPath(Frozen):
    fused: bool = False  # channels-last, with each instance norm and its activation in one kernel
    captured: bool = False  # the whole step is launched as one graph
    compiled: bool = False  # the network and the loss go through torch.compile

    @property
    def parts(self) -> list[str]:
        return [name for name, is_on in self if is_on]

    @property
    def name(self) -> str:
        """A path is named after its last part."""
        return self.parts[-1] if self.parts else "plain"

    def simpler(self) -> "StepPath":
        """This path without its last part."""
        return self.replace(**{self.name: False})

    def __str__(self) -> str:
        return " + ".join(self.parts) or "plain"


PLAIN = StepPath()
