"""The few calls of the CUDA driver that pycuda lacks: graphs, and those about others' arrays."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_ulonglong, c_void_p
from functools import cache

from nnopt.errors import DeviceError
from nnopt.runtime.gpu.device import Command
from nnopt.support.system import CUDA_DRIVER

_CAPTURE_MODE_RELAXED = 2
"""The other modes forbid calls such as cuMemFree meanwhile, which other libraries may make."""

_POINTER_DEVICE_ORDINAL = 9

_SIGNATURES: dict[str, list[type]] = {
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, POINTER(c_void_p)],
    "cuGraphInstantiateWithFlags": [POINTER(c_void_p), c_void_p, c_ulonglong],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuPointerGetAttribute": [POINTER(c_int), c_int, c_ulonglong],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
}


@cache
def _driver() -> ctypes.CDLL:
    """Return the driver's library, which pycuda has loaded already."""
    library = ctypes.CDLL(CUDA_DRIVER)
    for name, arguments in _SIGNATURES.items():
        if hasattr(library, name):
            getattr(library, name).argtypes = arguments
    return library


def _call(name: str, *arguments: object) -> None:
    if not hasattr(_driver(), name):
        raise DeviceError(f"the CUDA driver is too old to have {name}")
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise DeviceError(f"{name} failed: {text.value.decode() if text.value else status}")


def wait_for_stream(stream: int) -> None:
    _call("cuStreamSynchronize", stream)


def device_of(address: int) -> int:
    _call("cuPointerGetAttribute", byref(ordinal := c_int()), _POINTER_DEVICE_ORDINAL, address)
    return ordinal.value


class CudaGraph:
    """Commands captured from a stream. Calling it queues them all with one call of the driver."""

    def __init__(self, stream: int, commands: Sequence[Command]) -> None:
        self._stream, self._executable = stream, c_void_p()
        graph = c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _CAPTURE_MODE_RELAXED)
        try:
            try:
                for command in commands:
                    command()
            finally:
                _call("cuStreamEndCapture", stream, byref(graph))
            _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, 0)
        finally:
            if graph:
                _call("cuGraphDestroy", graph)

    def __call__(self) -> None:
        _call("cuGraphLaunch", self._executable, self._stream)

    def __del__(self) -> None:
        if self._executable:
            _driver().cuGraphExecDestroy(self._executable)
