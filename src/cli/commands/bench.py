"""Compile a model and time it."""

from __future__ import annotations

import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from nnopt.cli import arrays
from nnopt.cli.choices import add_inputs, add_model, chosen_options, chosen_source, is_as_built
from nnopt.cli.preparing import compile_for_inputs
from nnopt.errors import UsageError
from nnopt.options import choose_target
from nnopt.reports.timing import paired_rounds, speed_ratio
from nnopt.runtime.boards.model import EmulatedModel
from nnopt.runtime.state import StatefulModel
from nnopt.targets.boards.target import LibraryTarget, runnable
from nnopt.verification import RUNTIMES
from nnopt.verification.litert_peer import is_for_litert, litert_runner
from nnopt.verification.onnxruntime_peer import onnxruntime_runner, relative_error
from nnopt.verification.tensorflow_peer import prepare_tensorflow, tensorflow_runner

BENCH_ROUNDS = 15


def grammar(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    parser.add_argument("--against", choices=RUNTIMES, help="time this runtime beside it")


def main(arguments: Namespace) -> None:
    source = chosen_source(arguments)
    if arguments.against and source.is_artifact:
        raise UsageError(
            f"{arguments.against} cannot run {arguments.model}; "
            "give the model that it was built from"
        )
    with_litert = is_for_litert(arguments.against, source)
    if arguments.against == "tensorflow" and not with_litert:
        prepare_tensorflow(source, choose_target("cpu", arguments.threads).threads)
    started = time.perf_counter()
    model, inputs, sizes = compile_for_inputs(arguments, options := chosen_options(arguments))
    shown = [spec.name for spec in model.outputs]
    if isinstance(model, StatefulModel):  # Each run is a first call, so a cache does not grow.
        inputs, model = model.feedback.step_inputs(inputs, {}), model.step
    if isinstance(model, EmulatedModel) or isinstance(runnable(options.target), LibraryTarget):
        raise UsageError(
            "this target runs under QEMU, whose time says nothing of the real processor; "
            "'nnopt profile' counts a board's instructions"
        )
    if not model.kernels:  # Its structure depends on its inputs, so the first run compiles it.
        model.run(inputs)
    compile_seconds = time.perf_counter() - started
    outputs = {name: x for name, x in model.run(inputs).items() if name in shown}
    contenders: dict[str, Callable[[], object]] = {"nnopt": lambda: model.run(inputs)}
    lines = [
        f"{'loaded' if is_as_built(arguments) else 'compiled'} in {compile_seconds:.1f} s",
        f"kernels: {len(model.kernels)}, threads: {model.threads}",
    ]
    if peer := arguments.against:
        names = list(outputs)
        if with_litert:
            runner = litert_runner(source, arguments.signature, inputs, names, model.threads)
        elif peer == "tensorflow":
            runner = tensorflow_runner(source, arguments.signature, model.threads, inputs, names)
        else:
            runner = onnxruntime_runner(arguments.model, model.threads, inputs, sizes, names)
        contenders[peer] = runner
        theirs = arrays.flatten(dict(zip(outputs, runner(), strict=True)))
        pairs = arrays.flatten(outputs).values(), theirs.values()
        error = max(map(relative_error, *pairs), default=0.0)
        lines.append(f"relative L2 error against {peer}: {error:.1e}")
    seconds = paired_rounds(contenders, BENCH_ROUNDS)
    for name, rounds in seconds.items():
        lines.append(
            f"{name:<12}{1e3 * statistics.median(rounds):10.3f} ms  (best {1e3 * min(rounds):.3f})"
        )
    if peer:
        lines.append(
            f"nnopt runs at {speed_ratio(seconds['nnopt'], seconds[peer]):.2f} times {peer}'s speed"
        )
    print("\n".join(lines))
