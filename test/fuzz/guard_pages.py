"""Running models with every buffer against inaccessible pages, so that a stray access is fatal.

A buffer can touch the guard at only one of its ends, so each build chooses one. Inputs and
weights are read-only. Outputs and the arena start out as NaN, which exposes a read before a write.
"""

import ctypes
import math
import mmap
import resource
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np

from nnopt.errors import InputError
from nnopt.runtime.cpu import workspace
from nnopt.runtime.cpu.outputs import OutputPool
from nnopt.runtime.gpu.opencl import OpenClDevice
from nnopt.runtime.memory import Weights

GUARD = 1 << 20
LARGEST_POISONED = 1 << 24
GPU_ALIGNMENT = 16
"""What kernels may assume. An overrun by less than this is for Oclgrind to find."""
_PROT_NONE = 0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@dataclass(frozen=True)
class Guards:
    at_end: bool

    def bytes(self, size):
        inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            memory = mmap.mmap(-1, GUARD + inside + GUARD, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise InputError(f"there is no memory for {size:,} bytes") from error
        whole = np.frombuffer(memory, np.uint8)
        _protect(whole.ctypes.data, GUARD, _PROT_NONE)
        _protect(whole.ctypes.data + GUARD + inside, GUARD, _PROT_NONE)
        array = np.frombuffer(memory, np.uint8, size, GUARD + (inside - size) * self.at_end)
        if size <= LARGEST_POISONED:
            array[:] = 0xFF
        return array

    def empty(self, shape, dtype):
        return self.bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def read_only_copy(self, array):
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        if copy.size:
            slack = copy.ctypes.data % mmap.PAGESIZE
            _protect(copy.ctypes.data - slack, slack + copy.nbytes, mmap.PROT_READ)
        return copy

    def run(self, compiled, feeds):
        outputs = compiled.run({name: self.read_only_copy(x) for name, x in feeds.items()})
        return {name: np.copy(x) if isinstance(x, np.ndarray) else x for name, x in outputs.items()}

    @contextmanager
    def installed(self):
        """The runtime takes its memory from here. Models must be compiled and run inside."""

        def place_weights(weights, threads=1):
            copies = [self.read_only_copy(array) for array in weights]
            addresses = [copy.ctypes.data for copy in copies]
            return SimpleNamespace(block=np.empty(0), addresses=addresses, copies=copies)

        def output_allocator(pool, shape, dtype):
            return partial(self.empty, shape, dtype)

        with (
            mock.patch.object(workspace, "aligned_bytes", self.bytes),
            mock.patch.object(Weights, "place", place_weights),
            mock.patch.object(OutputPool, "allocator", output_allocator),
        ):
            yield self


class GpuGuards(Guards):
    """An OpenCL device that is this processor computes in the memory that it is given."""

    @contextmanager
    def installed(self):
        # A GPU's driver reserves far more address space than the sandbox allows a worker.
        resource.setrlimit(resource.RLIMIT_AS, (resource.getrlimit(resource.RLIMIT_AS)[1],) * 2)
        unguarded = OpenClDevice.allocate

        def allocate(device, sizes):
            cl = device._cl
            if not device._device.type & cl.device_type.CPU:
                return unguarded(device, sizes)
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            aligned = (max(size + -size % GPU_ALIGNMENT, GPU_ALIGNMENT) for size in sizes)
            return [cl.Buffer(device._context, flags, hostbuf=self.bytes(n)) for n in aligned]

        with mock.patch.object(OpenClDevice, "allocate", allocate):
            yield self


def _protect(address, size, protection):
    if _libc.mprotect(address, size, protection):
        raise OSError(ctypes.get_errno(), "mprotect failed")
