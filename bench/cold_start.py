"""A first load: seconds from the file to the first result, in a fresh process with an empty cache.

The peak of memory is that of compiling, with the workers, and leaves out the run's own buffers.
Shapes are as the files leave them. `--baseline` times another commit of nnopt in turn, and `--iree`
times IREE's compiler, from the package `iree-base-compiler`.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import nnopt
from bench.dynamic_models import DYNAMIC_MODELS
from bench.models import MODELS, Model
from bench.report import markdown_table
from nnopt.support.system import usable_cores

_DEFAULT = ("resnet18", "resnet50", "minilm", "vit", "piper", *DYNAMIC_MODELS)
_HANGS_IN_OLD_COMMITS = "wavenet"

_CHILD = """
import re, sys, time, numpy
inputs = dict(numpy.load(sys.argv[2]))
start = time.perf_counter()
import nnopt
model = nnopt.compile(sys.argv[1])
status = open("/proc/self/status").read()
model.run(inputs)
print([time.perf_counter() - start, int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])])
"""


def main() -> None:
    models = MODELS | DYNAMIC_MODELS
    parser = argparse.ArgumentParser(prog="python -m bench.cold_start", description=__doc__)
    parser.add_argument("names", nargs="*", default=_DEFAULT, help="models, or .onnx files")
    parser.add_argument("--baseline", metavar="COMMIT")
    parser.add_argument("--iree", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"now": Path(nnopt.__file__).parent.resolve()}
        if arguments.baseline:
            sources["baseline"] = _unpack(arguments.baseline, Path(scratch))
        paths = {key: _importable(source, Path(scratch, key)) for key, source in sources.items()}
        rows, ratios = [], []
        for name in arguments.names:
            model, inputs = _files(models.get(name), Path(name), Path(scratch))
            timed = {"now": paths["now"]} if name == _HANGS_IN_OLD_COMMITS else paths
            turns = [
                {key: _first_load(path, model, inputs) for key, path in timed.items()}
                for _ in range(arguments.rounds)
            ]
            medians = {key: np.median([turn[key] for turn in turns], axis=0) for key in timed}
            row = {"Model": model.stem, "Seconds": f"{medians['now'][0]:.2f}"}
            row["Peak, MiB"] = f"{medians['now'][1] / 1024:.0f}"
            if arguments.baseline:
                row |= dict.fromkeys(("Baseline, s", "Times faster", "Memory over baseline"), "")
            if "baseline" in medians:
                ratios.append(statistics.median(x["baseline"][0] / x["now"][0] for x in turns))
                row["Baseline, s"] = f"{medians['baseline'][0]:.2f}"
                row["Times faster"] = f"{ratios[-1]:.2f}"
                row["Memory over baseline"] = f"{medians['now'][1] / medians['baseline'][1]:.2f}"
            if arguments.iree:
                row["IREE, s"] = f"{_iree_seconds(model, Path(scratch)):.2f}"
            rows.append(row)
            print(*row.values(), file=sys.stderr)
    print(markdown_table(rows))
    print(f"\nMedians of {arguments.rounds} processes in turn, on {usable_cores()} cores.")
    if ratios:
        print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f} times faster.")


def _files(model: Model | None, path: Path, scratch: Path) -> tuple[Path, Path]:
    """A file of the user's has its inputs in an `.npz` file beside it."""
    if model is None:
        return path, path.with_suffix(".npz")
    np.savez(inputs := scratch / "inputs.npz", allow_pickle=False, **model.inputs())
    return model.path(), inputs


def _unpack(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(
        ["git", "archive", commit, "src"], cwd=Path(__file__).parents[1]
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


def _importable(source: Path, folder: Path) -> Path:
    """Make a folder for `PYTHONPATH`, with bytecode as pip leaves it."""
    shutil.copytree(source, folder / "nnopt")
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder


def _first_load(package: Path, model: Path, inputs: Path) -> tuple[float, int]:
    """Give the seconds, and in KiB the compiler's peak plus the most that workers allocate."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": str(package), "NNOPT_CACHE_DIR": cache}
        command = [sys.executable, "-P", "-c", _CHILD, str(model), str(inputs)]
        workers = 0
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as child:
            while child.poll() is None:
                workers = max(workers, _memory_of_children(child.pid))
                time.sleep(0.05)
            assert child.stdout is not None
            seconds, peak = json.load(child.stdout)
    return seconds, peak + workers


def _memory_of_children(parent: int) -> int:
    """Leaves out the libraries, which they share with their parent."""
    total = 0
    with suppress(OSError):
        for child in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
            is_worker = b"llvm_backend" in Path(f"/proc/{child}/cmdline").read_bytes()
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child}/status").read_text())
            total += int(found[1]) if found and is_worker else 0
    return total


def _iree_seconds(model: Path, scratch: Path) -> float:
    """Times the compiler alone, and neither its importer nor a run."""
    imported = scratch / "iree.mlir"
    subprocess.run(["iree-import-onnx", model, "-o", imported], check=True)
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    started = time.perf_counter()
    command = ["iree-compile", imported, *flags, "--iree-llvmcpu-target-cpu=host"]
    subprocess.run([*command, "-o", scratch / "iree.vmfb"], check=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
