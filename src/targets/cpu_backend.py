"""The code generator for object code that runs in this process."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.lowering.manifest import stored_manifest
from nnopt.runtime.cpu.native import NativeProgram
from nnopt.runtime.cpu.pool import pool_code
from nnopt.runtime.memory import Weights
from nnopt.runtime.program import Program
from nnopt.targets.backend import TargetBackend, take_weights
from nnopt.targets.cpu import Cpu
from nnopt.targets.llvm_text import module_text


@dataclass(frozen=True)
class CpuBackend(TargetBackend):
    target: Cpu
    forms = ("llvm-ir", "asm")

    def text(self, module: ModuleOp, form: str) -> str:
        text = module_text(module)
        return self.target.assembly(text) if form == "asm" else str(self.target.parse(text))

    def program(self, module: ModuleOp) -> Program:
        manifest = stored_manifest(module)
        with ThreadPoolExecutor(1) as background:  # Copying and LLVM both release the GIL.
            weights = background.submit(Weights.place, take_weights(module))
            code = self.target.object_code(module_text(module))
        pool = pool_code(self.target.triple)
        return NativeProgram(manifest, weights.result(), code, pool, self.target.threads)
