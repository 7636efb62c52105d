"""Import a model, run passes and print the IR."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from nnopt.cli.choices import add_model

FORMS = ("nn", "loop", "gpu", "llvm", "llvm-ir", "asm", "ptx", "opencl", "onnx", "linalg")

_FLAGS = {
    "mlir-print-op-generic": "print every op in generic form",
    "split-input-file": "treat each part between '// -----' lines as a module of its own",
    "verify-diagnostics": "check the diagnostics against expected-error comments and the like",
    "verify-diagnostics=only-expected": "the same, but allow other diagnostics too",
    "allow-unregistered-dialect": "accept ops, types and attributes of unknown dialects",
}
_ELIDE = "mlir-elide-resource-strings-if-larger"


def grammar(parser: ArgumentParser) -> None:
    add_model(parser, level=0)
    parser.add_argument("--emit", choices=FORMS, help="lower the model to this stage")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="weights go beside it")
    group = parser.add_argument_group("as in mlir-opt")
    for name, text in _FLAGS.items():
        group.add_argument(f"--{name}", f"-{name}", action="store_true", help=text)
    # Listed together, the two spellings would be wider than a terminal.
    for dashes, text in (("--", "leave larger weights out of standard output"), ("-", SUPPRESS)):
        group.add_argument(dashes + _ELIDE, type=int, metavar="BYTES", dest="elide", help=text)


def main(arguments: Namespace) -> None:
    from nnopt.cli.transforming import transform

    transform(arguments)
