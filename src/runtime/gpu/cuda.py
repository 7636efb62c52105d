"""NVIDIA GPUs through pycuda, on the primary context that PyTorch and CuPy use too."""

from __future__ import annotations

import ctypes
import itertools
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.errors import DeviceError, InputError
from nnopt.runtime.gpu import cuda_calls as calls
from nnopt.runtime.gpu.cuda_arrays import Described, DeviceArray, Pointer, interface_of
from nnopt.runtime.gpu.cuda_driver import find_device, pycuda
from nnopt.runtime.gpu.device import BlockSize, Command, Device, Recording, Resident, Scalar
from nnopt.runtime.inputs import Array, convert
from nnopt.runtime.memory import Bytes

ALIGNMENT = 256
"""This matches cuMemAlloc, so that a warp's loads span no more cache lines than they must."""

STAGING_BYTES = 32 << 20
CHUNK_BYTES = 2 << 20
"""While one chunk travels, the host copies the next."""

MOST_IDLE_BYTES = 256 << 20
"""The pool keeps at most this many bytes of results that their callers have dropped."""

_NON_BLOCKING = 1
"""A blocking stream would take turns with the default stream, which other libraries use."""


@dataclass(frozen=True)
class _Work:
    """A command that can be queued by itself, or as these nodes of a graph."""

    queue: Command
    nodes: Sequence[calls.Node]

    def __call__(self) -> None:
        self.queue()


class _GraphRecording(Recording):
    def __init__(self, context: int, stream: int, work: Sequence[_Work]) -> None:
        self._graph = calls.Graph(context, stream, (node for x in work for node in x.nodes))
        self._starts = [*itertools.accumulate((len(x.nodes) for x in work), initial=0)]

    def __call__(self) -> None:
        self._graph()

    def replace(self, position: int, launch: Command) -> None:
        assert isinstance(launch, _Work) and isinstance(launch.nodes[0], calls.KernelNode)
        self._graph.update(self._starts[position], launch.nodes[0])


def describe(ordinal: int) -> tuple[int, int]:
    """Return a device's architecture, such as 90, and its multiprocessors. It makes no context."""
    device = find_device(ordinal)
    major, minor = device.compute_capability()
    return 10 * major + minor, device.multiprocessor_count


_opened: dict[int, CudaDevice] = {}
_opening = threading.Lock()


def open_device(ordinal: int) -> CudaDevice:
    with _opening:
        if ordinal not in _opened:
            _opened[ordinal] = CudaDevice(ordinal)
        return _opened[ordinal]


class CudaDevice(Device[Pointer, calls.Kernel]):
    clock = "CUDA events"

    def __init__(self, ordinal: int) -> None:
        device, self._cuda = find_device(ordinal), pycuda()
        super().__init__(device.name())
        self._ordinal, self._is_alone = ordinal, self._cuda.Device.count() == 1
        with self._translated():
            self._context = device.retain_primary_context()
        with self.entered():
            self._stream = self._cuda.Stream(_NON_BLOCKING)
            self._staging: Bytes = self._cuda.pagelocked_empty(STAGING_BYTES, np.uint8)
            self._results = self._cuda.DeviceMemoryPool()
        self._staged = 0
        self._arriving: list[tuple[Bytes, Bytes]] = []
        # The driver cleans up at exit. pycuda can do so only on the thread that came here first.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @contextmanager
    def entered(self) -> Iterator[None]:
        # Contexts are per thread, and popping leaves the thread with the one that it had.
        with self._translated():
            self._context.push()
            try:
                yield
            finally:
                self._cuda.Context.pop()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (self._cuda.Error, calls.DriverError) as error:
            raise DeviceError(f"CUDA failed on {self.name}: {error}") from error

    def load(self, code: bytes, blocks: Mapping[str, BlockSize]) -> dict[str, calls.Kernel]:
        try:
            module = calls.Module(self._context.handle, code)
        except calls.DriverError as error:
            raise DeviceError(
                f"{self.name} cannot load the kernels ({error}); compile the model for the "
                "target cuda on this machine, and if that fails too, update the driver"
            ) from error
        kernels = {name: module.kernel(name, x.shared_bytes) for name, x in blocks.items()}
        for name, kernel in kernels.items():
            if (threads := blocks[name].threads) > kernel.max_threads:
                raise self.too_many_threads(name, threads, kernel.max_threads)
        return kernels

    def allocate(self, sizes: Sequence[int]) -> list[Pointer]:
        """Carve all the buffers out of one allocation."""
        if not sizes:
            return []
        rounded = (size + -size % ALIGNMENT for size in sizes)
        *offsets, total = itertools.accumulate(rounded, initial=0)
        self._results.free_held()
        block = self._take(self._cuda.mem_alloc, total)
        return [Pointer(int(block) + offset, block) for offset in offsets]

    def _take(self, allocator: Callable[[int], Any], size: int) -> Any:
        try:
            return allocator(max(size, 1))
        except self._cuda.MemoryError:
            raise self.no_memory(size, f"{self._cuda.mem_get_info()[0]:,} are free") from None

    def launch(
        self, kernel: calls.Kernel, blocks: int, threads: int, arguments: Sequence[Pointer | Scalar]
    ) -> Command:
        # PTX aligns each parameter to its own size, as C does.
        formats = "".join("P" if isinstance(x, Pointer) else x.dtype.char for x in arguments)
        values = (x.address if isinstance(x, Pointer) else x for x in arguments)
        node = calls.KernelNode(kernel, blocks, threads, struct.pack(formats, *values))
        return _Work(partial(node.launch, self._stream.handle), [node])

    def copy(self, destination: Pointer, source: Pointer, size: int, offset: int = 0) -> Command:
        copy = destination.address + offset, source.address, size
        queue = partial(self._cuda.memcpy_dtod_async, *copy, self._stream)
        return _Work(queue, [calls.CopyNode(*copy)])

    def set_word(self, memory: Pointer, value: int) -> Command:
        high, low = divmod(value, 1 << 32)
        fills = [(memory.address, high, 2)] + [(memory.address, low, 1)] * (low != high)

        def store() -> None:
            for fill in fills:
                self._cuda.memset_d32_async(*fill, self._stream)

        return _Work(store, [calls.FillNode(*fill) for fill in fills])

    def upload(self, memory: Pointer, data: Bytes) -> None:
        for start, chunk, staged in self._chunks(data):
            staged[:] = chunk
            self._cuda.memcpy_htod_async(memory.address + start, staged, self._stream)

    def download(self, data: Bytes, memory: Pointer) -> None:
        for start, chunk, staged in self._chunks(data):
            self._cuda.memcpy_dtoh_async(staged, memory.address + start, self._stream)
            self._arriving.append((chunk, staged))

    def _chunks(self, data: Bytes) -> Iterator[tuple[int, Bytes, Bytes]]:
        """Yield each chunk with page-locked memory that nothing queued is using."""
        for start in range(0, data.size, CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            if self._staged + chunk.size > STAGING_BYTES:
                self.finish()
            place, self._staged = self._staged, self._staged + chunk.size + -chunk.size % ALIGNMENT
            yield start, chunk, self._staging[place : place + chunk.size]

    def finish(self) -> None:
        arriving, self._arriving = self._arriving, []
        self._stream.synchronize()
        for chunk, staged in arriving:
            chunk[:] = staged
        self._staged = 0

    def timed(self, launch: Command) -> tuple[calls.Event, calls.Event]:
        # Queued one by one, the events would also time the host, which outlasts most kernels.
        events = calls.Event(), calls.Event()
        start, end = (_Work(partial(x.record, self._stream.handle), [x]) for x in events)
        self.record([start, launch, end])()
        return events

    def seconds(self, timed: tuple[calls.Event, calls.Event]) -> float:
        return timed[1].seconds_since(timed[0])

    def record(self, commands: Sequence[Command]) -> Recording:
        work = [command for command in commands if isinstance(command, _Work)]
        if len(work) == len(commands) > 0 and calls.has_graphs():
            try:
                return _GraphRecording(self._context.handle, self._stream.handle, work)
            except calls.DriverError as error:
                message = f"kernels are launched one by one, as no CUDA graph was made: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return super().record(commands)

    def owns(self, value: object) -> bool:
        return interface_of(value) is not None

    def accept(self, spec: TensorSpec, value: object) -> Array | Resident[Pointer]:
        if (interface := interface_of(value)) is None:
            return convert(spec, value)
        given = Described.of(spec.name, interface)
        if isinstance(value, DeviceArray):  # The interface has no names for the narrow types.
            given = replace(given, dtype=value.dtype)
        elif spec.dtype.name == "bfloat16" and given.dtype.str[1:] == "V2":  # PyTorch's spelling.
            given = replace(given, dtype=spec.dtype)
        with self.active():
            self._check_is_here(spec.name, given)
            if "stream" not in interface:
                self._cuda.Context.synchronize()  # PyTorch does not say which stream writes it.
            elif interface["stream"] is not None:
                calls.wait_for_stream(interface["stream"])
            if given.is_dense and given.dtype == spec.dtype:
                return Resident(Pointer(given.address, value), given.shape, given.dtype)
            array = given.on_host(self)
        return convert(spec, array)

    def _check_is_here(self, name: str, given: Described) -> None:
        """The driver would copy from another device, but without waiting for its kernels."""
        if self._is_alone or 0 in given.shape:
            return
        if (there := calls.device_of(given.address)) != self._ordinal:
            raise InputError(
                f"input '{name}' is on CUDA device {there}, and the model is on {self._ordinal}; "
                f"move the array, or compile the model for the target cuda:{there}"
            )

    def export(self, tensor: Resident[Pointer]) -> DeviceArray:
        # cuMemAlloc takes longer than a small model does, so results come from a pool.
        pool = self._results
        if pool.managed_bytes - pool.active_bytes > MOST_IDLE_BYTES:
            pool.free_held()
        elif pool.held_blocks:
            self._cuda.Context.synchronize()  # Any stream may still be reading an earlier result.
        block = self._take(pool.allocate, tensor.nbytes)
        memory = Pointer(int(block), block)
        if tensor.nbytes:
            self.copy(memory, tensor.memory, tensor.nbytes)()
        return DeviceArray(self, replace(tensor, memory=memory))
