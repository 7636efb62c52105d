"""The code generator for object code that runs in this process."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from xdsl.dialects.builtin import ModuleOp

from nnopt.lowering.manifest import stored_manifest, take_weights
from nnopt.runtime.cpu.native import NativeProgram
from nnopt.runtime.cpu.pool import pool_code
from nnopt.runtime.memory import Weights
from nnopt.targets.cpu import Cpu
from nnopt.targets.llvm_text import module_text


def cpu_text(module: ModuleOp, cpu: Cpu, form: str) -> str:
    text = module_text(module)
    return cpu.assembly(text) if form == "asm" else str(cpu.parse(text))


def cpu_program(module: ModuleOp, cpu: Cpu) -> NativeProgram:
    manifest = stored_manifest(module)
    with ThreadPoolExecutor(1) as background:  # Copying and LLVM both release the GIL.
        weights = background.submit(Weights.place, take_weights(module))
        code = cpu.object_code(module_text(module))
    return NativeProgram(manifest, weights.result(), code, pool_code(cpu.triple), cpu.threads)
