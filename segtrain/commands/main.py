"""The entry point, and the one place where a failure becomes a message and an exit status."""

import errno
import io
import signal
import sys
import traceback
from typing import Any, NoReturn, TextIO

from segtrain.commands.cli import app
from segtrain.commands.display import say
from segtrain.errors import Interrupted, SegtrainError
from segtrain.signals import Signalled, ending_signals, raise_signalled


class _Output(io.FileIO):
    """A reader that has gone, such as `head` or a closed terminal, must not end the work."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Results on stdout must not be lost to a full disk unsaid. Progress on stderr may be.
            if self.fileno() == 1 and error.errno not in (errno.EPIPE, errno.EIO, errno.EINVAL):
                raise
            return len(data)


def _forgiving(stream: TextIO) -> TextIO:
    if not isinstance(raw := getattr(stream.buffer, "raw", stream.buffer), io.FileIO):
        return stream  # Windows' console
    buffer = io.BufferedWriter(_Output(raw.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)


def main() -> NoReturn:
    for number in ending_signals():
        signal.signal(number, raise_signalled)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows is not UTF-8, and a class's name may be in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdout, sys.stderr = (stream and _forgiving(stream) for stream in (sys.stdout, sys.stderr))
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. `--debug` may stand anywhere."""
    try:
        app([argument for argument in arguments if argument != "--debug"], prog_name="segtrain")
    except SystemExit as exit:
        return int(exit.code or 0)
    except Signalled as signalled:
        say("interrupted: ", "bold yellow", "nothing is half-written. Run it again to go on.")
        return 128 + int(signalled.args[0])
    except (SegtrainError, OSError, MemoryError) as error:
        if "--debug" in arguments:
            traceback.print_exc()
        label = "interrupted: " if isinstance(error, Interrupted) else "error: "
        say(label, "bold red", str(error) or "this machine is out of memory.")
        return error.exit_status if isinstance(error, SegtrainError) else 1
    return 0
