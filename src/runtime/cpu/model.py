"""A compiled program, ready to run."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from nnopt import abi
from nnopt.abi import Context, Lap
from nnopt.abi.entropy import draw_entropy
from nnopt.names import Outputs
from nnopt.runtime.callable import Model
from nnopt.runtime.cpu.counter import counter_address, host_counter
from nnopt.runtime.cpu.library import Library
from nnopt.runtime.cpu.pool import pool_address, pool_functions
from nnopt.runtime.cpu.workspace import Workspace
from nnopt.runtime.faults import bad_index, failed_condition, too_large
from nnopt.runtime.inputs import Array, bind_inputs
from nnopt.runtime.interruption import may_be_stopped
from nnopt.runtime.measurement import Measurement
from nnopt.runtime.memory import address_of

if TYPE_CHECKING:
    from nnopt.runtime.cpu.native import NativeProgram

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
"""ctypes releases the GIL for the length of such a call."""


class CompiledModel(Model):
    manifest: abi.Manifest

    def __init__(self, program: NativeProgram) -> None:
        manifest = self.manifest = program.manifest
        self.inputs, self.outputs = manifest.inputs, manifest.outputs
        self.kernels, self.threads = manifest.kernels, program.threads
        self._weights, self.weight_bytes = program.weights, program.weights.block.size
        exports = [abi.SIZES_FUNCTION, abi.RUN_FUNCTION]
        exports += [abi.TIMED_FUNCTION] * manifest.timed
        self._pool_code = program.pool_code
        self._library = Library(program.objects, exports, pool_functions(program.pool_code))
        entries = [_Entry(self._library.address(name)) for name in exports]
        self._compute_sizes, self._run, self._run_timed = entries[0], entries[1], entries[-1]
        ranks = (len(spec.shape) for spec in self.outputs)
        self._shape_starts = list(itertools.accumulate(ranks, initial=2))
        self._output_names = [spec.name for spec in self.outputs]
        self._idle: list[Workspace] = []
        self._run_numbers = itertools.count()

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        return self.run_reusing(inputs, {})

    def run_reusing(
        self, inputs: Mapping[str, object], buffers: Mapping[str, Array]
    ) -> dict[str, Array]:
        workspace = self._take_workspace()
        try:
            return self._run_in(workspace, inputs, buffers, self._run)
        finally:
            self._release(workspace)

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        total = 0.0

        def run_timed(*args: object) -> int:
            nonlocal total
            started = time.perf_counter()
            status: int = self._run_timed(*args)
            total = time.perf_counter() - started
            return status

        workspace = self._take_workspace()
        try:
            workspace.times[:] = 0
            workspace.context[Context.COUNTER] = counter_address()
            self._run_in(workspace, inputs, {}, run_timed)
            laps, sizes = workspace.times[abi.FIRST_KERNEL_ROW :].copy(), self._sizes(workspace)
        finally:
            self._release(workspace)
        if not self.manifest.timed:
            return Measurement(total_seconds=total, sizes=sizes)
        counter = host_counter()
        return Measurement(
            seconds=(laps[:, Lap.NANOSECONDS] / 1e9).tolist(),
            counts=laps[:, Lap.COUNT].tolist() if counter else None,
            counter=counter,
            clock="clock_gettime",
            calls=laps[:, Lap.CALLS].tolist(),
            total_seconds=total,
            sizes=sizes,
        )

    def kernel_seconds(self, inputs: Mapping[str, object]) -> list[float]:
        return list(self.measure(inputs).seconds or ())

    def _sizes(self, workspace: Workspace) -> dict[str, int]:
        names = enumerate(
            self.manifest.symbols + self.manifest.data_dependent_symbols, Context.SYMBOLS
        )
        return {name: workspace.context[word] for word, name in names}

    def _take_workspace(self) -> Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return Workspace(self.manifest, self._weights.addresses, self.threads)

    def _release(self, workspace: Workspace) -> None:
        if workspace.errors:  # Its callback is spent, so it is dropped.
            workspace.errors.clear()  # An error's traceback would keep it alive in a cycle.
        else:
            self._idle.append(workspace)

    def _run_in(
        self,
        workspace: Workspace,
        inputs: Mapping[str, object],
        buffers: Mapping[str, Array],
        entry: Callable[..., int],
    ) -> dict[str, Array]:
        arrays, sizes = bind_inputs(self.inputs, inputs)
        if workspace.sizes != sizes:
            workspace.sizes = None
            for position, name in enumerate(self.manifest.symbols):
                workspace.context[Context.SYMBOLS + position] = sizes[name]
            workspace.reserve(*self._find_sizes(workspace))
            workspace.sizes = sizes
        outputs = self._infer(workspace, arrays, buffers, entry)
        return Outputs(zip(self._output_names, outputs, strict=True))

    def _find_sizes(self, workspace: Workspace) -> tuple[int, int]:
        """Note the outputs' shapes, and give the sizes of the arena and of the scratch memory."""
        results = (ctypes.c_int64 * self._shape_starts[-1])()
        self._check(self._compute_sizes(workspace.context, results), workspace)
        values = tuple(results[:])
        if min(values) < 0:  # The run will fail, at a guard or at a condition that waits for one.
            values = tuple(max(size, 0) for size in values)
        workspace.output_shapes = [values[a:b] for a, b in itertools.pairwise(self._shape_starts)]
        return values[0], values[1]

    def _infer(
        self,
        workspace: Workspace,
        inputs: Sequence[Array],
        buffers: Mapping[str, Array],
        entry: Callable[..., int],
    ) -> list[Array]:
        workspace.outputs.begin_run()
        context, published = workspace.context, self.manifest.data_dependent_outputs
        outputs = [
            self._allocate(workspace, position, (0,) if position in published else shape, buffers)
            for position, shape in enumerate(workspace.output_shapes)
        ]
        addresses: list[ctypes.c_int64 | int] = list(map(address_of, (*inputs, *outputs)))
        workspace.buffers[1 : 1 + len(addresses)] = addresses
        context[Context.POOL] = pool_address(self._pool_code, self.threads)
        context[Context.FAULT] = 0
        context[Context.RUN_NUMBER] = next(self._run_numbers)
        context[Context.POLL] = workspace.poll.address if may_be_stopped() else 0
        if self.manifest.needs_entropy:
            context[Context.ENTROPY] = draw_entropy()
        self._check(entry(context, workspace.buffers), workspace)
        if published:
            self._find_sizes(workspace)
        for position in published:
            shape = workspace.output_shapes[position]
            output = outputs[position] = self._allocate(workspace, position, shape, buffers)
            ctypes.memmove(
                address_of(output), workspace.buffers[1 + len(inputs) + position], output.nbytes
            )
        return outputs

    def _allocate(
        self,
        workspace: Workspace,
        position: int,
        shape: tuple[int, ...],
        buffers: Mapping[str, Array],
    ) -> Array:
        spec = self.outputs[position]
        given = buffers.get(spec.name)
        if (
            given is not None
            and given.flags.carray
            and (given.shape, given.dtype) == (shape, spec.dtype)
        ):
            return given
        return workspace.outputs.empty(shape, spec.dtype)

    def _check(self, status: int, workspace: Workspace) -> None:
        if status == 0:
            return
        context = workspace.context
        if workspace.errors:
            raise workspace.errors[0]
        if status == abi.NO_MEMORY:
            raise too_large()
        if status > 0:
            index, extent = context[Context.FAULT_INDEX], context[Context.FAULT_EXTENT]
            raise bad_index(self.kernels[status - 1], index, extent)
        raise failed_condition(self.manifest.conditions[-status - 1], self._sizes(workspace))
