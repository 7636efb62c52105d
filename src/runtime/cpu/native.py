"""A program of object code, which runs in this process."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from nnopt.abi import Manifest
from nnopt.runtime.callable import Model
from nnopt.runtime.container import Container, Sections
from nnopt.runtime.cpu.appending import AppendingModel
from nnopt.runtime.cpu.model import CompiledModel
from nnopt.runtime.memory import Weights
from nnopt.runtime.program import Program


@dataclass(frozen=True)
class NativeProgram(Program):
    kind = "native"
    objects: tuple[bytes, ...]
    """These object files hold the entry functions, and then the kernels, if compiled apart."""
    pool_code: bytes
    threads: int

    def load(self) -> Model:
        model = CompiledModel(self)
        appends = any(state.axis is not None for state in self.manifest.states)
        return AppendingModel(model) if appends else model

    def with_threads(self, threads: int) -> Self:
        return replace(self, threads=threads)

    def own_sections(self) -> Sections:
        objects = dict(zip(_object_sections(), self.objects, strict=False))
        return {**objects, "pool": self.pool_code, "threads": str(self.threads).encode()}

    @classmethod
    def from_sections(cls, manifest: Manifest, weights: Weights, container: Container) -> Self:
        names = itertools.takewhile(container.has, _object_sections())
        pool_code, threads = map(container.read, ("pool", "threads"))
        return cls(manifest, weights, tuple(map(container.read, names)), pool_code, int(threads))


def _object_sections() -> Iterator[str]:
    return (f"code.{number}" if number else "code" for number in itertools.count())
