"""The half of `nnopt build` that writes a C library."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nnopt.cli import arrays
from nnopt.cli.choices import chosen_options, chosen_source, note
from nnopt.cli.preparing import choose_inputs
from nnopt.errors import UsageError


def add_c_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("with --format c").add_argument
    add("--name", help="of the object and the header, and the prefix of their symbols")
    add("--profile", action="store_true", help="add a program that prints each layer's cost")
    add("--self-test", action="store_true", help="add a program that checks each layer")
    add("-i", "--inputs", type=Path, metavar="FILE.npz", help="for the self-test (default: seeded)")


def refuse_c_options(arguments: Namespace) -> None:
    for option in ("name", "profile", "self_test", "inputs"):
        if getattr(arguments, option):
            raise UsageError(f"--{option.replace('_', '-')} needs --format c")


def write_c_library(arguments: Namespace) -> None:
    from nnopt.compilation.c_library import build_c
    from nnopt.reports.library_sizes import library_sizes

    if arguments.inputs is not None and not arguments.self_test:
        raise UsageError("-i gives the inputs of the self-test, so it needs --self-test")
    given = None if arguments.inputs is None else arrays.read_arrays(arguments.inputs)
    library = build_c(
        chosen_source(arguments),
        arguments.output,
        chosen_options(arguments),
        name=arguments.name,
        profile=arguments.profile,
        self_test=arguments.self_test,
        golden_inputs=lambda specs: choose_inputs(given, specs, arguments),
    )
    for name in library.kept:
        note(f"{library.folder / name} has your changes and was kept; remove it to get a new one")
    print(f"{library.folder}: {', '.join(library.files)}")
    print(*library_sizes(library), sep="\n")
