"""The commands that run a model. With the model in the cache, they never load the compiler."""

from __future__ import annotations

import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Sequence

from nnopt.abi import TensorSpec
from nnopt.cli import arrays
from nnopt.cli.choices import chosen_fixed, chosen_level, note
from nnopt.compilation import compile_model
from nnopt.errors import Error, InputError, UsageError
from nnopt.options import Options, choose_cpu
from nnopt.reports.onnxruntime_peer import onnxruntime_runner, relative_error
from nnopt.reports.tensorflow_peer import prepare_tensorflow, tensorflow_runner
from nnopt.reports.timing import paired_rounds, speed_ratio
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import SEED, Array, bind_inputs, seeded_inputs

BENCH_ROUNDS = 15


def run(arguments: Namespace) -> None:
    if str(arguments.output) == "-":
        raise UsageError("the outputs are an .npz file, so -o needs a file's name")
    model, inputs, _ = _compile_for_inputs(arguments)
    outputs = arrays.flatten(model.run(inputs))
    if arguments.output is not None:
        arrays.write_arrays(arguments.output, outputs)
    for name, array in outputs.items():
        print(arrays.summarize(name, array))


def bench(arguments: Namespace) -> None:
    if arguments.against == "tensorflow":
        prepare_tensorflow(arguments.model, choose_cpu("cpu", arguments.threads).machine.threads)
    started = time.perf_counter()
    model, inputs, sizes = _compile_for_inputs(arguments)
    if not model.kernels:  # Its structure depends on its inputs, so the first run compiles it.
        model.run(inputs)
    compile_seconds = time.perf_counter() - started
    outputs = model.run(inputs)
    contenders: dict[str, Callable[[], object]] = {"nnopt": lambda: model.run(inputs)}
    lines = [
        f"compiled in {compile_seconds:.1f} s",
        f"kernels: {len(model.kernels)}, threads: {model.threads}",
    ]
    if peer := arguments.against:
        path, names = arguments.model, list(outputs)
        if peer == "tensorflow":
            runner = tensorflow_runner(path, arguments.signature, model.threads, inputs, names)
        else:
            runner = onnxruntime_runner(path, model.threads, inputs, sizes, names)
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


def _compile_for_inputs(arguments: Namespace) -> tuple[Model, dict[str, Array], dict[str, int]]:
    """The inputs are checked before compiling, and fix every size that is still open."""
    level, fixed = chosen_level(arguments), chosen_fixed(arguments)
    options = Options.checked(
        level, arguments.passes, arguments.target, arguments.threads, fixed, arguments.tune
    )
    given = None if arguments.inputs is None else arrays.read_arrays(arguments.inputs)
    inputs: dict[str, Array] = {}
    sizes: dict[str, int] = {}

    def choose_sizes(specs: Sequence[TensorSpec]) -> dict[str, int]:
        names = [spec.name for spec in specs]
        chosen = _choose_inputs(given, specs, arguments)
        if not chosen.keys() > set(names):  # More than those may override initializers.
            converted, found = bind_inputs(specs, chosen)
            inputs.update(zip(names, converted, strict=True))
            sizes.update(found)
        return sizes

    try:
        model = compile_model(arguments.model, options, choose_sizes)
    except Error as error:
        if given is None and sizes:
            error.args = (
                f"{error}; with no -i, {', '.join(sizes)} became 1: use --shape or --dim",
            )
        raise
    inputs = inputs or _choose_inputs(given, model.inputs, arguments)
    if given is None:
        shown = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        note(f"no -i given, so the inputs are seeded random data (seed {SEED}): {shown}")
    return model, inputs, sizes | dict(fixed.dims)


def _choose_inputs(
    given: dict[str, Array] | Array | None, specs: Sequence[TensorSpec], arguments: Namespace
) -> dict[str, Array]:
    if given is None:
        return seeded_inputs(specs)
    if isinstance(given, dict):
        return arrays.gather(given, specs)
    if len(specs) != 1:
        raise InputError(
            f"{arguments.inputs} holds one array, but the model has {len(specs)} inputs"
        )
    return arrays.gather({specs[0].name: given}, specs)
