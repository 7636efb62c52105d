"""The benchmark's command line. The tables go to standard output and progress to standard error."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib import metadata
from itertools import product

import llvmlite.binding as llvm

from bench.arguments import add_json_option, add_timing_options, check_names
from bench.comparison import compare
from bench.flops import count_flops
from bench.fma_peak import measure_fma_peak
from bench.int8 import compare_int8
from bench.models import BENCHMARKED, MODELS
from bench.narrow import TABLES, Row, Table
from bench.report import Report, format_report
from bench.runtimes import LOADERS, BenchError, Setup, check_installation


def main() -> int:
    options = _parse_arguments()
    try:
        check_installation()
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    names = [] if options.table else options.names or list(BENCHMARKED)
    report = _run(names, options.threads, options.rounds, options.target)
    if report.comparisons or report.int8:
        print(format_report(report), flush=True)
    runs_all = not options.names and options.target == "cpu"
    tables = {}
    for name in options.table or (TABLES if runs_all else ()):
        tables[name] = _run_table(TABLES[name], options, report.failures)
    if options.json:
        options.json.write_text(json.dumps(asdict(report) | tables, indent=2) + "\n")
    for failure in report.failures:
        print(f"error: {failure}", file=sys.stderr)
    return 1 if report.failures else 0


def _run(names: list[str], thread_counts: list[int], rounds: int, target: str) -> Report:
    peaks = dict.fromkeys(thread_counts, 0.0)
    comparisons, int8, failures = [], [], []
    for name in names:
        model = MODELS[name]
        flops = None if model.original else count_flops(model)
        for threads in thread_counts:
            print(label := _label(name, threads), file=sys.stderr)
            # Sampled all through the run, since a shared machine can be slow for seconds on end.
            peaks[threads] = max(peaks[threads], measure_fma_peak(threads))
            try:
                if flops is None:
                    int8.append(compare_int8(Setup(model, threads, target), rounds))
                else:
                    comparisons.append(compare(Setup(model, threads, target), rounds, flops))
            except BenchError as error:
                failures.append(f"{label}: {error}")
    versions = {package: metadata.version(package) for package in LOADERS}
    cpu = llvm.get_host_cpu_name()
    return Report(cpu, target, versions, rounds, peaks, comparisons, int8, failures)


def _run_table(table: Table, options: argparse.Namespace, failures: list[str]) -> list[Row]:
    rows: list[Row] = []
    for name, threads in product(options.names or table.models, options.threads):
        print(label := _label(name, threads), file=sys.stderr)
        try:
            rows += table.measure(Setup(MODELS[name].with_open_shapes(), threads), options.rounds)
        except BenchError as error:
            failures.append(f"{label}: {error}")
    if rows:
        print("", table.format(rows), sep="\n", flush=True)
    return rows


def _label(name: str, threads: int) -> str:
    return f"{name} on {threads} thread{'s' if threads > 1 else ''}"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Time nnopt beside onnxruntime and OpenVINO. Exits with 1 if outputs differ.",
    )
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(MODELS)} (default: the usual set)"
    )
    parser.add_argument(
        "--table", action="append", choices=TABLES, help="run only this table of narrow types"
    )
    add_timing_options(parser)
    parser.add_argument("--target", default="cpu", help="nnopt's target; the peers stay on the CPU")
    add_json_option(parser)
    options = parser.parse_args()
    check_names(parser, options.names, MODELS, "model")
    if options.table and options.target != "cpu":
        parser.error("--table runs on this processor, so it takes no --target")
    for table in {"published", "sample-free"}.intersection(options.table or ()):
        check_names(parser, options.names, TABLES[table].models, f"{table} model")
    return options


if __name__ == "__main__":
    sys.exit(main())
