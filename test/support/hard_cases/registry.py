"""The table of cases, and how each gets its expected values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx_graph import Array, Graph, Tensors
from oracles import run_onnxruntime, run_reference

Builder = Callable[[Graph], None]


@dataclass(frozen=True)
class Case:
    build: Builder
    opset: int
    ir_version: int | None
    rtol: float
    atol: float

    def graph(self) -> Graph:
        graph = Graph(self.build.__name__, self.opset)
        graph.ir_version = self.ir_version
        self.build(graph)
        return graph

    def expected(self) -> Tensors:
        """onnxruntime's values, on which onnx.reference must agree.

        Where the two differ, the case works the values out from the operator's specification,
        and at least one of them must confirm those.
        """
        graph, opinions = self.graph(), []
        for run in (run_onnxruntime, run_reference):
            try:
                opinions.append(run(graph.model(), graph.feeds))
            except Exception:  # Their refusals share no narrower base.
                if not graph.from_spec:
                    raise
        expected = opinions[0] | graph.from_spec
        for name, want in expected.items():
            votes = sum(self._same(opinion[name], want) for opinion in opinions)
            assert votes >= (1 if name in graph.from_spec else 2), f"{name} is not confirmed"
        return expected

    def _same(self, got: Array, want: Array) -> bool:
        if got.shape != want.shape or got.dtype != want.dtype:
            return False
        return bool(np.allclose(got, want, self.rtol, self.atol, equal_nan=True))


CASES: dict[str, Case] = {}


def case(
    opset: int = 17, ir_version: int | None = None, rtol: float = 1e-4, atol: float = 1e-5
) -> Callable[[Builder], Builder]:
    """Register a builder: its name names the case and its docstring says what goes wrong."""

    def register(build: Builder) -> Builder:
        CASES[build.__name__] = Case(build, opset, ir_version, rtol, atol)
        return build

    return register


exact = case(rtol=0.0, atol=0.0)
