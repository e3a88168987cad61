"""Records each planned setting with its value and the reason for it, for `segtrain plan`."""

from typing import Any, Literal, TypeVar

from segtrain.plan import Decision

T = TypeVar("T")
SET_IN_CONFIG = "set in the config"


class Reasons:
    def __init__(self) -> None:
        self.decisions: list[Decision] = []

    def record(self, setting: str, value: object, reason: str) -> None:
        if isinstance(value, bool):
            value = "yes" if value else "no"
        elif isinstance(value, (tuple, list)):
            value = ", ".join(map(str, value)) or "none"
        self.decisions.append(Decision(setting=setting, value=str(value), reason=reason))

    def choose(self, setting: str, asked: T | Literal["auto"], chosen: T, reason: str) -> T:
        """Record and return the config's value, or the planner's choice in place of `auto`."""
        value: Any = chosen if asked == "auto" else asked
        self.record(setting, value, reason if asked == "auto" else SET_IN_CONFIG)
        return value  # type: ignore[no-any-return]
