"""How soon a fresh process has its first result: from an `.nnx` file, and in onnxruntime.

python -m bench.startup resnet18 minilm
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import nnopt
from bench.models import MODELS, Model
from bench.report import markdown_table
from nnopt.support.system import usable_cores

_LOADS = {
    "nnopt": ("from nnopt import load_compiled", "load_compiled(path).run(inputs)"),
    "onnxruntime": (
        "from onnxruntime import InferenceSession",
        "InferenceSession(path).run(None, inputs)",
    ),
}

_CHILD = """
import sys, time, numpy
path, inputs = sys.argv[1], dict(numpy.load(sys.argv[2]))
start = time.perf_counter()
{}
imported = time.perf_counter()
{}
print([imported - start, time.perf_counter() - imported])
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.startup", description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(markdown_table([_row(MODELS[name], arguments.rounds) for name in arguments.names]))
    print(f"\nMedians of {arguments.rounds} processes in turn, on {usable_cores()} cores.")


def _row(model: Model, rounds: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        artifact, inputs = Path(folder, "model.nnx"), Path(folder, "inputs.npz")
        nnopt.compile(model.path(), shapes=dict(model.shapes)).save(artifact)
        np.savez(inputs, allow_pickle=False, **model.inputs())
        files = {"nnopt": artifact, "onnxruntime": Path(model.path())}
        turns = [{x: _seconds(x, files[x], inputs) for x in files} for _ in range(rounds)]
    row = {"Model": model.name}
    for runtime in files:
        samples = [turn[runtime] for turn in turns]
        importing, loading = map(statistics.median, zip(*samples, strict=True))
        row[f"{runtime}: import + first result, ms"] = (
            f"{importing * 1e3:.0f} + {loading * 1e3:.0f}"
        )
    return row


def _seconds(runtime: str, model: Path, inputs: Path) -> list[float]:
    command = [sys.executable, "-c", _CHILD.format(*_LOADS[runtime]), str(model), str(inputs)]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    seconds: list[float] = json.loads(subprocess.check_output(command, env=environment))
    return seconds


if __name__ == "__main__":
    main()
