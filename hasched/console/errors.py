"""How a command ends: errors become one line and an exit code."""

import os
import sys
from collections.abc import Callable

from hasched.client.errors import ClientError
from hasched.model.errors import Invalid
from hasched.model.text import printable

Command = Callable[[list[str]], int]


def guarded(program: str, command: Command, argv: list[str]) -> int:
    """Runs a command, and turns what users can fix into a message and an exit code."""
    _open_closed_streams()
    _buffer_output()
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # A terminal in a narrow locale still gets every row.
    try:
        try:
            return command(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        _drop_output()
        return 141
    except KeyboardInterrupt:
        return 130
    except (Invalid, ClientError) as error:
        _complain(program, str(error))
        return 2 if isinstance(error, Invalid) and not isinstance(error, ClientError) else 1
    except OSError as error:
        _complain(program, f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        _drop_output()
        return 1


def _open_closed_streams() -> None:
    """Each becomes /dev/null, or the connection to the cluster would get its descriptor and be used in its place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # The lowest free one, which is this stream's.
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace", closefd=False))


def _buffer_output() -> None:
    """Under PYTHONUNBUFFERED, Python drops the rest of a write that a signal such as Ctrl-Z has cut short."""
    if (own := sys.__stdout__) is sys.stdout and own and own.write_through:
        by_lines = os.fdopen(own.fileno(), "w", buffering=1, encoding=own.encoding, closefd=False)
        for name in ("stdout", "__stdout__"):
            setattr(sys, name, by_lines)


def _complain(program: str, message: str) -> None:
    print(f"{program}: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _drop_output() -> None:
    """The interpreter flushes at exit, and would report the same failure again."""
    if sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
