"""Show the kernels that a model compiles to, and what became of each of its nodes."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from nnopt.cli.choices import add_model, chosen_options, chosen_source, is_as_built
from nnopt.cli.preparing import compile_for_inputs
from nnopt.reports.inspection import report_on, with_build
from nnopt.reports.subjects import manifest_of, title_of
from nnopt.reports.tables import inspection_text, node_text


def grammar(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("-i", "--inputs", type=Path, metavar="FILE.npz", help="compile for these inputs")
    add("--node", metavar="NAME", help="tell only what became of this source node")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", type=Path, metavar="FILE", help="also write an interactive page")


def main(arguments: Namespace) -> None:
    manifest, listings = None, arguments.html is not None
    if arguments.inputs is None:
        options = None if is_as_built(arguments) else chosen_options(arguments)
        manifest = manifest_of(chosen_source(arguments), options, listings)
    if manifest is None:
        options = replace(chosen_options(arguments), timed=listings)
        model, inputs, _ = compile_for_inputs(arguments, options)
        model.run(inputs)  # A model whose structure depends on its inputs compiles only now.
        manifest = model.manifest
    report = report_on(manifest, title_of(chosen_source(arguments)), arguments.node, arguments.html)
    report = with_build(report, chosen_source(arguments)) if is_as_built(arguments) else report
    as_text = inspection_text if arguments.node is None else node_text
    print(json.dumps(report) if arguments.json else as_text(report))
