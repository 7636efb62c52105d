"""Times models after a round trip through linalg and upstream's passes, against the originals.

`python -m bench.linalg_round_trip resnet18 minilm` needs `mlir-opt-22`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import nnopt
from bench.models import MODELS, Model

FUSION = "--linalg-fuse-elementwise-ops"


def round_trip(model: Model, folder: Path, passes: Sequence[str], dynamic: bool = False) -> Path:
    """Write a model as linalg, run upstream's passes on it, and give the file that they print."""
    written, rewritten = folder / "written.mlir", folder / "rewritten.mlir"
    shapes = [f"--shape={name}={'x'.join(map(str, x))}" for name, x in model.shapes.items()]
    command = [sys.executable, "-m", "nnopt", model.path(), "--emit", "linalg", "-o", written]
    subprocess.run([*command, *([] if dynamic else shapes)], check=True)
    subprocess.run(["mlir-opt-22", written, *passes, "-o", rewritten], check=True)
    return rewritten


def compare(model: Model, passes: Sequence[str], dynamic: bool, threads: int, runs: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        sources = [model.path(), round_trip(model, Path(folder), passes, dynamic)]
        shapes = None if dynamic else model.shapes
        compiled = [nnopt.compile(x, shapes=shapes, threads=threads) for x in sources]
    inputs, seconds = model.inputs(), [[], []]
    for _ in range(runs):  # They take turns, so that a busy moment slows both.
        for program, times in zip(compiled, seconds, strict=True):
            program.run(inputs)
            start = time.perf_counter()
            program.run(inputs)
            times.append(time.perf_counter() - start)
    before, after = (next(iter(program.run(inputs).values())) for program in compiled)
    error = np.linalg.norm(after - before.astype(np.float64)) / np.linalg.norm(before)
    direct, returned = (1000 * statistics.median(times) for times in seconds)
    return (
        f"| {model.name} | {direct:.1f} | {returned:.1f} | {direct / returned:.0%} | {error:.0e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.linalg_round_trip", description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS, metavar="MODEL")
    parser.add_argument("--generalize", action="store_true", help="drop the ops' names first")
    parser.add_argument("--dynamic", action="store_true", help="do not fix the dynamic sizes")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=15)
    arguments = parser.parse_args()
    passes = ["--linalg-generalize-named-ops"] * arguments.generalize + [FUSION]
    print("| Model | Direct (ms) | Round trip (ms) | Speed kept | Relative difference |")
    print("|---|--:|--:|--:|--:|")
    for name in arguments.models:
        row = compare(MODELS[name], passes, arguments.dynamic, arguments.threads, arguments.runs)
        print(row, flush=True)


if __name__ == "__main__":
    main()
