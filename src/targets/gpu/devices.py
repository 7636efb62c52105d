"""The targets `cuda` and `opencl`, and what the words after their colons choose."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from nnopt.abi.gpu import STATIC_SHARED_BYTES
from nnopt.errors import DeviceError, UsageError
from nnopt.machine import GpuMachine
from nnopt.runtime.gpu import cuda, opencl
from nnopt.targets.target import Target

KIB = 1024

MULTIPROCESSORS = {
    50: 5, 52: 24, 53: 1, 60: 56, 61: 28, 62: 2, 70: 80, 72: 8, 75: 40,
    80: 108, 86: 84, 87: 16, 89: 128, 90: 132, 100: 148, 120: 170,
}  # fmt: skip
"""The architectures, each with a typical chip's size, for when the device is not there to ask."""

USUAL_ARCHITECTURE = 80

USUAL_OPENCL_MACHINE = GpuMachine(processors=32, max_threads=256, shared_bytes=32 * KIB)
"""This serves code that is only printed. Every desktop GPU allows this much."""

DRIVERS_LOCAL_BYTES = 64
"""A driver may add local memory of its own to a kernel's, so the last bytes are left to it."""


@dataclass(frozen=True)
class Cuda(Target):
    name: str
    machine: GpuMachine
    sm: int
    ordinal: int

    @property
    def architecture(self) -> str:
        return f"sm_{self.sm}"

    def with_high_precision(self) -> Self:
        return replace(self, machine=replace(self.machine, tf32=self.machine.tensor_cores))

    def check_runs_here(self) -> None:
        if (present := cuda.describe(self.ordinal)[0]) < self.sm:
            raise DeviceError(
                f"CUDA device {self.ordinal} is an sm_{present}, which cannot run code for "
                f"{self.architecture}; the target cuda compiles for the device that is there"
            )


@dataclass(frozen=True)
class OpenCl(Target):
    name: str
    machine: GpuMachine
    choice: str
    has_f64: bool

    def check_runs_here(self) -> None:
        opencl.find_device(self.choice)


def find_gpu(name: str) -> Cuda | OpenCl:
    """A device that is present describes itself. Code for one that is not can still be printed."""
    family, _, rest = name.partition(":")
    return _find_cuda(name, rest) if family == "cuda" else _find_opencl(name, rest)


def _find_cuda(name: str, rest: str) -> Cuda:
    words = rest.split(":") if rest else []
    ordinals = [int(word) for word in words if word.isdecimal()]
    named = [int(word[3:]) for word in words if re.fullmatch(r"sm_\d+", word)]
    tf32 = "tf32" in words
    if len(words) != bool(ordinals) + bool(named) + tf32:
        raise UsageError(
            f"unknown target '{name}'; after cuda come any of an architecture, "
            "a device's number and tf32, as in cuda:sm_90:1:tf32"
        )
    (ordinal,), (sm,) = ordinals or [0], named or [USUAL_ARCHITECTURE]
    if sm not in MULTIPROCESSORS:
        known = ", ".join(f"sm_{number}" for number in MULTIPROCESSORS)
        raise UsageError(f"unknown architecture sm_{sm}; the architectures are {known}")
    processors = MULTIPROCESSORS[sm]
    if not named:
        with suppress(DeviceError):
            present, processors = cuda.describe(ordinal)
            # The driver compiles PTX for any later architecture.
            sm = max((n for n in MULTIPROCESSORS if n <= present), default=min(MULTIPROCESSORS))
    if tf32 and sm < 80:
        raise UsageError(f"tf32 needs sm_80 or later, and not sm_{sm}")
    machine = GpuMachine(
        processors,
        max_threads=1024,
        # Some chips have more, but the code must also run on all later ones.
        shared_bytes=99 * KIB if sm >= 80 else STATIC_SHARED_BYTES,
        registers=255,
        warp_size=32,
        tensor_cores=sm >= 80,
        dot="dp4a" if sm >= 61 else "",
        tf32=tf32,
    )
    return Cuda(name, machine, sm, ordinal)


def _find_opencl(name: str, choice: str) -> OpenCl:
    if "tf32" in choice.split(":"):
        raise UsageError("tf32 needs tensor cores, which only the target cuda reaches")
    try:
        device = opencl.find_device(choice)
    except DeviceError:
        return OpenCl(name, USUAL_OPENCL_MACHINE, choice, has_f64=True)
    machine = replace(
        USUAL_OPENCL_MACHINE,
        processors=device.max_compute_units,
        # A kernel that needs many registers is often allowed fewer threads than the device's most.
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0], 256),
        # A CPU reports megabytes, and tiles that large would only be slow to compile.
        shared_bytes=min(device.local_mem_size, 48 * KIB) - DRIVERS_LOCAL_BYTES,
    )
    return OpenCl(name, machine, choice, has_f64="cl_khr_fp64" in device.extensions.split())
