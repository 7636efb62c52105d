"""Times Keras models in nnopt beside TensorFlow, XLA, and nnopt on the model's ONNX twin.

TensorFlow fixes its number of threads once, so each measurement has a process of its own.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from typing import Any

import llvmlite.binding as llvm
import numpy as np

import nnopt
from bench.arguments import add_timing_options, check_names
from bench.comparison import check_outputs
from bench.graph_builder import IMAGE_SHAPE, Floats
from bench.report import markdown_table
from bench.runtimes import BenchError
from nnopt.importers.tensorflow.library import quietly, tensorflow
from nnopt.reports.timing import paired_rounds, speed_ratio

MODELS = ("ResNet50", "MobileNetV2", "EfficientNetB0")
PEERS = ("TensorFlow", "XLA", "twin")

Run = Callable[[], Floats]


def main() -> int:
    options = _parse_arguments()
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", KERAS_BACKEND="tensorflow")
    rows, status = [], 0
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in options.names or MODELS:
            for threads in options.threads:
                print(f"{name} on {threads} thread{'s' if threads > 1 else ''}", file=sys.stderr)
                try:
                    rows.append(pool.submit(_measure, name, threads, options.rounds).result())
                except (BenchError, nnopt.Error) as error:
                    print(f"error: {error}", file=sys.stderr)
                    status = 1
    if rows:
        versions = ", ".join(f"{x} {metadata.version(x)}" for x in ("nnopt", "tensorflow", "keras"))
        print(
            f"{versions}; CPU {llvm.get_host_cpu_name()}; one image of 224 x 224.\n\n"
            f"{markdown_table(rows)}\n\n"
            f"Speeds are nnopt's over the other's, the median of {options.rounds} paired rounds.\n"
            "TensorFlow and XLA each run the faster of the live model and its frozen graph.\n"
            "The twin is the same model as ONNX, compiled by nnopt.\n"
            "Control is nnopt against itself: its distance from 1.00 is the noise.\n"
            "Error is nnopt's relative L2 error against TensorFlow."
        )
    return status


def _measure(name: str, threads: int, rounds: int) -> dict[str, str]:
    with quietly():
        runs = _contenders(name, threads)
        expected = {"logits": runs["TensorFlow"]()}
        errors = {
            contender: check_outputs(contender, {"logits": run()}, expected, "TensorFlow")
            for contender, run in runs.items()
        }
        times = paired_rounds(runs, rounds)
    return {
        "Model": name,
        "Threads": str(threads),
        **{f"{x} ms": f"{1e3 * statistics.median(times[x]):.1f}" for x in ("nnopt", *PEERS)},
        **{f"Speed over {x}": f"{speed_ratio(times['nnopt'], times[x]):.2f}x" for x in PEERS},
        "Control": f"{speed_ratio(times['nnopt'], times['control']):.2f}",
        "Error": f"{errors['nnopt']:.0e}",
    }


def _contenders(name: str, threads: int) -> dict[str, Run]:
    """Each takes an array in its own layout, and gives an array."""
    threading = tensorflow().config.threading
    threading.set_intra_op_parallelism_threads(threads)
    threading.set_inter_op_parallelism_threads(1)

    from bench.keras_twin import build_twin
    from bench.keras_weights import classifier, random_images

    size = IMAGE_SHAPE[-1]
    model, image = classifier(name, size), random_images(1, size, seed=1)
    planes = np.ascontiguousarray(image.transpose(0, 3, 1, 2))
    shapes = {model.input.name: image.shape}
    ours, control = (nnopt.compile(model, threads=threads, shapes=shapes) for _ in range(2))
    twin = nnopt.compile(build_twin(model), threads=threads)
    return {
        "nnopt": lambda: ours(image),
        "control": lambda: control(image),
        "twin": lambda: twin(planes),
        "TensorFlow": _in_tensorflow(model, image, xla=False),
        "XLA": _in_tensorflow(model, image, xla=True),
    }


def _in_tensorflow(model: Any, image: Floats, xla: bool) -> Run:
    """Constant weights let TensorFlow fold batch norms, but do not always make it faster."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    tf = tensorflow()

    def traced(function: Any, xla: bool) -> Any:
        wrapped = tf.function(lambda x: tf.nest.flatten(function(x))[0], jit_compile=xla)
        return wrapped.get_concrete_function(tf.TensorSpec(image.shape))

    def runner(function: Any) -> Run:
        concrete = traced(function, xla)
        concrete(image)  # The first call optimises or compiles it.
        return lambda: concrete(image).numpy()

    frozen = convert_variables_to_constants_v2(traced(model, xla=False))
    forms = {"live": runner(model), "frozen": runner(frozen)}
    times = paired_rounds(forms, rounds=3)
    return forms["live" if speed_ratio(times["live"], times["frozen"]) > 1 else "frozen"]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.keras_models",
        description="Time nnopt beside TensorFlow and XLA. Exits with 1 if outputs differ.",
    )
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)} (default: all)")
    add_timing_options(parser)
    options = parser.parse_args()
    check_names(parser, options.names, MODELS, "model")
    return options


if __name__ == "__main__":
    sys.exit(main())
