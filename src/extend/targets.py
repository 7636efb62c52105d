"""Defining a processor or a board outside nnopt. LLVM checks the description at once."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from nnopt.errors import UsageError
from nnopt.machine import Machine
from nnopt.runtime.boards.toolchains import COUNTERS, Tool, bare_toolchain, memory_map
from nnopt.support import plugins
from nnopt.targets.boards.target import board
from nnopt.targets.cpu import CODE_FEATURES, TRIPLES, Cpu, dot_family, machine_for
from nnopt.targets.llvm_probe import FPU, probe
from nnopt.targets.target import TARGET_NAMES

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_BOARD_TRIPLE = r"riscv32-(\w+-)*elf|thumbv[\d.]+e?m(\.base|\.main)?-(\w+-)*eabi(hf)?"


def define_processor(
    name: str,
    *,
    architecture: str,
    cpu: str,
    features: str = "",
    vector_bytes: int | None = None,
    l1_bytes: int | None = None,
    l2_bytes: int | None = None,
) -> None:
    """Add a target that runs Linux. Its registers and instructions follow from LLVM's names."""
    _check_name(name)
    if architecture not in TRIPLES:
        raise UsageError(f"the architecture is {' or '.join(TRIPLES)}, not {architecture!r}")
    triple, candidates = TRIPLES[architecture], CODE_FEATURES[architecture]
    found = _probe(name, triple, cpu, features, candidates)
    if not {candidates[0], FPU} <= {*found}:
        raise UsageError(f"'{name}' must have hardware floating point and {candidates[0]}")
    needs = tuple(x for x in found if x != FPU)
    present = dict.fromkeys(needs, True)
    machine = machine_for(architecture, present)
    widths = [n for n in (16, 32, 64) if n <= machine.vector_bytes]
    if vector_bytes not in (None, *widths):
        raise UsageError(f"the vectors of {cpu} have {widths} bytes, not {vector_bytes!r}")
    machine = _with(machine, vector_bytes=vector_bytes, l1_bytes=l1_bytes, l2_bytes=l2_bytes)
    machine = replace(machine, dot=dot_family(present, machine.vector_bytes))
    target = Cpu(name, triple, cpu, machine, features, needs)
    plugins.registry().define("target", name).targets[name] = target


def define_board(
    name: str,
    *,
    triple: str,
    cpu: str,
    features: str = "",
    registers: int,
    compiler: str,
    flash: tuple[int, int],
    ram: tuple[int, int],
    emulator: str | None = None,
) -> None:
    """Add a 32-bit target with no operating system. A memory is an address and a size in bytes."""
    _check_name(name)
    if not isinstance(triple, str) or not re.fullmatch(_BOARD_TRIPLE, triple):
        raise UsageError(
            "a board is a RISC-V or a Cortex-M, with a triple such as 'riscv32-unknown-none-elf' "
            f"or 'thumbv7em-unknown-none-eabihf', not {triple!r}"
        )
    if not isinstance(registers, int) or registers < 4:
        raise UsageError(f"a register tile needs at least 4 registers, not {registers!r}")
    toolchain = bare_toolchain(
        _tool("compiler", compiler),
        None if emulator is None else _tool("emulator", emulator),
        memory_map(f"The memories of {name}.", _memory("flash", flash), _memory("ram", ram)),
        COUNTERS["riscv32" if triple.startswith("riscv") else "thumb"],
    )
    has_fpu = FPU in _probe(name, triple, cpu, features)
    target = board(name, triple, cpu, features, registers, toolchain, has_fpu)
    plugins.registry().define("target", name).targets[name] = target


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise UsageError(f"a target's name has letters, digits, '-', '_' and '.', not {name!r}")
    if name in TARGET_NAMES:
        raise UsageError(f"the target name '{name}' is built in")


def _probe(
    name: str, triple: str, cpu: object, features: object, candidates: Sequence[str] = ()
) -> list[str]:
    if not isinstance(cpu, str) or not re.fullmatch(_NAME, cpu) or cpu == "help":
        raise UsageError(f"cpu is LLVM's name for a processor, such as 'haswell', not {cpu!r}")
    if not isinstance(features, str) or not re.fullmatch(rf"([+-]{_NAME}(,(?!$)|$))*", features):
        raise UsageError(f"features are written as in '+avx2,-fma', not {features!r}")
    try:
        return probe(triple, cpu, features, candidates)
    except ValueError as error:
        raise UsageError(f"LLVM cannot compile for the target '{name}': {error}") from None


def _with(machine: Machine, **figures: int | None) -> Machine:
    given = {name: x for name, x in figures.items() if x is not None}
    for name, figure in given.items():
        least = 1024 if name != "vector_bytes" else 1
        if not isinstance(figure, int) or figure < least:
            raise UsageError(f"{name} is a number of bytes, at least {least}, not {figure!r}")
    return replace(machine, **given)  # type: ignore[arg-type]


def _tool(role: str, command: object) -> Tool:
    try:
        words = shlex.split(command) if isinstance(command, str) else []
    except ValueError:
        words = []
    if not words:
        raise UsageError(f"{role} is a command with its options, in one string, not {command!r}")
    return Tool(tuple(words), ())


def _memory(role: str, given: object) -> tuple[int, int]:
    match given:
        case [int(address), int(size)] if 0 <= address < address + size <= 1 << 32:
            return address, size
    raise UsageError(f"{role} is a 32-bit address and a size in bytes, not {given!r}")
