"""The options that show the passes at work. All that they print goes to standard error."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager


def add_watching(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("watching the passes (these bypass the cache)").add_argument
    add("--print-ir-after", action="append", metavar="PASS", help="print the IR after this pass")
    add("--print-ir-after-all", action="store_true", help="print the IR after each pass")
    add("--time-passes", action="store_true", help="print the time of each step")
    add("--summarize-passes", action="store_true", help="print what each pass changed")


@contextmanager
def watching(arguments: Namespace) -> Iterator[None]:
    """Puts `observers` among the arguments, and reports once the command is done."""
    arguments.observers = []
    options = ("print_ir_after", "print_ir_after_all", "time_passes", "summarize_passes")
    if not any(vars(arguments).get(option) for option in options):
        yield
        return

    from nnopt.passes.instrumentation import IrPrinter, PassLog
    from nnopt.passes.registry import find_pass

    given = (name for text in arguments.print_ir_after or () for name in text.split(","))
    names = [find_pass(name).name for name in given]
    generic = getattr(arguments, "mlir_print_op_generic", False)
    printer = IrPrinter(sys.stderr, None if arguments.print_ir_after_all else names, generic)
    log = PassLog()
    if names or arguments.print_ir_after_all:
        arguments.observers.append(printer)
    if arguments.time_passes or arguments.summarize_passes:
        arguments.observers.append(log)
    yield
    sys.stdout.flush()  # Where both streams share a pipe, the report must not cut into a line.
    lines = [
        f"note: the pass '{name}' did not run" for name in names if name not in printer.printed
    ]
    lines += [log.summary()] if arguments.summarize_passes else []
    lines += [log.times()] if arguments.time_passes else []
    print(*(f"{line}\n" for line in lines), sep="", end="", file=sys.stderr)
