"""What each command does. Results go to standard output, and notes to standard error."""

from __future__ import annotations

import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt import api
from nnopt.abi import TensorSpec
from nnopt.cli import arrays
from nnopt.dialects import storage
from nnopt.dialects.stages import Stage
from nnopt.errors import InputError, UndeterminedError, UsageError
from nnopt.files import write_whole
from nnopt.progress import progress_display
from nnopt.reports.onnxruntime_peer import onnxruntime_runner, relative_error
from nnopt.reports.timing import paired_rounds, speed_ratio
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import Array, bind_inputs
from nnopt.targets.emit import IR_STAGES, machine_text
from nnopt.targets.jit import input_specs
from nnopt.targets.pipeline import LEVELS, PASSES, Pipeline, level_passes, summary

BENCH_ROUNDS = 15


def transform(arguments: Namespace) -> None:
    pipeline = Pipeline.parse(_pass_names(arguments))
    cpu = api.choose_cpu(arguments.target, arguments.threads)
    output: Path | None = None if arguments.output == Path("-") else arguments.output
    if output is not None and output.suffix.lower() == ".onnx":
        raise UsageError(f"the output is IR text and not ONNX, so do not call it {output.name}")
    with progress_display() as progress:
        progress("load")
        module = _load(arguments)
        form = arguments.emit or str(pipeline.named_stage(module))
        goal = IR_STAGES.get(form, Stage.LLVM)
        pipeline.run(module, goal, cpu.machine, progress)
        progress("write")
        if form in IR_STAGES and output is not None:
            storage.save(module, output)
            text = ""
        else:
            text = storage.to_text(module) if form in IR_STAGES else machine_text(module, form, cpu)
    later = [step.name for step in pipeline.passes if step.stage > goal]
    if later and arguments.passes and not arguments.emit:
        _note(f"'{later[0]}' works on a later stage; see its effect with --emit loop")
    if output is None:
        sys.stdout.write(text)
    elif text:
        write_whole({output: lambda draft: draft.write_text(text, encoding="utf-8")})


def run(arguments: Namespace) -> None:
    model, inputs, _ = _compile_for_inputs(arguments)
    outputs = arrays.flatten(model.run(inputs))
    if arguments.output is not None:
        arrays.write_arrays(arguments.output, outputs)
    for name, array in outputs.items():
        print(arrays.summarize(name, array))


def bench(arguments: Namespace) -> None:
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
        runner = onnxruntime_runner(arguments.model, model.threads, inputs, sizes, list(outputs))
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


def passes(arguments: Namespace) -> None:
    names = PASSES if arguments.level is None else _level(arguments.level)
    for name in names:
        print(f"{name:<17}{summary(PASSES[name])}")
    if not names:
        _note("this level runs no passes: each op becomes one plain kernel")


def _note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _level(level: int) -> tuple[str, ...]:
    if level >= len(LEVELS):
        _note(f"-O{level} works as -O{len(LEVELS) - 1}, the highest level")
    return level_passes(level)


def _pass_names(arguments: Namespace) -> tuple[str, ...]:
    if arguments.passes is not None:
        return tuple(arguments.passes)
    return _level(arguments.default_level if arguments.level is None else arguments.level)


def _fixed(arguments: Namespace) -> dict[str, Any]:
    shapes, dims = dict(arguments.shape or ()), dict(arguments.dim or ())
    return {"shapes": shapes, "dims": dims, "outputs": arguments.outputs}


def _load(arguments: Namespace) -> ModuleOp:
    return api.load(arguments.model, **_fixed(arguments))


def _compile_for_inputs(arguments: Namespace) -> tuple[Model, dict[str, Array], dict[str, int]]:
    """The inputs are checked before compiling, and fix every size that is still open."""
    names = _pass_names(arguments)
    Pipeline.parse(names)
    given = None if arguments.inputs is None else arrays.read_arrays(arguments.inputs)
    options = {"target": arguments.target, "threads": arguments.threads, "passes": names}
    try:
        module = _load(arguments)
    except UndeterminedError:
        module = None
    specs = () if module is None else input_specs(module)
    overrides = isinstance(given, dict) and given.keys() > {spec.name for spec in specs}
    if module is None or (overrides and arguments.model != "-"):
        model = api.compile(arguments.model, **options, **_fixed(arguments))
        return model, _choose_inputs(given, model.inputs, arguments), {}
    inputs, sizes = bind_inputs(specs, _choose_inputs(given, specs, arguments))
    model = api.compile(module, **options, dims=sizes if Stage.of(module) == Stage.NN else {})
    named = dict(zip((spec.name for spec in specs), inputs, strict=True))
    return model, named, sizes | dict(arguments.dim or ())


def _choose_inputs(
    given: dict[str, Array] | Array | None, specs: Sequence[TensorSpec], arguments: Namespace
) -> dict[str, Array]:
    if given is None:
        given = arrays.seeded_inputs(specs)
        shown = ", ".join(f"{name} {list(array.shape)}" for name, array in given.items())
        _note(f"no -i given, so the inputs are seeded random data (seed {arrays.SEED}): {shown}")
    if isinstance(given, dict):
        return arrays.gather(given, specs)
    if len(specs) != 1:
        raise InputError(
            f"{arguments.inputs} holds one array, but the model has {len(specs)} inputs"
        )
    return arrays.gather({specs[0].name: given}, specs)
