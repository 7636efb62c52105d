"""The boards, and any other processor as the target of a C library."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from nnopt import abi
from nnopt.errors import UsageError
from nnopt.machine import Machine
from nnopt.runtime.boards.toolchains import EMULATED, NATIVE, Toolchain
from nnopt.support.serialization import from_json, to_json
from nnopt.targets.cpu import KIB, Cpu, host
from nnopt.targets.target import Target, unknown_target


@dataclass(frozen=True)
class LibraryTarget(Target):
    """A processor whose code is linked by a C compiler, and so runs here only under QEMU."""

    name: str
    cpu: Cpu
    machine: Machine
    toolchain: Toolchain
    is_bare: bool = False
    """Whether it is a 32-bit core with no operating system."""
    has_fpu: bool = True
    has_heap: ClassVar[bool] = False

    @property
    def threads(self) -> int:
        return self.machine.threads

    @property
    def has_own_cores(self) -> bool:
        return self.is_bare

    @property
    def pointer_bits(self) -> int:
        return 32 if self.is_bare else 64

    @property
    def alignment(self) -> int:
        """A board has no cache lines to keep to, and no type wider than 8 bytes."""
        return 8 if self.is_bare else abi.ALIGNMENT

    def with_threads(self, threads: int) -> Self:
        return replace(self, machine=replace(self.machine, threads=threads))

    def check_runs_here(self) -> None:
        self.toolchain.check_installed(self.name)


_DSP_CORES = ("cortex-m4", "cortex-m7", "cortex-m33", "cortex-m35p", "cortex-m55", "cortex-m85")
"""LLVM gives these Arm's DSP extension, which has `smlad`."""

_HELIUM_CORES = ("cortex-m55", "cortex-m85")


def _dot_family(core: str, features: set[str]) -> str:
    """The microkernel is not LLVM's code. It uses r9, and loads words of bytes from any address."""
    if core not in _DSP_CORES or features & {"-dsp", "+reserve-r9", "+strict-align"}:
        return ""
    is_off = features & {"-mve", "-fpregs", "+soft-float"}
    return "helium" if core in _HELIUM_CORES and not is_off else "dsp"


def board(
    name: str,
    triple: str,
    core: str,
    features: str,
    registers: int,
    tools: Toolchain,
    has_fpu: bool,
) -> LibraryTarget:
    """`registers` is how many are left for a tile, beside the pointers and counters of its loops.

    A vector of 4 bytes has one lane, which makes every schedule scalar.
    """
    dot = _dot_family(core, {*features.split(",")})
    machine = Machine(4, registers, l1_bytes=64 * KIB, l2_bytes=512 * KIB, threads=1, dot=dot)
    cpu = Cpu(name, triple, core, machine, features)
    return LibraryTarget(name, cpu, machine, tools, is_bare=True, has_fpu=has_fpu)


_RV32IMAC = "+m,+a,+c,+disable-latency-sched-heuristic"
"""Left alone, LLVM does all of a tile's multiplications first, and spills the products."""

_NO_FPU = "+soft-float,-fpregs"


def _built_in(name: str, triple: str, core: str, features: str, registers: int) -> LibraryTarget:
    has_fpu = triple.endswith("hf") or "+f" in features.split(",")
    return board(name, triple, core, features, registers, EMULATED[name], has_fpu)


_RISCV32 = "riscv32-unknown-none-elf", "generic-rv32"

BOARDS = {
    target.name: target
    for target in (
        _built_in("riscv32", *_RISCV32, _RV32IMAC, 21),
        _built_in("riscv32f", *_RISCV32, f"{_RV32IMAC},+f", 21),
        # Armv6-M faults on an unaligned access, and most of its instructions reach 8 registers.
        _built_in(
            "cortex-m0plus", "thumbv6m-unknown-none-eabi", "cortex-m0plus", "+strict-align", 5
        ),
        _built_in("cortex-m3", "thumbv7m-unknown-none-eabi", "cortex-m3", "", 9),
        _built_in("cortex-m4", "thumbv7em-unknown-none-eabi", "cortex-m4", _NO_FPU, 9),
        _built_in("cortex-m4f", "thumbv7em-unknown-none-eabihf", "cortex-m4", "", 9),
        # Many chips with this core have no double precision.
        _built_in("cortex-m7", "thumbv7em-unknown-none-eabihf", "cortex-m7", "-fp64", 9),
        _built_in("cortex-m33", "thumbv8m.main-unknown-none-eabihf", "cortex-m33", "", 9),
        _built_in("cortex-m55", "thumbv8.1m.main-unknown-none-eabihf", "cortex-m55", "", 9),
    )
}


def find(name: str) -> LibraryTarget:
    """A Cortex-M with an FPU may be followed by gcc's float ABI, as in `cortex-m33:soft`."""
    core, _, abi = name.partition(":")
    if core not in BOARDS:
        raise unknown_target(name)
    if name not in EMULATED:
        raise UsageError(
            f"unknown target '{name}'; only a Cortex-M with an FPU takes a float ABI, "
            "which is :hard, :softfp or :soft"
        )
    found = BOARDS[core]
    if abi in ("", "hard"):
        return found
    cpu = replace(found.cpu, name=name, triple=found.cpu.triple.removesuffix("hf"))
    if abi == "soft":  # Such firmware leaves the FPU off, and Helium with it.
        machine, features = BOARDS["cortex-m4"].machine, f"{cpu.features},{_NO_FPU}".lstrip(",")
        cpu = replace(cpu, machine=machine, features=features)
    return LibraryTarget(name, cpu, cpu.machine, EMULATED[name], True, has_fpu=abi != "soft")


def as_library(target: Target) -> LibraryTarget:
    """The same processor, with a toolchain that can link for it on this machine."""
    if isinstance(target, LibraryTarget):
        return target
    if not isinstance(target, Cpu):
        raise UsageError(f"C libraries are for CPUs and boards, and not for {target.name}")
    architecture = target.triple.partition("-")[0]
    is_native = architecture == host().triple.partition("-")[0]
    toolchain = NATIVE if is_native else EMULATED.get(architecture, NATIVE)
    return LibraryTarget(target.name, target, target.machine, toolchain)


def runnable(target: Target) -> Target:
    """A processor of another family runs here as a board does: linked by gcc, under QEMU."""
    if isinstance(target, Cpu) and (library := as_library(target)).toolchain.emulator is not None:
        return library
    return target


def definition_of(target: Target) -> Mapping[str, Any]:
    """Describe a plugin's target as plain data, so that an artifact can do without the plugin."""
    library = as_library(target)
    if library.is_bare:
        return {"board": to_json(library.with_threads(1))}
    return {"cpu": to_json(library.cpu.with_threads(1))}


def from_definition(plain: Mapping[str, Any]) -> Target:
    if "board" in plain:
        return from_json(LibraryTarget, plain["board"])
    return from_json(Cpu, plain["cpu"])
