"""A program of object code, which runs in this process."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from nnopt.abi import Manifest
from nnopt.runtime.callable import Model
from nnopt.runtime.container import Container, Sections
from nnopt.runtime.cpu.model import CompiledModel
from nnopt.runtime.memory import Weights
from nnopt.runtime.program import Program


@dataclass(frozen=True)
class NativeProgram(Program):
    kind = "native"
    code: bytes
    """This is an object file, as is the code of the thread pool that it calls."""
    pool_code: bytes
    threads: int

    def load(self) -> Model:
        return CompiledModel(self)

    def with_threads(self, threads: int) -> Self:
        return replace(self, threads=threads)

    def own_sections(self) -> Sections:
        return {"code": self.code, "pool": self.pool_code, "threads": str(self.threads).encode()}

    @classmethod
    def from_sections(cls, manifest: Manifest, weights: Weights, container: Container) -> Self:
        code, pool_code, threads = map(container.read, ("code", "pool", "threads"))
        return cls(manifest, weights, code, pool_code, int(threads))
