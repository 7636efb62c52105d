"""The command line's grammar."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

STAGES = ("nn", "loop", "llvm", "llvm-ir", "asm")

_MODEL = (
    "an .onnx, .mlir, .pb, .pbtxt, .keras or .h5 file, a SavedModel folder, "
    "or - for MLIR on standard input"
)
_OVERVIEW = """\
other commands (each has its own --help):
  nnopt run MODEL      compile a model and run it once
  nnopt bench MODEL    compile a model and time it
  nnopt passes         list the passes, or those of one level
"""


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    commands = {"run": _run, "bench": _bench, "passes": _passes}
    if argv and argv[0] in commands:
        return commands[argv[0]]().parse_args(argv[1:])
    parser = _transform()
    arguments, extra = parser.parse_known_args(argv)
    if extra and arguments.model in commands:
        parser.error(f"the command comes first, as in: nnopt {arguments.model} MODEL -O2")
    if extra and not extra[0].startswith("-") and not os.path.exists(arguments.model):
        parser.error(f"unknown command '{arguments.model}'; the commands are {', '.join(commands)}")
    return parser.parse_args(argv)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *ignored: object, **too: object) -> None:
        from importlib.metadata import version  # Slow to load.

        print(f"nnopt {version('nnopt')}")
        parser.exit()


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nnopt" if command == "transform" else f"nnopt {command}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(command=command)
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser


def _with_model(parser: argparse.ArgumentParser, level: int) -> argparse.ArgumentParser:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("-O", dest="level", type=int, metavar="N", help=f"level 0 to 3 (default {level})")
    choice("-p", "--passes", metavar="PASS,PASS", action="append", help="run these passes instead")
    parser.set_defaults(default_level=level)
    add("--target", default="cpu", help="cpu (this machine), x86-64-v3, x86-64-v4 or aarch64")
    add("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add("--tune", type=float, default=0, metavar="SECONDS", help="search for faster schedules")
    add("--shape", type=_shapes, action="extend", metavar="INPUT=1x3x224x224", help="fix a shape")
    add("--dim", type=_dims, action="extend", metavar="NAME=SIZE", help="fix a named dimension")
    add("--outputs", type=lambda text: text.split(","), metavar="A,B", help="compute these tensors")
    add("--signature", metavar="NAME", help="of a SavedModel (default: serving_default)")
    return parser


def _with_inputs(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "-i", "--inputs", type=Path, metavar="FILE.npz", help="default: seeded data"
    )
    return parser


def _transform() -> argparse.ArgumentParser:
    parser = _with_model(_parser("transform", "Import a model, run passes and print the IR."), 0)
    parser.epilog = _OVERVIEW
    parser.add_argument("--emit", choices=STAGES, help="lower the model to this stage")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="weights go beside it")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version")
    return parser


def _run() -> argparse.ArgumentParser:
    parser = _with_inputs(_with_model(_parser("run", "Compile a model and run it once."), 3))
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npz", help="save the outputs")
    return parser


def _bench() -> argparse.ArgumentParser:
    parser = _with_inputs(_with_model(_parser("bench", "Compile a model and time it."), 3))
    peers = ["onnxruntime", "tensorflow"]
    parser.add_argument("--against", choices=peers, help="time this runtime beside it")
    return parser


def _passes() -> argparse.ArgumentParser:
    parser = _parser("passes", "List every pass, or the passes of one level in order.")
    parser.add_argument("-O", dest="level", type=int, metavar="N", help="level 0 to 3")
    return parser


def _assignments(text: str, value: str, example: str) -> list[tuple[str, str]]:
    """`name=value`, several of them if commas come between."""
    one = rf"(.+?)=({value})(?:,(?!\d+(?:[,x]|$))|$)"
    if not re.fullmatch(rf"(?:{one})+", text):
        raise argparse.ArgumentTypeError(f"expected the form {example}, not '{text}'")
    return [(match[1], match[2]) for match in re.finditer(one, text)]


def _shapes(text: str) -> list[tuple[str, tuple[int, ...]]]:
    pairs = _assignments(text, r"(?:\d+(?:[x,]\d+)*)?", "input=1x3x224x224")
    return [(name, tuple(map(int, re.findall(r"\d+", sizes)))) for name, sizes in pairs]


def _dims(text: str) -> list[tuple[str, int]]:
    return [(name, int(size)) for name, size in _assignments(text, r"\d+", "batch=1")]
