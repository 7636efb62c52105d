"""OpenCL devices through pyopencl."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from nnopt.errors import DeviceError, InputError
from nnopt.runtime.gpu.device import BlockSize, Command, Device, Scalar, require_process
from nnopt.runtime.memory import Bytes

_WAY_OUT = "install your GPU's OpenCL driver, or pip install 'pyopencl[pocl]' to use the CPU"


def _pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise DeviceError("running on OpenCL needs pyopencl; pip install pyopencl") from error
    return pyopencl


@cache
def _first_process() -> int:
    """Return the process that started the drivers, which listing their devices does."""
    return os.getpid()


def _all_devices() -> list[Any]:
    cl, devices = _pyopencl(), []
    _first_process()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"there is no OpenCL driver; {_WAY_OUT}") from error
    for platform in platforms:
        try:
            devices += [x for x in platform.get_devices() if x.available and x.compiler_available]
        except cl.Error:  # A driver may be installed for hardware that is not.
            continue
    if not devices:
        raise DeviceError(f"there is no OpenCL device; {_WAY_OUT}")
    return devices


def find_device(choice: str) -> Any:
    """Find a device by number, kind, or part of its or its platform's name. GPUs come first."""
    kinds, devices = _pyopencl().device_type, _all_devices()
    devices.sort(key=lambda x: (not x.type & kinds.GPU, bool(x.type & kinds.CPU)))
    if choice.isdecimal():
        found = devices[int(choice) :]
    elif choice in ("gpu", "cpu", "accelerator"):
        found = [x for x in devices if x.type & getattr(kinds, choice.upper())]
    else:
        found = [x for x in devices if choice.lower() in f"{x.name} {x.platform.name}".lower()]
    if not found:
        known = "; ".join(f"opencl:{n} is {x.name.strip()}" for n, x in enumerate(devices))
        raise DeviceError(f"no OpenCL device matches '{choice}': {known}")
    return found[0]


_opened: dict[Any, OpenClDevice] = {}
_opening = threading.Lock()


def open_device(choice: str) -> OpenClDevice:
    device = find_device(choice)
    require_process(_first_process(), "OpenCL")
    with _opening:
        if device not in _opened:
            _opened[device] = OpenClDevice(device)
        return _opened[device]


class OpenClDevice(Device[Any, Any]):
    clock = "OpenCL events"

    def __init__(self, device: Any) -> None:
        super().__init__(device.name.strip())
        self._cl, self._device = (cl := _pyopencl()), device
        with self.entered():
            self._context = cl.Context([device])
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(self._context, device, profiling)
        self._transfers: list[Any] = []
        """These events are kept because dropping one would wait for its transfer."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        try:
            yield
        except self._cl.MemoryError as error:  # Some drivers allocate only on first use.
            raise InputError(f"{self.name} has too little memory for the model") from error
        except self._cl.Error as error:
            raise DeviceError(f"OpenCL failed on {self.name}: {error}") from error

    def load(self, code: bytes, blocks: Mapping[str, BlockSize]) -> dict[str, Any]:
        cl, device = self._cl, self._device
        options = ["-cl-std=CL1.2", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        program = cl.Program(self._context, code.decode()).build(options)
        kernels = {name: cl.Kernel(program, name) for name in blocks}
        for name, kernel in kernels.items():
            self._check_limits(name, kernel, blocks[name].threads)
        return kernels

    def _check_limits(self, name: str, kernel: Any, threads: int) -> None:
        device, about = self._device, self._cl.kernel_work_group_info
        limit = kernel.get_work_group_info(about.WORK_GROUP_SIZE, device)
        if threads > (limit := min(limit, device.max_work_item_sizes[0])):
            raise self.too_many_threads(name, threads, limit)
        size = kernel.get_work_group_info(about.LOCAL_MEM_SIZE, device)
        if size > device.local_mem_size:
            raise DeviceError(
                f"kernel {name} needs {size:,} bytes of local memory, and {self.name} has "
                f"{device.local_mem_size:,}; compile the model for this device"
            )

    def allocate(self, sizes: Sequence[int]) -> list[Any]:
        """Allocate each apart, because a kernel's argument cannot point inside a buffer."""
        cl, device = self._cl, self._device
        if (largest := max(sizes, default=0)) > device.max_mem_alloc_size:
            raise self.no_memory(largest, f"one buffer may have {device.max_mem_alloc_size:,}")
        if sum(sizes) > device.global_mem_size:
            raise self.no_memory(sum(sizes), f"it has {device.global_mem_size:,}")
        return [cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(size, 1)) for size in sizes]

    def launch(
        self, kernel: Any, blocks: int, threads: int, arguments: Sequence[Any | Scalar]
    ) -> Command:
        def enqueue() -> Any:
            # Equal layers share a kernel, which holds only the arguments that it was given last.
            for position, argument in enumerate(arguments):
                kernel.set_arg(position, argument)
            sizes = (blocks * threads,), (threads,)
            return self._cl.enqueue_nd_range_kernel(self._queue, kernel, *sizes)

        return enqueue

    def copy(self, destination: Any, source: Any, size: int, offset: int = 0) -> Command:
        enqueue = partial(self._cl.enqueue_copy, self._queue, destination, source)
        return partial(enqueue, byte_count=size, dst_offset=offset)

    def set_word(self, memory: Any, value: int) -> Command:
        return partial(self._cl.enqueue_fill_buffer, self._queue, memory, np.int64(value), 0, 8)

    def upload(self, memory: Any, data: Bytes) -> None:
        self._transfers.append(self._cl.enqueue_copy(self._queue, memory, data, is_blocking=False))

    def download(self, data: Bytes, memory: Any) -> None:
        self._transfers.append(self._cl.enqueue_copy(self._queue, data, memory, is_blocking=False))

    def finish(self) -> None:
        transfers, self._transfers = self._transfers, []
        self._queue.finish()
        for transfer in transfers:
            transfer.wait()  # This is where a transfer that failed says so.

    def timed(self, launch: Command) -> Any:
        return launch()

    def seconds(self, timed: Any) -> float:
        return float(timed.profile.end - timed.profile.start) / 1e9
