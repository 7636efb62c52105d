"""Tree ensembles beside onnxruntime, compiled once and run on batches of several sizes."""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import onnxruntime

import nnopt
from bench.arguments import add_timing_options
from bench.comparison import check_outputs
from bench.tree_models import ENSEMBLES
from nnopt.reports.timing import paired_rounds, speed_ratio

BATCHES = (1, 100, 5000)


def as_arrays(results: list) -> dict[str, np.ndarray]:
    """Turn each ZipMap into a matrix."""
    return {
        f"output {n}": np.array([[x[key] for key in sorted(x)] for x in result], np.float32)
        if isinstance(result, list)
        else result
        for n, result in enumerate(results)
    }


def compare(name: str, threads: int, rounds: int) -> str:
    ensemble = ENSEMBLES[name]
    path, rows = ensemble.path(name), ensemble.test_rows()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    theirs = onnxruntime.InferenceSession(path, options)
    started = time.perf_counter()
    ours = nnopt.compile(path, threads=threads)
    line = f"{name:<21}{threads:>7}{time.perf_counter() - started:>9.1f}"
    for batch in BATCHES:
        feed = {"X": rows[:batch]}
        runs = {"nnopt": partial(ours.run, feed), "peer": partial(theirs.run, None, feed)}
        if batch > 1:
            check_outputs(
                "nnopt", as_arrays([*runs["nnopt"]().values()]), as_arrays(runs["peer"]())
            )
        seconds = paired_rounds(runs, rounds)
        line += f"{1e3 * statistics.median(seconds['nnopt']):>12.3f}"
        line += f"{speed_ratio(*seconds.values()):>7.2f}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.trees", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ENSEMBLES, default=ENSEMBLES, metavar="NAME")
    add_timing_options(parser)
    arguments = parser.parse_args()
    columns = "".join(f"{f'{batch} rows':>12}{'speed':>7}" for batch in BATCHES)
    print("Start-up is in seconds, and batches are in ms. Speed is over onnxruntime's.")
    print(f"{'model':<21}{'threads':>7}{'start-up':>9}{columns}")
    for name in arguments.models:
        for threads in arguments.threads:
            print(compare(name, threads, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
