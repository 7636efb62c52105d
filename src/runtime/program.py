"""What the compiler makes and the runtime loads, and its sections in a container."""

from __future__ import annotations

import json
from dataclasses import dataclass

from nnopt.abi import Manifest
from nnopt.runtime.container import Container, Sections
from nnopt.runtime.memory import Weights


@dataclass(frozen=True)
class Program:
    code: bytes
    """An object file, as is the code of the thread pool that it calls."""
    pool_code: bytes
    manifest: Manifest
    weights: Weights
    threads: int

    def sections(self) -> Sections:
        layout = {"threads": self.threads, "weight_offsets": self.weights.offsets}
        return {
            "manifest": json.dumps(self.manifest.plain() | layout).encode(),
            "code": self.code,
            "pool": self.pool_code,
            "weights": self.weights.block.data,
        }

    @staticmethod
    def read(container: Container) -> Program:
        plain = json.loads(container.read("manifest"))
        weights = Weights(container.read_aligned("weights"), tuple(plain["weight_offsets"]))
        code, pool_code = container.read("code"), container.read("pool")
        return Program(code, pool_code, Manifest.from_plain(plain), weights, plain["threads"])
