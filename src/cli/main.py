"""The entry point: choosing a command, and turning errors into messages and exit statuses."""

from __future__ import annotations

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from nnopt.cli.arguments import parse_arguments
from nnopt.cli.choices import tell
from nnopt.cli.protection import protecting_inputs
from nnopt.cli.watching import watching
from nnopt.errors import Error, UsageError
from nnopt.support.plugins import load_plugin


def command() -> NoReturn:
    """A process this short gains nothing from collecting cycles, least of all on its way out."""
    gc.disable()
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    status = 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not be valid text.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            for path in getattr(arguments, "plugin", ()):
                load_plugin(path)
            with protecting_inputs(arguments), watching(arguments):
                status = arguments.main(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if arguments.debug:
            raise
        tell(f"error: {_explain(error)}", sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return status


def _show_warning(message: object, *place: object, **more: object) -> None:
    if sys.stderr.isatty():
        sys.stderr.write("\r\x1b[K")  # Erases the progress line.
    if (found := getattr(message, "diagnostic", None)) is not None:  # It is about an op.
        tell(f"{found.severity}: {found}", sys.stderr)
    else:
        tell(f"warning: {' '.join(str(message).split())}", sys.stderr)


def _explain(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    first_line = str(error).partition("\n")[0][:200]
    notes = "".join(f"; {note}" for note in getattr(error, "__notes__", ()))
    return f"internal error, {type(error).__name__}: {first_line}{notes}; --debug shows where"
