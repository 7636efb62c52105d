"""A model of the Cortex-M4's cycles: each executed instruction, weighted by Arm's published timing.

It assumes memory with no wait states and aligned accesses. Where the timing is a range, it takes
the middle. An instruction whose condition fails is charged in full, unless it is a branch.
"""

import re
from collections.abc import Iterator, Sequence

from bench.microcontrollers.firmware import Instruction

REFILL = 2
"""A jump refills the pipeline in 1 to 3 cycles."""
DIVISION = 7
"""A division takes 2 to 12 cycles."""

_SINGLE_LOAD = re.compile(r"ldr(?!d)|vldr")
_SINGLE_ACCESS = re.compile(r"v?(ldr|str)(?!d)")


def cycles(executed: Sequence[Instruction]) -> Iterator[int]:
    """Give the cycles of all the runs of each instruction. They come in order of address."""
    for before, instruction in zip([None, *executed], executed, strict=False):
        total = _alone(instruction) * instruction.runs + REFILL * instruction.jumps
        if before is not None and _is_pipelined(before, instruction):
            total -= min(before.runs - before.jumps, instruction.runs)
        yield total


def _alone(instruction: Instruction) -> int:
    name, operands = instruction.mnemonic, instruction.operands
    if name.startswith(("ldrd", "strd")):
        return 3
    if name.startswith(("ldm", "stm", "push", "pop", "vldm", "vstm", "vpush", "vpop")):
        return 1 + _words(operands)
    if name.startswith("str"):
        # The write buffer hides the second cycle, unless the offset is a register.
        return 2 if re.search(r"\[\w+, [a-z]", operands) else 1
    if name.startswith(("ldr", "vldr", "vstr", "tbb", "tbh")):
        return 2
    if name.startswith(("sdiv", "udiv")):
        return DIVISION
    if name.startswith(("vdiv", "vsqrt")):
        return 14
    return 3 if name.startswith(("vmla", "vmls", "vnml", "vfm", "vfnm")) else 1


def _is_pipelined(before: Instruction, instruction: Instruction) -> bool:
    """A load or store overlaps the load just before it, unless its address needs that result."""
    is_access = _SINGLE_ACCESS.match(instruction.mnemonic) and _alone(instruction) == 2
    if not (is_access and _SINGLE_LOAD.match(before.mnemonic)):
        return False
    loaded = before.operands.partition(",")[0]
    address = re.findall(r"\w+", instruction.operands.partition("[")[2])
    return instruction.address - before.address <= 4 and loaded not in address


def _words(operands: str) -> int:
    """Count the words of a register list such as `{r4, r5, lr}` or `{d8-d11}`."""
    total = 0
    for item in operands.partition("{")[2].rstrip("}").split(", "):
        numbers = [int(number) for number in re.findall(r"\d+", item)] or [0]
        total += (numbers[-1] - numbers[0] + 1) * (2 if item.startswith("d") else 1)
    return total
