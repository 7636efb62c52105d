"""Run a model, and measure each of its kernels."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from nnopt.cli.choices import add_inputs, add_model, chosen_options, chosen_source, is_as_built
from nnopt.cli.preparing import compile_for_inputs
from nnopt.reports.profiling import SORT_KEYS, Ranking, report_on
from nnopt.reports.subjects import title_of
from nnopt.reports.tables import profile_text


def grammar(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    add = parser.add_argument
    add("--dynamic", action="store_true", help="do not compile for the shapes of the inputs")
    add("--sort", choices=SORT_KEYS, help="default: the order of the run, or time with --top")
    add("--top", type=int, metavar="N", help="list only the first N kernels")
    add("--json", action="store_true", help="print one JSON object")
    add("--trace", type=Path, metavar="FILE", help="also write a trace that Perfetto opens")
    add("--html", type=Path, metavar="FILE", help="also write an interactive page")


def main(arguments: Namespace) -> None:
    options, ranking = chosen_options(arguments), Ranking.checked(arguments.sort, arguments.top)
    if not is_as_built(arguments):
        options = replace(options, timed=True)
    model, inputs, _ = compile_for_inputs(arguments, options, fixes_sizes=not arguments.dynamic)
    title = title_of(chosen_source(arguments))
    report = report_on(model, inputs, title, options, ranking, arguments.trace, arguments.html)
    print(json.dumps(report) if arguments.json else profile_text(report))
