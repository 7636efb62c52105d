"""Which firmware a board's object suits.

An object asks no more of the firmware than its code needs. Without floats it leaves the FPU alone,
and unless it passes floats to libm it links with any of Arm's float ABIs. The header checks the
rest, as a linker lets most mismatches through, and the first wrong instruction then faults.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from nnopt.targets.c import elf
from nnopt.targets.c.spelling import template
from nnopt.targets.cpu import Cpu

# These are tags and values of Arm's build attributes.
_CPU_ARCH, _FP_ARCH, _NUMBER_MODEL, _VFP_ARGS, _DSP_EXTENSION, _MVE_ARCH = 6, 10, 23, 28, 46, 48
_IN_FP_REGISTERS, _EITHER_ABI = 1, 3
_V7, _V7E_M, _V8_M_MAIN, _V8_1_M_MAIN = 10, 13, 17, 21

_USES_FP_REGISTERS = r"\b(half|bfloat|float|double)\b|<(4 x i32|8 x i16|16 x i8)>|llvm\.arm\.mve"

_SAME_IN_EVERY_ABI = r"__aeabi_\w+|mem(cpy|move|set)|__\w+[sdt]i[234]"
"""Arm's run-time helpers always take core registers, and the others take only integers."""


def with_least_features(cpu: Cpu, text: str) -> Cpu:
    """Give the processor to compile the LLVM assembly `text` for."""
    if not cpu.triple.startswith("thumb") or re.search(_USES_FP_REGISTERS, text):
        return cpu
    return replace(cpu, features=f"{cpu.features},-fpregs".lstrip(","))


def for_any_float_abi(code: bytes) -> bytes:
    """Mark an Arm object that passes no float to any function as suiting every float ABI."""
    places = dict(elf.arm_attributes(code))
    if not places or not all(
        re.fullmatch(_SAME_IN_EVERY_ABI, x) for x in elf.undefined_symbols(code)
    ):
        return code
    # Soft-float code has no such tag, so it replaces one that linkers read only for this check.
    place = places.get(_VFP_ARGS) or places[_NUMBER_MODEL]
    return code[:place] + bytes([_VFP_ARGS, _EITHER_ABI]) + code[place + 2 :]


def firmware_checks(code: bytes, prefix: str, target: str) -> str:
    """Write the header's `#error`s for a compiler whose options do not suit the object."""
    tags = {tag: code[place + 1] for tag, place in elf.arm_attributes(code)}
    family, faults = ("__arm__", _arm_faults(tags)) if tags else ("__riscv", _riscv_faults(code))
    branches = "".join(
        f'#elif {condition}\n#error "{prefix}.o is for {target} and {problem}"\n'
        for condition, problem in faults
    )
    return branches and template("checks.h", family=family, branches=branches)


def _arm_faults(tags: dict[int, int]) -> Iterator[tuple[str, str]]:
    own_core = "give nnopt the --target of this firmware's core"
    own_abi = "give nnopt the --target for this firmware's -mfloat-abi"
    if tags[_CPU_ARCH] in (_V7, _V7E_M, _V8_M_MAIN, _V8_1_M_MAIN):
        yield "__ARM_ARCH_ISA_THUMB < 2", f"needs Thumb-2; {own_core}"
    if tags[_CPU_ARCH] == _V8_1_M_MAIN:  # gcc has no macro that tells it from Armv8.0-M.
        yield "__ARM_ARCH < 8", f"needs Armv8.1-M; {own_core}"
    if tags[_CPU_ARCH] == _V7E_M or tags.get(_DSP_EXTENSION):
        yield "!defined(__ARM_FEATURE_DSP)", f"needs the DSP extension; {own_core}"
    if tags.get(_FP_ARCH):
        yield "!defined(__ARM_FP)", f"needs the FPU; {own_abi}, as in cortex-m4 or cortex-m33:soft"
    if tags.get(_MVE_ARCH):
        yield "!defined(__ARM_FEATURE_MVE)", f"needs Helium; {own_core}"
    if tags.get(_VFP_ARGS) == _IN_FP_REGISTERS:
        problem = f"calls libm with -mfloat-abi=hard; {own_abi}, such as cortex-m33:softfp"
        yield "!defined(__ARM_PCS_VFP)", problem
    elif tags.get(_VFP_ARGS) != _EITHER_ABI:
        problem = f"calls libm with floats in core registers; {own_abi}, such as cortex-m4f"
        yield "defined(__ARM_PCS_VFP)", problem


def _riscv_faults(code: bytes) -> Iterator[tuple[str, str]]:
    abi = ("soft", "single", "double", "quad")[code[36] >> 1 & 3]  # From the ELF header's flags.
    advice = "riscv32 is for -mabi=ilp32, and riscv32f for -mabi=ilp32f"
    yield f"!defined(__riscv_float_abi_{abi})", f"has the {abi}-float ABI; {advice}"
    if code[36] & 1:
        yield "!defined(__riscv_compressed)", "needs the C extension, which -march leaves out"
    if (tags := elf.sections(code).get(".riscv.attributes")) and b"_m2" in code[tags.start :][
        : tags.size
    ]:
        yield "!defined(__riscv_mul)", "needs the M extension, which -march leaves out"
