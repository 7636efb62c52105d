"""Running a program whose states grow, such as a KV cache, without copying what they hold.

The program keeps a state's growing axis first, and copies the old rows only if the input and the
output start at different addresses. So each state lives in memory with room to spare, and a call
appends to that. Rows never change once written, which keeps every earlier value valid. If two
calls extend the same value, as two copies of a stream do, the second gets new memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from nnopt.abi import TensorSpec, moved_back
from nnopt.runtime.callable import Model
from nnopt.runtime.cpu.model import CompiledModel
from nnopt.runtime.inputs import Array, bind_inputs, checked_names
from nnopt.runtime.measurement import Measurement
from nnopt.runtime.memory import aligned_bytes

GROWTH = 2
"""Memory is reserved for this many times the rows. Pages that are not written cost nothing."""

LEAST_BYTES = 4 << 20


class _Appendable(np.ndarray[Any, Any]):
    """A state with its axes in the model's order. Views of it have none of these attributes."""

    rows: Array
    """These are the same elements as the program sees them: the start of `memory`."""
    memory: Array
    axis: int | None
    ticket: list[bool]
    """The first call to take the one item here may append in place."""


class AppendingModel(Model):
    """Takes and gives states with their axes in the model's order, whatever the program's is."""

    def __init__(self, program: CompiledModel) -> None:
        self._program, self.manifest = program, program.manifest
        self.kernels, self.threads = program.kernels, program.threads
        self.weight_bytes = program.weight_bytes
        self.inputs = program.manifest.in_model_order(program.inputs)
        self.outputs = program.manifest.in_model_order(program.outputs)
        names = [spec.name for spec in program.outputs]
        self._growing = [
            (x, (at := names.index(x.output)), moved_back(range(len(self.outputs[at].shape)), axis))
            for x in program.manifest.states
            if (axis := x.axis) is not None
        ]
        """Each growing state has its output's position, and the order that restores its axes."""
        self._axes = [state.axis for state, _, _ in self._growing]

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        given, tips = self._for_program(inputs)
        shapes, buffers, memories = self._program.output_shapes(given), {}, []
        for (state, position, _), tip in zip(self._growing, tips, strict=True):
            shape = shapes[position]
            memory = _claimed(tip, shape[0])
            if memory is None:
                memory = _reserved(shape, self.outputs[position])
            memories.append(memory)
            buffers[state.output] = memory[: shape[0]]
        outputs = self._program.run_reusing(given, buffers)
        for (state, _, order), memory in zip(self._growing, memories, strict=True):
            rows = outputs[state.output]
            outputs[state.output] = value = cast(
                _Appendable, rows.transpose(order).view(_Appendable)
            )
            value.rows, value.memory, value.axis, value.ticket = rows, memory, state.axis, [True]
        return outputs

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        return self._program.measure(self._for_program(inputs)[0])

    def _for_program(self, inputs: Mapping[str, object]) -> tuple[dict[str, Any], list[Any]]:
        """Returns the program's inputs, and each growing state if an earlier call has made it."""
        names = self._input_names
        given = dict[str, Any](checked_names(inputs, names, names))
        tips = [given[state.input] for state, _, _ in self._growing]
        if [getattr(tip, "axis", None) for tip in tips] == self._axes:
            given.update((x[0].input, tip.rows) for x, tip in zip(self._growing, tips, strict=True))
            return given, tips
        given = dict(zip(names, bind_inputs(self.inputs, given)[0], strict=True))
        for state, _, _ in self._growing:
            given[state.input] = np.moveaxis(given[state.input], state.axis or 0, 0)
        return given, [None] * len(tips)


def _claimed(tip: _Appendable | None, length: int) -> Array | None:
    """Returns the memory after a state, if it has the room and no other call has appended there."""
    if tip is None or len(tip.memory) < length:
        return None
    try:
        tip.ticket.pop()  # Threads cannot both succeed at this.
    except IndexError:
        return None
    return tip.memory


def _reserved(shape: tuple[int, ...], spec: TensorSpec) -> Array:
    row_bytes = math.prod(shape[1:]) * spec.dtype.itemsize
    rows = max(GROWTH * shape[0], LEAST_BYTES // max(row_bytes, 1))
    memory = aligned_bytes(rows * row_bytes, is_sparse=True)
    return memory.view(spec.dtype).reshape(rows, *shape[1:])
