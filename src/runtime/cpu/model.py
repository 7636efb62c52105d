"""A compiled program, ready to run."""

from __future__ import annotations

import ctypes
import itertools
import operator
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
from nnopt.runtime.cpu.workspace import Dimensions, Workspace
from nnopt.runtime.faults import bad_index, failed_condition, too_large
from nnopt.runtime.inputs import Array, bind_inputs, ready_inputs
from nnopt.runtime.interruption import may_be_stopped
from nnopt.runtime.measurement import Measurement
from nnopt.runtime.memory import store_addresses

if TYPE_CHECKING:
    from nnopt.runtime.cpu.native import NativeProgram

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
"""ctypes releases the GIL for the length of such a call."""

# Every run writes these words, and looking up an enum's member would take longer than that.
_POOL, _FAULT, _RUN_NUMBER, _POLL = map(
    int, (Context.POOL, Context.FAULT, Context.RUN_NUMBER, Context.POLL)
)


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

    def output_shapes(self, inputs: Mapping[str, object]) -> Sequence[tuple[int, ...]]:
        """Return the shapes that a run on these inputs would give, unless data decides them."""
        workspace = self._take_workspace()
        try:
            return self._bind(workspace, inputs)[1].output_shapes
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
        """Run once. A small model spends most of its time here, so repeated work is kept out."""
        arrays, shapes = ready_inputs(self.inputs, inputs)
        dimensions = workspace.known.get(shapes)
        if arrays is None or dimensions is None:
            arrays, dimensions = self._bind(workspace, inputs)
        if dimensions is not workspace.current:
            workspace.switch_to(dimensions)
        workspace.outputs.begin_run()
        if buffers:
            outputs = self._outputs_in(buffers, dimensions)
        else:
            outputs = [*map(operator.call, dimensions.allocators)]
        store_addresses(workspace.buffers, 1, arrays + outputs)
        context = workspace.context
        context[_POOL] = pool_address(self._pool_code, self.threads)
        context[_FAULT] = 0
        context[_RUN_NUMBER] = next(self._run_numbers)
        context[_POLL] = workspace.poll.address if may_be_stopped() else 0
        if self.manifest.needs_entropy:
            context[Context.ENTROPY] = draw_entropy()
        if status := entry(workspace.context_address, workspace.buffers_address):
            raise self._failure(status, workspace)
        if self.manifest.data_dependent_outputs:
            self._copy_data_dependent(workspace, outputs, buffers)
        return Outputs(zip(self._output_names, outputs))  # noqa: B905 - a keyword costs time.

    def _bind(
        self, workspace: Workspace, inputs: Mapping[str, object]
    ) -> tuple[list[Array], Dimensions]:
        """Check and convert the inputs, and find what follows from their shapes."""
        arrays, sizes = bind_inputs(self.inputs, inputs)
        shapes = tuple([x.shape for x in arrays])
        if (dimensions := workspace.known.get(shapes)) is None:
            symbols = [sizes[name] for name in self.manifest.symbols]
            workspace.set_symbols(symbols)
            arena, scratch, output_shapes = self._find_sizes(workspace)
            late, allocator = self.manifest.data_dependent_outputs, workspace.outputs.allocator
            allocators = [
                allocator((0,) if position in late else shape, self.outputs[position].dtype)
                for position, shape in enumerate(output_shapes)
            ]
            dimensions = Dimensions(symbols, arena, scratch, output_shapes, allocators)
            workspace.remember(shapes, dimensions)
        return arrays, dimensions

    def _find_sizes(self, workspace: Workspace) -> tuple[int, int, list[tuple[int, ...]]]:
        """Return the sizes of the arena and of one thread's scratch, and the outputs' shapes."""
        results = (ctypes.c_int64 * self._shape_starts[-1])()
        if status := self._compute_sizes(workspace.context_address, results):
            raise self._failure(status, workspace)
        values = tuple(results[:])
        if min(values) < 0:  # The run will fail, at a guard or at a condition that waits for one.
            values = tuple(max(size, 0) for size in values)
        shapes = [values[a:b] for a, b in itertools.pairwise(self._shape_starts)]
        return values[0], values[1], shapes

    def _outputs_in(self, buffers: Mapping[str, Array], dimensions: Dimensions) -> list[Array]:
        """Return the caller's buffers wherever they fit, and new arrays for the other outputs."""
        outputs = []
        for position, shape in enumerate(dimensions.output_shapes):
            given = _fitting_buffer(self.outputs[position], shape, buffers)
            if given is None or position in self.manifest.data_dependent_outputs:
                given = dimensions.allocators[position]()
            outputs.append(given)
        return outputs

    def _copy_data_dependent(
        self, workspace: Workspace, outputs: list[Array], buffers: Mapping[str, Array]
    ) -> None:
        """Fetch the outputs whose sizes the run has decided, which it left in its heap slots."""
        _, _, shapes = self._find_sizes(workspace)
        for position in self.manifest.data_dependent_outputs:
            spec, shape = self.outputs[position], shapes[position]
            if (output := _fitting_buffer(spec, shape, buffers)) is None:
                output = workspace.outputs.allocator(shape, spec.dtype)()
            source = workspace.buffers[1 + len(self.inputs) + position]
            ctypes.memmove(output.ctypes.data, source, output.nbytes)
            outputs[position] = output

    def _failure(self, status: int, workspace: Workspace) -> BaseException:
        context = workspace.context
        if workspace.errors:
            return workspace.errors[0]
        if status == abi.NO_MEMORY:
            return too_large()
        if status > 0:
            index, extent = context[Context.FAULT_INDEX], context[Context.FAULT_EXTENT]
            return bad_index(self.kernels[status - 1], index, extent)
        return failed_condition(self.manifest.conditions[-status - 1], self._sizes(workspace))


def _fitting_buffer(
    spec: abi.TensorSpec, shape: tuple[int, ...], buffers: Mapping[str, Array]
) -> Array | None:
    given = buffers.get(spec.name)
    if given is None or not given.flags.carray or (given.shape, given.dtype) != (shape, spec.dtype):
        return None
    return given
