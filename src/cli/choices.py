"""The options that commands share: their definitions, and their conversion to `Options`."""

from __future__ import annotations

import argparse
import re
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from nnopt.abi import StateRequest
from nnopt.abi.quantization import ROUNDINGS
from nnopt.artifacts.artifact import Build, read_build
from nnopt.cli.watching import add_watching
from nnopt.errors import UsageError
from nnopt.machine import HIGH, HIGHEST, PRECISIONS
from nnopt.options import HIGHEST_LEVEL, Fixed, Options, choose_level
from nnopt.reports.terminal import fitted
from nnopt.sources.resolved import ResolvedSource, resolve
from nnopt.targets.target import TARGET_NAMES

_MODEL = (
    "an .onnx, .mlir, .nnx, .tflite, .pt2, .gguf, .pb, .pbtxt, .keras or .h5 file, "
    "a SavedModel folder, or - for MLIR on standard input"
)


def note(text: str) -> None:
    """Results go to standard output, and notes to standard error."""
    tell(f"note: {text}", sys.stderr)


def tell(text: str, file: TextIO) -> None:
    """Wraps the text only for a terminal, so that scripts can read it line by line."""
    print(fitted(text.splitlines()) if file.isatty() else text, file=file)


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="high allows float32 products as coarse as TF32's (default: highest)",
    )


def add_model(parser: ArgumentParser, level: int = 3) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("-O", dest="level", type=int, metavar="N", help=f"level 0 to 3 (default {level})")
    choice("-p", "--passes", metavar="PASS,PASS", action="append", help="run these passes instead")
    parser.set_defaults(default_level=level)
    add("--target", help=f"{', '.join(TARGET_NAMES)} (default: cpu, this machine)")
    add_precision(parser)
    add(
        "--rounding",
        choices=ROUNDINGS,
        help="whose integer results a .tflite model gives (default: litert)",
    )
    add("--threads", type=int, metavar="N", help="default: the usable cores, or 1 on a board")
    add("--memory", metavar="l1=64K,l2=512K", help="tile each kernel for small memories")
    add("--tune", type=float, default=0, metavar="SECONDS", help="search for faster schedules")
    add("--shape", type=_shapes, action="extend", metavar="INPUT=1x3x224x224", help="fix a shape")
    add("--dim", type=_dims, action="extend", metavar="NAME=SIZE", help="fix a named dimension")
    add(
        "--typical",
        type=_dims,
        action="extend",
        metavar="NAME=SIZE",
        help="the usual size of a dynamic dimension: a hint, never a limit",
    )
    add("--outputs", type=lambda text: text.split(","), metavar="A,B", help="compute these tensors")
    add("--signature", metavar="NAME", help="of a SavedModel or .tflite; a function of an .mlir")
    add(
        "--state",
        type=_state,
        action="append",
        metavar="auto|OUTPUT=INPUT",
        help="feed outputs back as inputs in the next call",
    )
    add(
        "--schedule",
        type=_schedule,
        action="append",
        metavar="KERNEL=STEPS",
        help="override the schedule of a source node's kernel, or of a kernel by name",
    )
    add_plugins(parser)
    add_watching(parser)


def add_plugins(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py",
        help="add passes, ops and targets",
    )


def add_inputs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--inputs", type=Path, metavar="FILE.npz", help="default: seeded data"
    )


def chosen_source(arguments: Namespace) -> ResolvedSource:
    """Resolve the model when it is first needed, and keep it among the arguments."""
    if "source" not in arguments:
        arguments.source = resolve(arguments.model, arguments.threads)
    source: ResolvedSource = arguments.source
    return source


def chosen_level(arguments: Namespace) -> int:
    level = arguments.default_level if arguments.level is None else arguments.level
    if level > HIGHEST_LEVEL:
        note(f"-O{level} works as -O{HIGHEST_LEVEL}, the highest level")
    return choose_level(level)


def chosen_fixed(arguments: Namespace) -> Fixed:
    shapes, dims = dict(arguments.shape or ()), dict(arguments.dim or ())
    requests = arguments.state or []
    pairs = {new: old for given in requests if given != "auto" for new, old in given.items()}
    if pairs and "auto" in requests:
        raise UsageError("--state takes either auto or pairs of names, not both")
    state = "auto" if "auto" in requests else pairs
    typical = dict(arguments.typical or ())
    return Fixed.checked(
        shapes, dims, arguments.outputs, arguments.signature, state, typical, arguments.rounding
    )


def chosen_options(arguments: Namespace) -> Options:
    """Returns the options given. An artifact keeps its own for those that were not."""
    level, fixed = chosen_level(arguments), chosen_fixed(arguments)
    build = read_build(arguments.model) if chosen_source(arguments).is_artifact else None
    named = arguments.target
    target = named if named is not None else build.built_for() if build else "cpu"
    schedules = dict(arguments.schedule or ())
    precision = _chosen_precision(arguments, build)
    options = Options.checked(
        level,
        arguments.passes,
        target,
        arguments.threads,
        fixed,
        arguments.tune,
        schedules,
        precision,
    )
    options = replace(options, observers=tuple(arguments.observers))
    is_changed = arguments.passes or arguments.level is not None
    if (
        build is None
        or named not in (None, build.target)
        or is_changed
        or precision != build.precision
    ):
        return options.within(arguments.memory)
    built = build.options(named)
    if arguments.threads is not None:
        built = replace(built, target=options.target)
    schedules = {**built.schedules, **schedules}
    return replace(
        options, passes=built.passes, target=built.target, tuned=built.tuned, schedules=schedules
    ).within(arguments.memory)


def _chosen_precision(arguments: Namespace, build: Build | None) -> str:
    if build and (arguments.precision, build.precision) == (HIGHEST, HIGH):
        raise UsageError(
            f"the model was built with precision {HIGH}; build it again from its source"
        )
    return str(arguments.precision or (build.precision if build else HIGHEST))


def is_as_built(arguments: Namespace) -> bool:
    """Whether the model is an artifact, and no option asks for other code than it holds."""
    chosen = (arguments.level, arguments.passes, arguments.target, arguments.tune or None)
    unchanged = all(x is None for x in chosen) and not (arguments.schedule or arguments.observers)
    if not unchanged or arguments.memory is not None or not chosen_source(arguments).is_artifact:
        return False
    build = read_build(arguments.model)
    is_fixed_alike = build.still_to_fix(chosen_fixed(arguments)) == Fixed.checked()
    return is_fixed_alike and _chosen_precision(arguments, build) == build.precision


def _assignments(text: str, value: str, example: str) -> list[tuple[str, str]]:
    """Parses `name=value` pairs that commas separate."""
    one = rf"(.+?)=({value})(?:,(?!\d+(?:[,x]|$))|$)"
    if not re.fullmatch(rf"(?:{one})+", text):
        raise argparse.ArgumentTypeError(f"expected the form {example}, not '{text}'")
    return [(match[1], match[2]) for match in re.finditer(one, text)]


def _shapes(text: str) -> list[tuple[str, tuple[int, ...]]]:
    pairs = _assignments(text, r"(?:\d+(?:[x,]\d+)*)?", "input=1x3x224x224")
    return [(name, tuple(map(int, re.findall(r"\d+", sizes)))) for name, sizes in pairs]


def _schedule(text: str) -> tuple[str, str]:
    name, _, steps = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected the form 'conv1=parallel(h)', not '{text}'")
    return name, steps


def _state(text: str) -> StateRequest:
    return text if text == "auto" else dict(_assignments(text, "[^,=]+", "auto or h_out=h_in"))


def _dims(text: str) -> list[tuple[str, int]]:
    return [(name, int(size)) for name, size in _assignments(text, r"\d+", "batch=1")]
