"""TFLite Micro's reference kernels as a peer to check against."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnopt.abi.quantization import LITERT, TFLITE_MICRO
from nnopt.errors import UnsupportedError, UsageError
from nnopt.names import respelled
from nnopt.options import Fixed
from nnopt.runtime.inputs import Array
from nnopt.sources import contents_of
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format
from nnopt.verification.litert_peer import blamed_on, interface_of

_SPARE_BYTES = 1 << 20
_BYTES_PER_ELEMENT = 16
"""This covers the widest type, and as much again for a kernel's scratch."""


def fixed_like_peer(against: object, source: ResolvedSource, fixed: Fixed) -> Fixed:
    """Ask for the peer's own rounding, and for the only input shapes that TFLite Micro runs."""
    if against == TFLITE_MICRO and source.format != Format.TFLITE:
        raise UsageError(f"--against {TFLITE_MICRO} needs a TFLite model")
    if source.format != Format.TFLITE or against not in (TFLITE_MICRO, LITERT, "tensorflow"):
        return fixed
    if fixed.rounding not in (None, TFLITE_MICRO if against == TFLITE_MICRO else LITERT):
        raise UsageError(
            f"{against} does not give the integers of --rounding {fixed.rounding}; "
            f"use --against {fixed.rounding}"
        )
    if against != TFLITE_MICRO:
        return fixed
    interface = interface_of(source, fixed.signature, None)
    given = respelled(fixed.shapes, interface.inputs)
    dynamic = (x for x in interface.inputs if interface.tensor(x).dynamic_axes and not fixed.dims)
    stated = {name: interface.tensor(name).shape for name in dynamic if name not in given}
    return replace(fixed, shapes={**stated, **fixed.shapes}, rounding=TFLITE_MICRO)


def tflite_micro_runner(
    source: ResolvedSource, signature: str | None, outputs: Sequence[str]
) -> Callable[[Mapping[str, Array]], list[Array]]:
    """The calls share one interpreter, and so its variables. A failed check aborts the process."""
    runtime, interface = _runtime(), interface_of(source, signature, outputs)
    if interface.subgraph:
        raise UnsupportedError("TFLite Micro runs only the signature of a model's first subgraph")
    graph = interface.graph
    elements = sum(math.prod(x.shape) for x in graph.tensors if not x.stored.size)
    contents = bytes(contents_of(source.given))
    with blamed_on("TFLite Micro"):
        interpreter = runtime.Interpreter.from_bytes(
            contents,
            arena_size=_SPARE_BYTES + 10 * len(contents) + _BYTES_PER_ELEMENT * elements,
            intrepreter_config=runtime.InterpreterConfig.kPreserveAllTensors,
        )

    def result(number: int) -> Array:
        if number in graph.outputs:
            return np.array(interpreter.get_output(graph.outputs.index(number)))
        return np.array(interpreter.GetTensor(number, 0)["tensor_data"])

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        with blamed_on("TFLite Micro"):
            for name, number in interface.inputs.items():
                x, stated = inputs[name], graph.tensors[number].shape
                if x.shape != stated:
                    raise UnsupportedError(
                        f"TFLite Micro cannot resize the input '{name}' from {list(stated)} "
                        f"to {list(x.shape)}"
                    )
                interpreter.set_input(np.asarray(x, order="C"), graph.inputs.index(number))
            interpreter.invoke()
            return [*map(result, interface.outputs.values())]

    return run


def _runtime() -> Any:
    try:
        return importlib.import_module("tflite_micro").runtime
    except ImportError:
        raise UsageError(
            "comparing with TFLite Micro needs it installed: pip install tflite-micro"
        ) from None
