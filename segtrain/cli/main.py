"""The entry point, and the one place where a failure becomes a message and an exit status."""

import io
import signal
import sys
import traceback
from typing import NoReturn

from segtrain.cli.app import app
from segtrain.cli.display import say
from segtrain.errors import Interrupted, SegtrainError


class _Signalled(BaseException):
    """Unwinds the work, so that partial files are removed. No handler of failures catches it."""


def _raise_signal(number: int, _frame: object) -> NoReturn:
    raise _Signalled(number)


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _raise_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows is not UTF-8, and a class's name may be in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. `--debug` may stand anywhere."""
    try:
        app([argument for argument in arguments if argument != "--debug"], prog_name="segtrain")
    except SystemExit as exit:
        return int(exit.code or 0)
    except _Signalled as signalled:
        say("interrupted: ", "bold yellow", "nothing is half-written. Run it again to go on.")
        return 128 + int(signalled.args[0])
    except (SegtrainError, OSError, MemoryError) as error:
        if "--debug" in arguments:
            traceback.print_exc()
        label = "interrupted: " if isinstance(error, Interrupted) else "error: "
        say(label, "bold red", str(error) or "this machine is out of memory.")
        return error.exit_status if isinstance(error, SegtrainError) else 1
    return 0
