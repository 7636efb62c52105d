"""Tree ensembles beside onnxruntime, compiled once and run on batches of several sizes."""

import argparse
import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import nnopt
from bench.arguments import add_timing_options
from bench.comparison import check_outputs
from bench.tree_models import ENSEMBLES
from nnopt.reports.timing import paired_rounds, speed_ratio

BATCHES = (1, 100, 5000)


def as_arrays(results: Iterable) -> dict[str, np.ndarray]:
    """Turn each ZipMap into a matrix."""
    matrices = (
        np.array([[*row.values()] for row in x], np.float32) if isinstance(x, list) else x
        for x in results
    )
    return {f"output {number}": x for number, x in enumerate(matrices)}


def session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options)


def compare(name: str, thread_counts: Iterable[int], rounds: int) -> Iterator[str]:
    path, rows = ENSEMBLES[name].path(name), ENSEMBLES[name].test_rows()
    # On more threads onnxruntime sums in another order, which changes the labels of even votes.
    alone, checked = session(path, 1), {"X": rows[: max(BATCHES)]}
    expected = as_arrays(alone.run(None, checked))
    for threads in thread_counts:
        ours = nnopt.compile(path, threads=threads)
        theirs = alone if threads == 1 else session(path, threads)
        check_outputs("nnopt", as_arrays(ours.run(checked).values()), expected)
        line = f"{name:<21}{threads:>7}"
        for feed in ({"X": rows[:batch]} for batch in BATCHES):
            runs = {"nnopt": partial(ours.run, feed), "peer": partial(theirs.run, None, feed)}
            seconds = paired_rounds(runs, rounds)
            line += f"{1e3 * statistics.median(seconds['nnopt']):>12.3f}"
            line += f"{speed_ratio(*seconds.values()):>7.2f}"
        yield line


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.trees", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ENSEMBLES, default=ENSEMBLES, metavar="NAME")
    add_timing_options(parser)
    arguments = parser.parse_args()
    print("Times are in ms, and speeds are over onnxruntime's.")
    columns = "".join(f"{f'batch {batch}':>12}{'speed':>7}" for batch in BATCHES)
    print(f"{'model':<21}{'threads':>7}{columns}")
    for name in arguments.models:
        for line in compare(name, arguments.threads, arguments.rounds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
