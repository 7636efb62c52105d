"""The processor's cycle counter, as a function that timed code can call."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from nnopt.runtime.cpu.library import Library, assemble
from nnopt.runtime.measurement import HardwareCounter


def host_counter() -> HardwareCounter | None:
    """Processors other than x86 keep their cycle counters from a user's process."""
    is_x86 = llvm.get_process_triple().startswith("x86_64")
    return HardwareCounter("time-stamp counter", "cycles") if is_x86 else None


def counter_address() -> int:
    """Return the address of a `() -> i64` that reads `host_counter`, if there is one."""
    return _library().address("count")


@cache
def _library() -> Library:
    reading = "call i64 @llvm.readcyclecounter()" if host_counter() else "add i64 0, 0"
    text = f"define i64 @count() nounwind {{\n%n = {reading}\nret i64 %n\n}}"
    return Library([assemble(text, llvm.get_process_triple())], ["count"])
