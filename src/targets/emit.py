"""The text of a model at each stage that `--emit` can show."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.stages import Stage
from nnopt.targets.cpu import Cpu
from nnopt.targets.llvm_text import module_text

IR_STAGES = {str(stage): stage for stage in Stage}


def machine_text(module: ModuleOp, form: str, cpu: Cpu) -> str:
    """`llvm-ir` or `asm`, for a module in the llvm dialect."""
    text = module_text(module)
    return cpu.assembly(text) if form == "asm" else str(cpu.parse(text))
