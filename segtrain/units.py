"""Counts, sizes and durations, as people write them."""

import math
import re

from segtrain.errors import InputError

_AMOUNT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)\s*")
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + ending: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending in ("", "b", "i", "ib")
}
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}
# A bare number this large can only be a count of bytes; a smaller one may be GB or MB.
_LEAST_BARE_BYTES = 2**20


def parse_bytes(text: str) -> int:
    """Read `16GB`, `16 GiB` or `16g`. All mean 16 * 2**30, as GPUs are sold."""
    match = _AMOUNT.fullmatch(text.strip().lower())
    if not match or (match[2] and match[2] not in _BYTES):
        raise InputError(f"{text!r} is not a size. Write it as in 16GB or 512MB.")
    if not match[2] and float(match[1]) < _LEAST_BARE_BYTES:
        raise InputError(f"{text} has no unit. Which unit: {text}GB or {text}MB?")
    size = float(match[1]) * _BYTES.get(match[2], 1)
    if not 1 <= size < math.inf:
        raise InputError(f"{text!r} is no usable size. Give one above zero, such as 16GB.")
    return round(size)


def parse_duration(text: str) -> float:
    """Read `90s`, `10 min` or `1h30m` as seconds."""
    rest = text.strip().lower()
    bare = _AMOUNT.fullmatch(rest)
    if bare and not bare[2]:
        raise InputError(f"{text} has no unit. Which unit: {text}s, {text}m or {text}h?")
    parts = _AMOUNT.findall(rest)
    if not parts or _AMOUNT.sub("", rest) or any(unit not in _SECONDS for _, unit in parts):
        raise InputError(f"{text!r} is not a duration. Write it as in 90s, 10m or 1h30m.")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 < seconds < math.inf:
        raise InputError(f"{text!r} is no usable duration. Give one above zero, such as 10m.")
    return seconds


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format a count with its noun, as in `1 case` or `2 cases`."""
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def format_bytes(n: float) -> str:
    """A size to about three figures, such as `4.79 GB`."""
    for unit in ("B", "KB", "MB", "GB"):
        if abs(n) < 999.5:
            return f"{n:.3g} {unit}"
        n /= 1024
    return f"{n:.4g} TB"


def format_duration(seconds: float) -> str:
    """A duration in its two largest units, such as `1h30m` or `2m5s`."""
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    if round(seconds) < 3600:
        parts = zip(divmod(round(seconds), 60), "ms", strict=True)
    else:
        parts = zip(divmod(round(seconds / 60), 60), "hm", strict=True)
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount)
