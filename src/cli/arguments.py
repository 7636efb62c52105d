"""Finds the command among the arguments. Only that command's module is loaded."""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Sequence

import nnopt

COMMANDS = {
    "run": "compile a model and run it once",
    "bench": "compile a model and time it",
    "inspect": "show the kernels that a model compiles to",
    "profile": "time each kernel",
    "verify": "compare with a reference, and find where a difference starts",
    "quantize": "quantize a model to int8 or int4",
    "build": "write a compiled model, or a C library",
    "generate": "continue a text with a language model",
    "passes": "list the passes, or those of one level",
}

_IN_PLACE_OF_MLIR_OPTIONS = {
    "pass-pipeline": "-p PASS,PASS, with no nesting",
    "canonicalize": "-p canonicalize",
    "cse": "-p canonicalize",
    "mlir-timing": "--time-passes",
    "mlir-print-ir-after": "--print-ir-after PASS",
    "mlir-print-ir-after-all": "--print-ir-after-all",
    "mlir-print-debuginfo": "no option, as locations are always printed",
    "load-pass-plugin": "--plugin FILE.py",
    "load-dialect-plugin": "--plugin FILE.py",
}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    if argv and argv[0] in COMMANDS:
        return _parser(argv[0], f"nnopt {argv[0]}").parse_args(argv[1:])
    parser = _parser("transform", "nnopt")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version")
    parser.epilog = "other commands (each has its own --help):\n" + "".join(
        f"  nnopt {name:<10}{summary}\n" for name, summary in COMMANDS.items()
    )
    # This comes before parsing, which would take -pass-pipeline for -p and its value.
    for option in (word.partition("=")[0] for word in argv if word.startswith("-")):
        if ours := _IN_PLACE_OF_MLIR_OPTIONS.get(option.lstrip("-")):
            parser.exit(2, f"error: in place of {option}, use {ours}\n")
    arguments, extra = parser.parse_known_args(argv)
    if extra and arguments.model in COMMANDS:
        parser.error(f"the command comes first, as in: nnopt {arguments.model} MODEL -O2")
    if extra and not extra[0].startswith("-") and not os.path.exists(arguments.model):
        parser.error(f"unknown command '{arguments.model}'; the commands are {', '.join(COMMANDS)}")
    return parser.parse_args(argv)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *ignored: object, **too: object) -> None:
        print(f"nnopt {nnopt.__version__}")
        parser.exit()


def _parser(command: str, program: str) -> argparse.ArgumentParser:
    module = importlib.import_module(f"nnopt.cli.commands.{command}")
    parser = argparse.ArgumentParser(
        prog=program,
        description=(module.__doc__ or "").partition("\n")[0],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(main=module.main)
    module.grammar(parser)
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser
