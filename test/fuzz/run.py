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
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import mutations
import search
from differential import GraphTrial
from dynamic_layers import DynamicTrial
from hard_images import ImageTrial
from quantized_graphs import QuantizedTrial
from scaled_products import ScaledTrial

import nnopt.importers.onnx  # noqa: F401  (Loaded once here, and not by every new worker.)

BATCH = 100
PROGRESS = 1000


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--graphs", type=int, default=0, help="how many random graphs to compare")
    add("--tensorflow", type=int, default=0, help="how many random TensorFlow graphs to compare")
    add("--quantized", type=int, default=0, help="how many quantized graphs, with no tolerance")
    add("--dynamic", type=int, default=0, help="how many models quantized with no samples")
    add("--images", type=int, default=0, help="how many large convolutions of hard images")
    add("--int16", type=int, default=0, help="how many layers in int16, on hard inputs")
    add("--mutations", type=int, default=0, help="how many damaged files to try")
    add("--gpu", metavar="TARGET", help="compile the graphs for opencl or cuda")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1)
    add("--steps", type=int, default=4, help="the most steps, of one or a few nodes, in a graph")
    add("--every-level", action="store_true", help="build each graph five ways and not one")
    add("--shrink", type=float, default=30, metavar="SECONDS", help="for each failure")
    add("--out", type=Path, default=Path("build/fuzz"), help="where failures are written")
    add("--replay", type=Path, nargs="+", default=[], metavar="FOLDER")
    options = parser.parse_args()
    counts = (options.graphs, options.quantized, options.tensorflow, options.mutations)
    if not (any(counts) or options.images or options.int16 or options.dynamic or options.replay):
        parser.error(
            "give --graphs, --quantized, --dynamic, --images, --int16, --tensorflow, --mutations "
            "or --replay"
        )
    return options


def graph_job(options, numbers, trial=GraphTrial, **source):
    settings = {"max_steps": options.steps, "every_level": options.every_level, "gpu": options.gpu}
    make = partial(trial.random, **settings, **source)
    return search.try_and_shrink(make, (f"{options.seed}/{n}" for n in numbers), options.shrink)


def tensorflow_job(options, numbers):
    import tensorflow_graphs  # TensorFlow is optional, and slow to load.

    return graph_job(options, numbers, random_case=tensorflow_graphs.random_case)


def mutation_job(options, numbers):
    return search.try_each(mutations.random_trial(options.seed, n) for n in numbers)


def share_out(job, total, options):
    batches = [range(total)[start : start + BATCH] for start in range(0, total, BATCH)]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(partial(job, options), batches)


def report(title, parts, out):
    """Print findings as they come, and tell whether all was well."""
    start, cpu_start = time.monotonic(), sum(os.times()[:4])
    findings = search.Findings()
    for part in parts:
        findings.add(part)
        for failure, trial in part.failures:
            print(f"FAILED {search.write_out(failure, trial, out)}: {failure.kind}")
            print(f"    {failure.summary}")
        if findings.tried % PROGRESS == 0:
            print(f"{title}: {findings.tried} so far")
    elapsed, cpu = time.monotonic() - start, sum(os.times()[:4]) - cpu_start
    print(
        f"{title}: {findings.passed} passed, {len(findings.failures)} failed "
        f"in {elapsed:.0f} s, {cpu / findings.tried:.3f} s of CPU each"
    )
    for name, count in sorted(findings.counts.items()):
        print(f"{count:8} {name}")
    return not findings.failures


def main():
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    warnings.filterwarnings("error", "internal error")
    tasks = {}
    if options.replay:
        tasks["replays"] = map(search.replay, options.replay)
    if options.graphs:
        tasks["graphs"] = share_out(graph_job, options.graphs, options)
    if options.quantized:
        job = partial(graph_job, trial=QuantizedTrial)
        tasks["quantized"] = share_out(job, options.quantized, options)
    if options.dynamic:
        job = partial(graph_job, trial=DynamicTrial)
        tasks["dynamic"] = share_out(job, options.dynamic, options)
    if options.images:
        tasks["images"] = share_out(partial(graph_job, trial=ImageTrial), options.images, options)
    if options.int16:
        tasks["int16"] = share_out(partial(graph_job, trial=ScaledTrial), options.int16, options)
    if options.tensorflow:
        tasks["tensorflow"] = share_out(tensorflow_job, options.tensorflow, options)
    if options.mutations:
        tasks["mutations"] = share_out(mutation_job, options.mutations, options)
    verdicts = [report(title, parts, options.out) for title, parts in tasks.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
