"""Compile a model and run it once."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nnopt.cli import arrays
from nnopt.cli.choices import add_inputs, add_model, chosen_options
from nnopt.cli.preparing import compile_for_inputs
from nnopt.errors import UsageError
from nnopt.reports.npz import write_arrays
from nnopt.reports.terminal import fitted


def grammar(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npz", help="save the outputs")


def main(arguments: Namespace) -> None:
    if str(arguments.output) == "-":
        raise UsageError("the outputs are an .npz file, so -o needs a file's name")
    model, inputs, _ = compile_for_inputs(arguments, chosen_options(arguments))
    outputs = arrays.flatten(model.run(inputs))
    if arguments.output is not None:
        write_arrays(arguments.output, outputs)
    for name, array in outputs.items():
        print(fitted(arrays.summarize(name, array).splitlines()))
