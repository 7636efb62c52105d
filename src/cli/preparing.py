"""Compiling a model for the inputs of a command that runs it."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.cli import arrays
from nnopt.cli.choices import chosen_source, is_as_built, note
from nnopt.compilation import compile_model, load_compiled
from nnopt.errors import Error, InputError, ModelError, UnsupportedError, UsageError
from nnopt.options import Options
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import (
    SEED,
    Array,
    LooseShapeError,
    OtherSizeError,
    bind_inputs,
    seeded_inputs,
)
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format


def compile_for_inputs(
    arguments: Namespace, options: Options, fixes_sizes: bool = True
) -> tuple[Model, dict[str, Array], dict[str, int]]:
    """The inputs are checked before compiling, and with `fixes_sizes` they fix every dimension."""
    given = None if arguments.inputs is None else arrays.read_arrays(arguments.inputs)
    inputs: dict[str, Array] = {}
    sizes: dict[str, int] = {}
    shapes: dict[str, tuple[int, ...]] = {}

    def choose_sizes(specs: Sequence[TensorSpec]) -> dict[str, int]:
        names = [spec.name for spec in specs]
        chosen = choose_inputs(given, specs, arguments)
        shapes.update({x.name: np.shape(chosen.get(x.name, ())) for x in specs if x.shape != (0,)})
        has_more = chosen.keys() > set(names)  # Those may override initializers.
        converted, found = bind_inputs(specs, {x: chosen[x] for x in names} if has_more else chosen)
        if not has_more:
            inputs.update(zip(names, converted, strict=True))
        sizes.update(found)
        return sizes

    def compile_for_sizes(source: ResolvedSource) -> Model:
        try:
            return compile_model(source, options, choose_sizes)
        except InputError as error:
            is_loose = source.format == Format.ONNX and (
                sizes or isinstance(error, LooseShapeError)
            )
            is_resized = source.format == Format.TFLITE and isinstance(error, OtherSizeError)
            if given is None or not (is_loose or (is_resized and not options.fixed.shapes)):
                raise
            # The importer assumed the usual shapes, so it starts again from the given ones.
            inputs.clear()
            with suppress(ModelError, InputError):
                fixed = replace(options.fixed, shapes=shapes)
                return compile_model(source, replace(options, fixed=fixed))
            raise

    try:
        if is_as_built(arguments):
            model = load_compiled(chosen_source(arguments), arguments.threads)
            model = model.with_timers() if options.timed else model
        elif fixes_sizes:
            model = compile_for_sizes(chosen_source(arguments))
        else:
            model = compile_model(chosen_source(arguments), options)
    except Error as error:
        if given is None and sizes and not isinstance(error, UnsupportedError | UsageError):
            error.args = (
                f"{error}; with no -i, {', '.join(sizes)} became 1: use --shape or --dim",
            )
        raise
    inputs = inputs or choose_inputs(given, model.inputs, arguments)
    if given is None:
        shown = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        note(f"no -i given, so the inputs are seeded random data (seed {SEED}): {shown}")
    return model, inputs, sizes | dict(options.fixed.dims)


def choose_inputs(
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
