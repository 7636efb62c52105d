"""Test nnopt on random graphs and on damaged files, with guard pages around every buffer.

    python test/fuzz/run.py --graphs 10000 --mutations 5000 --seed 1 --jobs 2

The seed alone decides the trials, whatever the number of jobs. Each failure is written to a folder
of its own, with the model and its inputs, and `--replay FOLDER` tries it again.
"""

import os

# The jobs use the cores, and a process that has threads cannot safely fork.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Every trial compiles for itself, into guarded memory.
os.environ["NNOPT_CACHE_SIZE"] = "0"

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import mutations
import search
from differential import GraphTrial

import nnopt.importers.onnx  # noqa: F401  (Loaded once here, and not by every new worker.)

BATCH = 100
PROGRESS = 1000


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--graphs", type=int, default=0, help="how many random graphs to compare")
    add("--mutations", type=int, default=0, help="how many damaged files to try")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1)
    add("--steps", type=int, default=4, help="the most steps, of one or a few nodes, in a graph")
    add("--every-level", action="store_true", help="build each graph five ways and not one")
    add("--shrink", type=float, default=30, metavar="SECONDS", help="for each failure")
    add("--out", type=Path, default=Path("build/fuzz"), help="where failures are written")
    add("--replay", type=Path, nargs="+", default=[], metavar="FOLDER")
    options = parser.parse_args()
    if not (options.graphs or options.mutations or options.replay):
        parser.error("give --graphs, --mutations or --replay")
    return options


def graph_job(options, numbers):
    make = partial(GraphTrial.random, max_steps=options.steps, every_level=options.every_level)
    return search.try_and_shrink(make, (f"{options.seed}/{n}" for n in numbers), options.shrink)


def mutation_job(options, numbers):
    return search.try_each(mutations.random_trial(options.seed, n) for n in numbers)


def share_out(job, total, options):
    batches = [range(total)[start : start + BATCH] for start in range(0, total, BATCH)]
    findings = search.Findings()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for part in pool.map(partial(job, options), batches):
            findings.add(part)
            if findings.tried % PROGRESS == 0 and findings.tried < total:
                print(f"{findings.tried} tried, {len(findings.failures)} failed", flush=True)
    return findings


def report(title, find, out):
    """Print what `find` finds, and tell whether all was well."""
    start, cpu_start = time.monotonic(), sum(os.times()[:4])
    findings = find()
    elapsed, cpu = time.monotonic() - start, sum(os.times()[:4]) - cpu_start
    for failure, trial in findings.failures:
        print(f"FAILED {search.write_out(failure, trial, out)}: {failure.kind}")
        print(f"    {failure.detail.strip().rpartition(chr(10))[2][:200]}")
    print(
        f"{title}: {findings.passed} passed, {len(findings.failures)} failed "
        f"in {elapsed:.0f} s, {cpu / findings.tried:.3f} s of CPU each"
    )
    for name, count in sorted(findings.counts.items()):
        print(f"{count:8} {name}", flush=True)
    return not findings.failures


def main():
    options = parse_arguments()
    tasks = {str(folder): partial(search.replay, folder) for folder in options.replay}
    if options.graphs:
        tasks["graphs"] = partial(share_out, graph_job, options.graphs, options)
    if options.mutations:
        tasks["mutations"] = partial(share_out, mutation_job, options.mutations, options)
    verdicts = [report(title, find, options.out) for title, find in tasks.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
