"""What the compiler recorded about a program, as `lowering/explanation.py` wrote it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnopt.abi import Manifest
from nnopt.reports.sizes import Size
from nnopt.support.serialization import from_json


@dataclass(frozen=True)
class Explanation:
    """A program that was read from IR text has less of it, or none."""

    nodes: Sequence[Mapping[str, Any]] = ()
    outputs: Mapping[str, str] = field(default_factory=dict)
    """The node that computes each output."""
    removed_by: Mapping[str, str] = field(default_factory=dict)
    """The pass that removed each node's last op."""
    views: Sequence[str] = ()
    control: Sequence[str] = ()
    empty: Sequence[str] = ()
    values: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """Each op's type and operands, by the `"value"` in its record."""
    kernels: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    calls: Sequence[dict[str, Any]] = ()
    buffers: Sequence[dict[str, Any]] = ()
    arena: Size | None = None
    memory: Mapping[str, int] | None = None
    quantization: Mapping[str, Any] | None = None

    @staticmethod
    def of(manifest: Manifest) -> Explanation:
        return from_json(Explanation, json.loads(manifest.explanation or "{}"))

    def value_of(self, op: Mapping[str, Any]) -> dict[str, Any]:
        return self.values.get(str(op.get("value")), {})
