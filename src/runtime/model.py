"""A compiled model, ready to run."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnopt import abi
from nnopt.abi import Context, KernelCall, TensorSpec
from nnopt.errors import InputError
from nnopt.runtime.inputs import Array, bind_inputs
from nnopt.runtime.library import Library
from nnopt.runtime.memory import Bytes, aligned_bytes, place_weights
from nnopt.runtime.pool import parallel_for_address, pool_address

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
"""ctypes releases the GIL for the length of such a call."""


@dataclass
class _Workspace:
    """All that one inference writes to, other than its outputs. Concurrent calls each have one."""

    context: ctypes.Array[ctypes.c_int64]
    buffers: ctypes.Array[ctypes.c_int64]
    memory: Bytes
    sizes: dict[str, int] | None = None
    """The values of the symbols for which the rest was last set up."""
    output_shapes: Sequence[tuple[int, ...]] = ()


class CompiledModel:
    """What `nnopt.compile` returns. Any number of threads may run it at once."""

    def __init__(
        self, code: bytes, manifest: abi.Manifest, weights: Sequence[Array], threads: int
    ) -> None:
        self._manifest, self._threads = manifest, threads
        exports = [abi.SIZES_FUNCTION, abi.RUN_FUNCTION]
        self._library = Library(code, exports, {abi.PARALLEL_FOR: parallel_for_address()})
        self._compute_sizes, self._run = (_Entry(self._library.address(name)) for name in exports)
        self._weights, self._weight_addresses = place_weights(weights)
        self._idle: list[_Workspace] = []

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._manifest.outputs

    @property
    def kernels(self) -> tuple[KernelCall, ...]:
        """The steps of one inference, in order."""
        return self._manifest.kernels

    @property
    def threads(self) -> int:
        return self._threads

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """The outputs by name, in the graph's order. They belong to the caller."""
        arrays, sizes = bind_inputs(self.inputs, inputs)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            if workspace.sizes != sizes:
                self._resize(workspace, sizes)
            return self._infer(workspace, arrays)
        finally:
            self._idle.append(workspace)

    def __call__(self, *inputs: object, **named: object) -> Array | tuple[Array, ...]:
        """Inputs in order or by name. Gives the one output, or a tuple of them."""
        names = [spec.name for spec in self.inputs]
        if len(inputs) > len(names):
            raise InputError(f"the model takes {len(names)} inputs, but was given {len(inputs)}")
        if twice := named.keys() & names[: len(inputs)]:
            raise InputError(f"input '{min(twice)}' was given twice")
        results = tuple(self.run(dict(zip(names, inputs, strict=False)) | named).values())
        return results[0] if len(results) == 1 else results

    def _new_workspace(self) -> _Workspace:
        table = [0] * (1 + len(self.inputs) + len(self.outputs)) + self._weight_addresses
        context = (ctypes.c_int64 * (Context.SYMBOLS + len(self._manifest.symbols)))()
        return _Workspace(context, (ctypes.c_int64 * len(table))(*table), aligned_bytes(0))

    def _resize(self, workspace: _Workspace, sizes: dict[str, int]) -> None:
        workspace.sizes, context = None, workspace.context
        context[Context.SYMBOLS :] = [sizes[name] for name in self._manifest.symbols]
        results = (ctypes.c_int64 * (2 + sum(len(spec.shape) for spec in self.outputs)))()
        if failed := self._compute_sizes(context, results):
            known = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise InputError(f"{self._manifest.conditions[failed - 1]}, with {known}")
        values = iter(results)
        arena, scratch = next(values), next(values)
        workspace.output_shapes = [tuple(next(values) for _ in spec.shape) for spec in self.outputs]
        if workspace.memory.size < arena + self._threads * scratch:
            workspace.memory = aligned_bytes(arena + self._threads * scratch)
        workspace.buffers[0] = start = workspace.memory.ctypes.data
        context[Context.SCRATCH], context[Context.SCRATCH_STRIDE] = start + arena, scratch
        workspace.sizes = sizes

    def _infer(self, workspace: _Workspace, inputs: Sequence[Array]) -> dict[str, Array]:
        context, pairs = workspace.context, zip(self.outputs, workspace.output_shapes, strict=True)
        try:
            outputs = {spec.name: np.empty(shape, spec.dtype) for spec, shape in pairs}
        except (MemoryError, ValueError) as error:
            raise InputError(f"there is no memory for the outputs: {error}") from error
        for position, array in enumerate([*inputs, *outputs.values()], start=1):
            workspace.buffers[position] = array.ctypes.data
        context[Context.POOL], context[Context.FAULT] = pool_address(self._threads), 0
        if failed := self._run(context, workspace.buffers):
            raise InputError(
                f"{_culprit(self.kernels[failed - 1])}: index {context[Context.FAULT_INDEX]} "
                f"is out of range for an axis of size {context[Context.FAULT_EXTENT]}"
            )
        return outputs


def _culprit(kernel: KernelCall) -> str:
    names = [name for op in kernel.ops if op.get("op") == "gather" for name in op["sources"]]
    return (
        "node " + " or ".join(f"'{name}'" for name in names) if names else f"kernel {kernel.name}"
    )
