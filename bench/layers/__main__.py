"""Time single layers through InferenceSession beside onnxruntime.

Exits with 1 if outputs differ.
"""

import argparse
import fnmatch
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from bench.arguments import add_json_option, add_timing_options
from bench.comparison import REFERENCE
from bench.dynamic_models import MODEL_TOLERANCE, ModelFile
from bench.layers.cases import CASES
from bench.runtimes import PEERS, Setup
from bench.session_report import report_trials
from bench.sessions import Trial

# A layer takes a few milliseconds at most, so short turns keep the whole run to minutes.
_TURN_SECONDS = 0.02


def main() -> int:
    options = _parse_arguments()
    if options.list:
        print(*options.names, sep="\n")
        return 0
    with tempfile.TemporaryDirectory(prefix="nnopt-layers-") as scratch:
        return report_trials(_trials(options, options.save or Path(scratch)), options.json)


def _trials(options: argparse.Namespace, folder: Path) -> Iterator[Trial]:
    peers = PEERS if options.openvino else (REFERENCE,)
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        if name in CASES:
            path, tolerance = folder / f"{name}.onnx", CASES[name].tolerance
            graph, inputs = CASES[name].build(dynamic=not options.fixed)
            onnx.save(graph, path)
            np.savez(path.with_suffix(".npz"), allow_pickle=False, **inputs)
        else:
            path, tolerance = Path(name), MODEL_TOLERANCE
        for threads in options.threads:
            setup = Setup(ModelFile.at(path), threads)
            yield Trial(setup, peers, tolerance, options.rounds, _TURN_SECONDS)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.layers", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a case, a pattern such as 'conv*', or an .onnx file with its inputs in an .npz file "
        "beside it (default: every case)",
    )
    add_timing_options(parser, threads=[2], rounds=5)
    parser.add_argument("--fixed", action="store_true", help="build the cases with fixed shapes")
    parser.add_argument("--openvino", action="store_true", help="time OpenVINO too")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep each case's files here")
    parser.add_argument("--list", action="store_true", help="only print the cases' names")
    add_json_option(parser)
    options = parser.parse_args()
    names: list[str] = []
    for pattern in options.names or ["*"]:
        is_file = pattern.endswith(".onnx")
        if not (matches := [pattern] if is_file else fnmatch.filter(CASES, pattern)):
            parser.error(f"no case matches '{pattern}'; see --list")
        names += matches
    options.names = list(dict.fromkeys(names))
    return options


if __name__ == "__main__":
    sys.exit(main())
