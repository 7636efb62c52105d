"""The table of cases. onnxruntime alone gives the expected values: onnx's checker refuses many."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx
from onnx_graph import Graph, Tensors

Builder = Callable[[Graph], Sequence[Tensors] | None]
"""It may return changes to the graph's inputs, each of which makes one more call."""


@dataclass(frozen=True)
class Case:
    build: Builder
    opset: int = 17
    ir_version: int | None = None
    programs: int = 1
    """How many programs all its calls take."""
    rtol: float = 1e-4
    atol: float = 1e-5

    def model_and_calls(self) -> tuple[onnx.ModelProto, list[Tensors]]:
        graph = Graph(self.build.__name__, self.opset)
        graph.ir_version = self.ir_version
        changes = self.build(graph) or ()
        model = graph.model()
        domains = {node.domain for node in graph.nodes} - {x.domain for x in model.opset_import}
        model.opset_import.extend(onnx.helper.make_opsetid(name, 1) for name in domains)
        return model, [graph.feeds | change for change in ({}, *changes)]


CASES: dict[str, Case] = {}


def case(**settings: float) -> Callable[[Builder], Builder]:
    """Register a builder: its name names the case and its docstring says where it is met."""

    def register(build: Builder) -> Builder:
        CASES[build.__name__] = Case(build, **settings)
        return build

    return register


def branch(g: Graph, kind: str, *args: object, **attributes: object) -> onnx.GraphProto:
    """Build a branch of one node. Its name comes from the seeded generator, to be unique."""
    arm = g.inner(f"arm{g.rng.integers(1 << 30)}")
    return arm.giving(arm.op(kind, *args, **attributes))
