"""Random graphs go out as linalg, run under upstream's runner, and come back through its passes.

`python test/fuzz/round_trips.py FIRST LAST` tries those seeds, and prints each that fails.
"""

import random
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import onnx_graphs
from choices import Choices
from linalg_trips import FUSED, GENERALIZED, exported, run_exported, through_upstream
from rounding import Expectation

import nnopt
from nnopt.errors import UndeterminedError

MAX_STEPS = 8


def complaints(seed, folder):
    case = onnx_graphs.random_case(Choices(random.Random(seed).randint), MAX_STEPS)
    (source := folder / "model.onnx").write_bytes(case.file)
    try:
        module = nnopt.load(source)
    except UndeterminedError:  # Its ranks or axes depend on the inputs, so it is no one module.
        return
    text = exported(module)
    model = nnopt.compile(through_upstream(text, folder, GENERALIZED if seed % 2 else FUSED))
    for feeds in case.runs:
        expected = Expectation(case, feeds)
        if complaint := expected.complaint(run_exported(module, text, feeds)):
            yield f"under upstream's runner, {complaint}"
        if complaint := expected.complaint(model.run(feeds)):
            yield f"after the round trip, {complaint}"


def main(first, last):
    failures = 0
    for seed in range(first, last + 1):
        with tempfile.TemporaryDirectory() as folder:
            try:
                complaint = next(complaints(seed, Path(folder)), None)
            except Exception as error:
                complaint = f"{type(error).__name__}: {error}"[:600]
        if complaint:
            failures += 1
            print(f"seed {seed}: {complaint}", flush=True)
    print(f"{last + 1 - first - failures} passed, {failures} failed")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
