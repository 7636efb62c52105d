"""A program for another processor: a C library, and the source of a runner to link it with."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from nnopt.abi import Manifest
from nnopt.errors import ModelError
from nnopt.runtime.boards.model import EmulatedModel
from nnopt.runtime.boards.toolchains import EMULATED, Toolchain
from nnopt.runtime.callable import Model
from nnopt.runtime.container import Container, Sections
from nnopt.runtime.memory import Weights
from nnopt.runtime.program import Program
from nnopt.support.serialization import from_json, to_json


@dataclass(frozen=True)
class BoardProgram(Program):
    kind = "board"
    target: str
    threads: int
    files: Mapping[str, bytes]
    toolchain: Toolchain | None
    """It is stored only for a plugin's target, so that the program runs without the plugin."""

    def load(self) -> Model:
        if self.toolchain is None:
            raise ModelError(f"this nnopt has no emulator for {self.target}")
        return EmulatedModel(self.manifest, self.target, self.toolchain, self.threads, self.files)

    def own_sections(self) -> Sections:
        board = {"target": self.target, "threads": self.threads, "files": list(self.files)}
        if self.target not in EMULATED:
            board["toolchain"] = to_json(self.toolchain)
        return {"board": json.dumps(board).encode(), **self.files}

    @classmethod
    def from_sections(cls, manifest: Manifest, weights: Weights, container: Container) -> Self:
        board = json.loads(container.read("board"))
        files = {name: container.read(name) for name in board["files"]}
        stored = board.get("toolchain")
        toolchain = from_json(Toolchain, stored) if stored else EMULATED.get(board["target"])
        return cls(manifest, weights, board["target"], board["threads"], files, toolchain)
