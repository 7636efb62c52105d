"""Time whole architectures with dynamic shapes, through InferenceSession.

Each is compared with the faster of onnxruntime and OpenVINO, and with itself at fixed shapes.
Exits with 1 if outputs differ.
"""

import argparse
import sys
from collections.abc import Iterator

import onnx

from bench.arguments import add_json_option, add_timing_options, check_names
from bench.dynamic_models import DYNAMIC_MODELS, MODEL_TOLERANCE
from bench.models import Model
from bench.runtimes import PEERS, BenchError, Setup, check_installation
from bench.session_report import report_trials
from bench.sessions import Trial


def main() -> int:
    options = _parse_arguments()
    try:
        check_installation()
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return report_trials(_trials(options), options.json)


def _trials(options: argparse.Namespace) -> Iterator[Trial]:
    for name in options.names or DYNAMIC_MODELS:
        model = DYNAMIC_MODELS[name]
        sizes = _dynamic_sizes(model)
        for threads in options.threads:
            setup = Setup(model, threads)
            yield Trial(setup, PEERS, MODEL_TOLERANCE, options.rounds, fixed_sizes=sizes)


def _dynamic_sizes(model: Model) -> dict[str, int]:
    """Return the size that the model's example inputs give to each dynamic dimension."""
    graph, inputs = onnx.load(model.path(), load_external_data=False).graph, model.inputs()
    return {
        dim.dim_param: size
        for info in graph.input
        for dim, size in zip(info.type.tensor_type.shape.dim, inputs[info.name].shape, strict=True)
        if dim.dim_param
    }


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.architecture_speed", description=__doc__)
    known = ", ".join(DYNAMIC_MODELS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {known} (default: all)")
    add_timing_options(parser, threads=[2], rounds=9)
    add_json_option(parser)
    options = parser.parse_args()
    check_names(parser, options.names, DYNAMIC_MODELS, "architecture")
    return options


if __name__ == "__main__":
    sys.exit(main())
