"""The code generator for a C library, and for a program that runs the library under QEMU."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.runtime.boards.program import BoardProgram
from nnopt.runtime.memory import Weights
from nnopt.runtime.program import Program
from nnopt.targets.backend import TargetBackend, take_weights
from nnopt.targets.boards.target import LibraryTarget
from nnopt.targets.c.project import Project
from nnopt.targets.cpu_backend import CpuBackend


@dataclass(frozen=True)
class LibraryBackend(TargetBackend):
    target: LibraryTarget
    forms = ("llvm-ir", "asm")

    def text(self, module: ModuleOp, form: str) -> str:
        return CpuBackend(self.target.cpu).text(module, form)

    def program(self, module: ModuleOp) -> Program:
        project = Project(module, self.target, "model")
        files = project.library_files() | project.runner_files()
        weights = Weights.place(take_weights(module))
        return BoardProgram(project.manifest, weights, self.target.name, self.target.threads, files)
