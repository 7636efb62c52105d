"""Loading pycuda and NVIDIA's driver, and finding the devices."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
import sys
from functools import cache
from typing import Any

from nnopt.errors import DeviceError
from nnopt.runtime.gpu.device import require_process
from nnopt.support.system import CUDA_DRIVER, library_path

_COUNT_DEVICES = """
import ctypes, sys
driver, count = ctypes.CDLL(sys.argv[1]), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""

_starter: int | None = None
"""This is the process in which the driver was started, once it has been."""


def _import_pycuda() -> Any:
    """This loads the driver's library, but does not start the driver."""
    try:
        import pycuda.driver as cuda
    except ImportError as error:
        raise DeviceError(_explain(error)) from error
    return cuda


def _explain(error: ImportError) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in ("pycuda", "pycuda.driver"):
        return "running on CUDA needs pycuda; pip install pycuda, which needs the CUDA toolkit"
    if CUDA_DRIVER in str(error):
        return f"cannot load NVIDIA's driver ({error}); install it, or use the target cpu"
    if library := re.search(r"lib(cu|nv)\w+\.so[.\d]*(?=: cannot open)", str(error)):
        return (
            f"pycuda cannot load {library[0]}, a part of the CUDA toolkit that it was built with; "
            "add the folder that holds it to LD_LIBRARY_PATH, or build pycuda again"
        )
    if re.search(r"undefined symbol: cu[A-Z]", str(error)):
        return (
            f"pycuda was built for a newer CUDA than NVIDIA's driver has ({error}); "
            "update the driver, or build pycuda with an older toolkit"
        )
    return f"pycuda is installed, but cannot be loaded ({error}); build it again"


def pycuda() -> Any:
    """Start the driver and return `pycuda.driver`. No child that is forked later can use CUDA."""
    global _starter
    if _starter is not None:
        require_process(_starter, "CUDA")
    cuda = _import_pycuda()
    try:
        cuda.init()
    except cuda.Error as error:
        raise DeviceError(
            f"there is no usable CUDA device ({error}); see what nvidia-smi says, "
            "and check CUDA_VISIBLE_DEVICES"
        ) from error
    _starter = os.getpid()
    return cuda


def find_device(ordinal: int) -> Any:
    cuda = pycuda()
    if ordinal >= (count := cuda.Device.count()):
        raise DeviceError(f"there is no CUDA device {ordinal}; this process sees {count}")
    return cuda.Device(ordinal)


def device_count() -> int:
    """Count the devices that this process could use, and leave it free to fork workers that do."""
    try:
        if _starter is not None:
            return int(pycuda().Device.count())
        _import_pycuda()
    except DeviceError:
        return 0
    return _count_in_new_process(os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _count_in_new_process(visible_devices: str | None) -> int:
    """The process inherits `visible_devices`, which is here as the key of the cache."""
    try:
        library = library_path(ctypes.CDLL(CUDA_DRIVER).cuInit) or CUDA_DRIVER
        command = [sys.executable, "-I", "-S", "-c", _COUNT_DEVICES, library]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
        return int(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return 0
