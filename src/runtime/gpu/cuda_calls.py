"""The calls of the CUDA driver that pycuda lacks: graphs, and those about others' arrays.

A graph's node needs the handle of its kernel, which pycuda does not give out. So kernels are
loaded and launched here too. The names and the structures are those of CUDA 13's `cuda.h`.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache

from nnopt.support.system import CUDA_DRIVER

_FUNCTION_MAX_THREADS_PER_BLOCK, _FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 0, 8
_JIT_ERROR_LOG_BUFFER, _JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 5, 6
_LAUNCH_PARAM_END, _LAUNCH_PARAM_BUFFER_POINTER, _LAUNCH_PARAM_BUFFER_SIZE = 0, 1, 2
_MEMORY_TYPE_DEVICE = 2
_POINTER_DEVICE_ORDINAL = 9


class DriverError(Exception):
    """A call has failed. The device turns this into a `DeviceError`, as it does pycuda's errors."""


def _fields(kind: type, names: str, prefix: str = "") -> list[tuple[str, type]]:
    return [(prefix + name, kind) for name in names.split()]


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2, for a grid and blocks of one dimension."""

    _fields_ = (
        ("func", c_void_p),
        *_fields(c_uint, "gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes"),
        *_fields(c_void_p, "kernelParams extra kern ctx"),
    )

    def __init__(self, kernel: Kernel, blocks: int, threads: int, arguments: bytes) -> None:
        # The structure holds only addresses, so these keep alive what it points at.
        self._kernel = kernel
        self._arguments = ctypes.create_string_buffer(arguments, len(arguments))
        self._size = c_size_t(len(arguments))
        self._extra = (c_void_p * 5)(
            *(_LAUNCH_PARAM_BUFFER_POINTER, ctypes.addressof(self._arguments)),
            *(_LAUNCH_PARAM_BUFFER_SIZE, ctypes.addressof(self._size)),
            _LAUNCH_PARAM_END,
        )
        shape = blocks, 1, 1, threads, 1, 1, kernel.shared_bytes
        super().__init__(kernel.handle, *shape, extra=ctypes.addressof(self._extra))

    def launch(self, stream: int) -> None:
        shape = self.gridDimX, 1, 1, self.blockDimX, 1, 1
        _call("cuLaunchKernel", self.func, *shape, self.sharedMemBytes, stream, None, self.extra)


def _copy_side(prefix: str) -> list[tuple[str, type]]:
    return [
        *_fields(c_size_t, "XInBytes Y Z LOD", prefix),
        (f"{prefix}MemoryType", c_int),
        (f"{prefix}Host", c_void_p),
        (f"{prefix}Device", c_uint64),
        *_fields(c_void_p, "Array Reserved", prefix),
        *_fields(c_size_t, "Pitch Height", prefix),
    ]


class CopyNode(ctypes.Structure):
    """CUDA_MEMCPY3D_v2, for one row of bytes within the device."""

    _fields_ = (
        *_copy_side("src"),
        *_copy_side("dst"),
        *_fields(c_size_t, "WidthInBytes Height Depth"),
    )

    def __init__(self, destination: int, source: int, size: int) -> None:
        super().__init__(dstDevice=destination, srcDevice=source, WidthInBytes=size)
        self.srcMemoryType = self.dstMemoryType = _MEMORY_TYPE_DEVICE
        self.Height = self.Depth = 1


class FillNode(ctypes.Structure):
    """CUDA_MEMSET_NODE_PARAMS, for one row of 32-bit words."""

    _fields_ = (
        ("dst", c_uint64),
        ("pitch", c_size_t),
        *_fields(c_uint, "value elementSize"),
        *_fields(c_size_t, "width height"),
    )

    def __init__(self, address: int, value: int, count: int) -> None:
        super().__init__(dst=address, value=value, elementSize=4, width=count, height=1)


class Event:
    """A point in a stream, or a node of a graph, at which the device notes the time."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        _call("cuEventCreate", byref(self.handle), 0)
        weakref.finalize(self, _driver().cuEventDestroy_v2, self.handle).atexit = False

    def record(self, stream: int) -> None:
        _call("cuEventRecord", self.handle, stream)

    def seconds_since(self, start: Event) -> float:
        _call("cuEventElapsedTime", byref(milliseconds := c_float()), start.handle, self.handle)
        return milliseconds.value / 1000


Node = KernelNode | CopyNode | FillNode | Event

_HANDLE = POINTER(c_void_p)
_NEW_NODE: list[type] = [_HANDLE, c_void_p, _HANDLE, c_size_t]

SIGNATURES: dict[str, list[type]] = {
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuModuleLoadDataEx": [_HANDLE, c_char_p, c_uint, POINTER(c_int), _HANDLE],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuModuleUnload": [c_void_p],
    "cuFuncGetAttribute": [POINTER(c_int), c_int, c_void_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuGraphCreate": [_HANDLE, c_uint],
    "cuGraphAddKernelNode_v2": [*_NEW_NODE, POINTER(KernelNode)],
    "cuGraphAddMemcpyNode": [*_NEW_NODE, POINTER(CopyNode), c_void_p],
    "cuGraphAddMemsetNode": [*_NEW_NODE, POINTER(FillNode), c_void_p],
    "cuGraphAddEventRecordNode": [*_NEW_NODE, c_void_p],
    "cuGraphInstantiateWithFlags": [_HANDLE, c_void_p, c_uint64],
    "cuGraphExecKernelNodeSetParams_v2": [c_void_p, c_void_p, POINTER(KernelNode)],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuPointerGetAttribute": [POINTER(c_int), c_int, c_uint64],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
}


@cache
def _driver() -> ctypes.CDLL:
    """Return the driver's library, which pycuda has loaded already."""
    library = ctypes.CDLL(CUDA_DRIVER)
    for name, arguments in SIGNATURES.items():
        if hasattr(library, name):
            getattr(library, name).argtypes = arguments
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise DriverError(f"{name} failed: {text.value.decode() if text.value else status}")


def wait_for_stream(stream: int) -> None:
    _call("cuStreamSynchronize", stream)


def device_of(address: int) -> int:
    _call("cuPointerGetAttribute", byref(ordinal := c_int()), _POINTER_DEVICE_ORDINAL, address)
    return ordinal.value


class Module:
    """PTX that the driver has compiled for the current context, whose handle is `context`."""

    def __init__(self, context: int, ptx: bytes) -> None:
        self._handle, log = c_void_p(), ctypes.create_string_buffer(4096)
        options = (c_int * 2)(_JIT_ERROR_LOG_BUFFER, _JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log) - 1)
        try:
            _call("cuModuleLoadDataEx", byref(self._handle), ptx, len(options), options, values)
        except DriverError as error:
            complaint = log.value.decode(errors="replace").strip()
            raise DriverError(f"{error}: {complaint}" if complaint else str(error)) from None
        weakref.finalize(self, _unload, context, self._handle).atexit = False

    def kernel(self, name: str, shared_bytes: int) -> Kernel:
        _call("cuModuleGetFunction", byref(handle := c_void_p()), self._handle, name.encode())
        _call(
            "cuFuncGetAttribute", byref(limit := c_int()), _FUNCTION_MAX_THREADS_PER_BLOCK, handle
        )
        if shared_bytes:
            _call("cuFuncSetAttribute", handle, _FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        return Kernel(self, handle, limit.value, shared_bytes)


def _unload(context: int, module: c_void_p) -> None:
    # A model that failed to load is dropped with its exception, when no context is current.
    if not _driver().cuCtxPushCurrent_v2(context):
        _driver().cuModuleUnload(module)
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


@dataclass(frozen=True)
class Kernel:
    module: Module
    handle: c_void_p
    max_threads: int
    shared_bytes: int


def has_graphs() -> bool:
    """Tell whether the driver has the calls that `Graph` makes, which came with CUDA 12."""
    return hasattr(_driver(), "cuGraphAddKernelNode_v2")


class Graph:
    """Nodes that run one after another. Calling it queues them all with one call of the driver.

    It is not captured from a stream, because during a capture any other thread's wait for the
    whole device fails.
    """

    def __init__(self, context: int, stream: int, nodes: Iterable[Node]) -> None:
        self._stream, self._executable = stream, c_void_p()
        self._nodes: list[c_void_p] = []
        _call("cuGraphCreate", byref(graph := c_void_p()), 0)
        # An update names a node of this graph, so it lives as long as the executable one.
        weakref.finalize(self, _driver().cuGraphDestroy, graph).atexit = False
        for node in nodes:
            after = (byref(self._nodes[-1]), 1) if self._nodes else (None, 0)
            place = (byref(added := c_void_p()), graph, *after)
            match node:
                case KernelNode():
                    _call("cuGraphAddKernelNode_v2", *place, node)
                case CopyNode():
                    _call("cuGraphAddMemcpyNode", *place, node, context)
                case FillNode():
                    _call("cuGraphAddMemsetNode", *place, node, context)
                case Event():
                    _call("cuGraphAddEventRecordNode", *place, node.handle)
            self._nodes.append(added)
        _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, 0)
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._executable).atexit = False

    def __call__(self) -> None:
        _call("cuGraphLaunch", self._executable, self._stream)

    def update(self, position: int, node: KernelNode) -> None:
        """Give a kernel's node another grid and other arguments. Queued runs keep the old ones."""
        _call("cuGraphExecKernelNodeSetParams_v2", self._executable, self._nodes[position], node)
