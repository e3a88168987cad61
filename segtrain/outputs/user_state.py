"""State that must not travel with a shared file, and so is stored in the user's account.

Losing it, as in a new container, loses no work: a result is then more often written under a new
name instead of replacing the old one.
"""

import os
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path

from segtrain.errors import SegtrainError
from segtrain.hashing import digest
from segtrain.outputs.staging import staged


def private_digest(*parts: object) -> str:
    """Return a digest keyed by this account's secret, so others cannot test a guess against it."""
    return digest(_key(_state_folder()), *parts)


def record_input(path: Path, input_digest: str) -> None:
    """Record which input a file was written for, since a viewer drops the tag when it saves."""
    with suppress(OSError):
        record = _record_of(path)
        record.parent.mkdir(parents=True, exist_ok=True)
        with record.open("a", encoding="ascii") as file:
            file.write(f"{digest(path.name)} {input_digest}\n")


def recorded_input(path: Path) -> str | None:
    """Return the digest that `record_input` last recorded for this path, if any."""
    with suppress(OSError, ValueError):
        lines = _record_of(path).read_text("ascii").splitlines()
        return dict(line.split() for line in lines).get(digest(path.name))
    return None


def _record_of(path: Path) -> Path:
    return _state_folder() / "written" / digest(path.parent.resolve())


def _state_folder() -> Path:
    # Unlike Path.home, this does not raise for an account that has no home.
    usual = os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(os.environ.get("XDG_STATE_HOME") or usual, "segtrain")


@cache
def _key(folder: Path) -> str:
    """Return the account's secret key, or a key for this process if none can be stored."""
    path = folder / "key"
    key = secrets.token_hex(16)
    with suppress(OSError, SegtrainError):
        if not path.exists():
            with staged(path) as partial:
                partial.touch(mode=0o600)
                partial.write_text(key, "ascii")
        return path.read_bytes().hex() or key
    return key
