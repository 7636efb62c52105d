"""The base of the graph passes that look across ops."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import nn
from nnopt.dialects.debug_info.flop_count import noting_removals
from nnopt.dialects.stages import Stage, StagePass
from nnopt.transforms.fuse import dissolve_groups, form_groups
from nnopt.transforms.replacing import editing


class GraphPass(StagePass):
    """Sees a flat graph: fused groups are opened before it runs and formed again after.

    A group only records a decision, so this loses nothing, and no rewrite has to know about
    groups to work in any order with `fuse`.
    """

    stage: ClassVar[Stage] = Stage.NN

    @abstractmethod
    def transform(self, graph: nn.Graph) -> None: ...

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = nn.Graph.of(op)
        was_fused = dissolve_groups(graph)
        graph.dce()
        with noting_removals(op, self.name):
            with editing() as built:
                self.transform(graph)
            if built:
                graph.dce()
        if was_fused:
            form_groups(graph)
