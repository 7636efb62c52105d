"""Measures what a runtime costs besides speed: the time to load a model, and resident memory.

A process's peak memory never falls, so each measurement has a fresh process, which runs this
module. The figures are the whole process's, with Python, NumPy and the runtime's libraries.
nnopt uses its compile cache, so its first measurement of a model is cold and later ones are warm.
"""

import importlib
import json
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.models import MODELS
from bench.runtimes import LOADERS, BenchError, Setup, refuse_telemetry

# Some runtimes plan their buffers during the first run and allocate them in the second.
_SETTLING_RUNS = 3


@dataclass(frozen=True)
class Footprint:
    """Memory is None on a system without Linux's /proc."""

    load_seconds: float
    peak_bytes: int | None
    running_bytes: int | None


def measure_footprint(runtime: str, setup: Setup) -> Footprint:
    shapes = "fixed" if setup.model.shapes else "open"
    arguments = [runtime, setup.model.name, shapes, str(setup.threads), setup.target]
    child = subprocess.run(
        [sys.executable, "-m", "bench.footprint", *arguments], stdout=subprocess.PIPE, text=True
    )
    if child.returncode != 0:
        raise BenchError(f"{runtime} could not run the model (exit status {child.returncode})")
    return Footprint(**json.loads(child.stdout.splitlines()[-1]))


def _measure_this_process(runtime: str, setup: Setup) -> Footprint:
    inputs = setup.model.inputs()
    refuse_telemetry()
    importlib.import_module(runtime)
    start = time.perf_counter()
    run = LOADERS[runtime](setup)
    # Timed up to the first result, so that work put off until the first run is still counted.
    run(inputs)
    load_seconds = time.perf_counter() - start
    for _ in range(_SETTLING_RUNS):
        run(inputs)
    # Not getrusage: a child inherits its parent's peak there.
    return Footprint(load_seconds, status_bytes("VmHWM"), status_bytes("VmRSS"))


def status_bytes(field: str) -> int | None:
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) * 1024
    return None


def main() -> None:
    runtime, name, shapes, threads, target = sys.argv[1:]
    model = MODELS[name] if shapes == "fixed" else MODELS[name].with_open_shapes()
    footprint = _measure_this_process(runtime, Setup(model, int(threads), target))
    print(json.dumps(asdict(footprint)))


if __name__ == "__main__":
    main()
