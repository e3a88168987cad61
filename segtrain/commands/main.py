"""The entry point, and the one place where a failure becomes a message and an exit status."""

import errno
import io
import signal
import sys
import traceback
from typing import Any, NoReturn, TextIO

from segtrain.commands.cli import app
from segtrain.commands.display import print_message
from segtrain.errors import Interrupted, SegtrainError
from segtrain.signals import Signalled, ending_signals, raise_signalled


def main() -> NoReturn:
    for number in ending_signals():
        signal.signal(number, raise_signalled)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows is not UTF-8, and a class name may use any alphabet.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdout = _tolerate_closed_reader(sys.stdout)
    sys.stderr = _tolerate_closed_reader(sys.stderr)
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. `--debug` is accepted in any position."""
    try:
        app([argument for argument in arguments if argument != "--debug"], prog_name="segtrain")
    except SystemExit as exit:
        return int(exit.code or 0)
    except Signalled as signalled:
        message = "no file was left half-written. Run the command again to continue."
        print_message(message, "interrupted: ", "bold yellow")
        return 128 + int(signalled.args[0])
    except (SegtrainError, OSError, MemoryError) as error:
        if "--debug" in arguments:
            traceback.print_exc()
        label = "interrupted: " if isinstance(error, Interrupted) else "error: "
        print_message(str(error) or "this machine is out of memory.", label, "bold red")
        return error.exit_status if isinstance(error, SegtrainError) else 1
    return 0


class _TolerantOutput(io.FileIO):
    """Discards output once its reader, such as `head` or a terminal, has closed."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Losing results on stdout to a full disk is an error. Losing progress on stderr is not.
            if self.fileno() == 1 and error.errno not in (errno.EPIPE, errno.EIO, errno.EINVAL):
                raise
            return len(data)


def _tolerate_closed_reader(stream: TextIO) -> TextIO:
    """Wrap a standard stream so that a closed pipe or terminal does not stop the work."""
    if not stream:  # The process was started without it.
        return stream
    raw = getattr(stream.buffer, "raw", stream.buffer)
    if not isinstance(raw, io.FileIO):  # The Windows console is not a file.
        return stream
    buffer = io.BufferedWriter(_TolerantOutput(raw.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)
