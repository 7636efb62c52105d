"""The pass `raise-generics`, which runs on every model that is imported from linalg."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.formula import Axes
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.tracing import stored
from nnopt.dialects.stages import Stage, StagePass
from nnopt.transforms.canonicalize import cse, drop_identity, merge_reshapes, merge_transposes
from nnopt.transforms.fuse import dissolve_groups, form_groups
from nnopt.transforms.raising import idioms, reshapes
from nnopt.transforms.raising.frames import Frame
from nnopt.transforms.raising.pointwise import Raiser
from nnopt.transforms.raising.reductions import raise_reduction
from nnopt.transforms.rewriting import apply_rewrites, rewrite


@dataclass(frozen=True)
class RaiseGenericsPass(StagePass):
    """Turn nn.generic into convolutions, products, softmax and the other named ops."""

    name = "raise-generics"
    stage: ClassVar[Stage] = Stage.NN

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # This is no GraphPass, which would note the generic ops as the model's layers.
        graph = nn.Graph.of(op)
        was_fused = dissolve_groups(graph)
        apply_rewrites(graph, [raise_generic], repeat=False)
        views = [drop_identity, merge_reshapes, merge_transposes]
        apply_rewrites(graph, views)
        apply_rewrites(graph, [reshapes.sink_views], repeat=False)
        apply_rewrites(graph, views)
        cse(graph)
        apply_rewrites(graph, idioms.IDIOMS)
        apply_rewrites(graph, [*views, reshapes.lift_reshape, reshapes.unflatten_batch])
        provenance.flatten(list(op.walk()))
        if was_fused:
            form_groups(graph)


@rewrite
def raise_generic(op: nn.GenericOp) -> Tensor:
    axes, at = _every_axis(op.axis_names(), op.type.shape)
    element = op.formula_at(at, [*map(stored, op.inputs)], _every_axis)
    return Raiser(Frame.over(axes, axes), raise_reduction).tensor(element).broadcast(op.type.shape)


def _every_axis(names: Sequence[str], shape: Shape) -> tuple[Axes, Shape]:
    """Loops of one step get variables too, since they tell a 1x1 convolution from a product."""
    return dict(zip(names, shape, strict=True)), tuple(map(index.variable, names))
