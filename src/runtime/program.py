"""The program that the compiler makes and the runtime loads, for any target."""

from __future__ import annotations

import importlib
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from nnopt.abi import Manifest
from nnopt.errors import ModelError
from nnopt.runtime.callable import Model
from nnopt.runtime.container import Container, Sections
from nnopt.runtime.memory import Bytes, Weights
from nnopt.support.serialization import from_json, to_json

_KINDS = {
    "native": "nnopt.runtime.cpu.native:NativeProgram",
    "gpu": "nnopt.runtime.gpu.program:GpuProgram",
    "board": "nnopt.runtime.boards.program:BoardProgram",
}
"""Files hold these names, so they never change. Each class is imported when it is needed."""


@dataclass(frozen=True)
class Program(ABC):
    kind: ClassVar[str]
    manifest: Manifest
    weights: Weights

    @abstractmethod
    def load(self) -> Model: ...

    @abstractmethod
    def own_sections(self) -> Sections:
        """Return the sections that this kind holds beside the manifest and the weights."""

    @classmethod
    @abstractmethod
    def from_sections(cls, manifest: Manifest, weights: Weights, container: Container) -> Self: ...

    def with_threads(self, threads: int) -> Self:
        return self

    def sections(self) -> Sections:
        layout = {"kind": self.kind, "weight_offsets": self.weights.offsets}
        return {
            "manifest": json.dumps(to_json(self.manifest) | layout).encode(),
            **self.own_sections(),
            "weights": self.weights.block.data,
        }

    @staticmethod
    def read(container: Container, weights: Bytes) -> Program:
        """`weights` is the section of that name."""
        plain = json.loads(container.read("manifest"))
        if plain["kind"] not in _KINDS:
            raise ModelError(f"this nnopt cannot run a {plain['kind']} program; upgrade it")
        module, _, name = _KINDS[plain["kind"]].partition(":")
        kind: type[Program] = getattr(importlib.import_module(module), name)
        placed = Weights(weights, tuple(plain["weight_offsets"]))
        return kind.from_sections(from_json(Manifest, plain), placed, container)
