"""The way from `nn` to object code that runs in this process."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.stages import StagePass
from nnopt.lowering.llvm.convert import LoopToLlvmPass
from nnopt.lowering.llvm.select_dots import select_dots
from nnopt.lowering.nn_to_loop import NnToLoopPass
from nnopt.runtime.cpu.native import NativeProgram
from nnopt.runtime.cpu.pool import pool_code
from nnopt.runtime.memory import Weights
from nnopt.runtime.program import Program
from nnopt.targets.backend import Backend
from nnopt.targets.cpu import Cpu
from nnopt.targets.llvm_text import module_text
from nnopt.targets.signatures import stored_manifest


@dataclass(frozen=True)
class CpuBackend(Backend):
    target: Cpu
    forms = ("llvm-ir", "asm")

    def conversions(self, timed: bool) -> Sequence[StagePass]:
        return NnToLoopPass(), LoopToLlvmPass(timed=timed)

    def llvm_text(self, module: ModuleOp) -> str:
        select_dots(module, self.target.machine)
        return module_text(module)

    def text(self, module: ModuleOp, form: str) -> str:
        text = self.llvm_text(module)
        return self.target.assembly(text) if form == "asm" else str(self.target.parse(text))

    def program(self, module: ModuleOp) -> Program:
        manifest = stored_manifest(module)
        with ThreadPoolExecutor(1) as background:  # Copying and LLVM both release the GIL.
            weights = background.submit(Weights.place, self.take_weights(module))
            code = self.target.object_code(self.llvm_text(module))
        pool = pool_code(self.target.triple)
        return NativeProgram(manifest, weights.result(), code, pool, self.target.threads)
