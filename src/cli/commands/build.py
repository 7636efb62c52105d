"""Compile a model into an .nnx file, or into a library for C programs."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from nnopt.cli.c_options import add_c_options, refuse_c_options, write_c_library
from nnopt.cli.choices import add_model, chosen_options, chosen_source
from nnopt.compilation import build_artifact
from nnopt.targets.boards.target import LibraryTarget
from nnopt.targets.cpu import Cpu


def grammar(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add(
        "-o", "--output", type=Path, required=True, metavar="PATH", help="a file, or for C a folder"
    )
    add("--format", choices=("nnx", "c"), default="nnx", help="default: nnx")
    add_c_options(parser)


def main(arguments: Namespace) -> None:
    if arguments.format == "c":
        write_c_library(arguments)
        return
    refuse_c_options(arguments)
    options = chosen_options(arguments)
    # A CPU's timers are an entry point of their own, so they cost other runs nothing.
    options = replace(options, timed=isinstance(options.target, Cpu))
    build_artifact(chosen_source(arguments), options).save(arguments.output)
    print(f"{arguments.output}: {arguments.output.stat().st_size:,} bytes")
    if isinstance(options.target, LibraryTarget) and arguments.output.suffix != ".nnx":
        print("note: this is an .nnx file; for firmware, build with --format c", file=sys.stderr)
