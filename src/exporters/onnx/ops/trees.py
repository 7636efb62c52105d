"""A tree ensemble, as a loop that takes every row one level down every tree."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.formula import Scalar
from nnopt.exporters.onnx.scalars import primitive, write_formula
from nnopt.exporters.onnx.writer import GraphWriter, exports

_REDUCTIONS = {"add": "ReduceSum", "min": "ReduceMin", "max": "ReduceMax"}


@exports(nn.TreeEnsembleOp)
def tree_ensemble(op: nn.TreeEnsembleOp, g: GraphWriter) -> str:
    roots, word = nn.type_of(op.roots), nn.type_of(op.nodes).dtype
    rows, forests, scores = op.type.shape
    walks = nn.TensorType.of(I64, [rows, roots.size])
    thresholds, links = (g.node("Gather", g[op.nodes], g.constant(n, I64), axis=1) for n in (0, 1))
    link = Scalar(word)
    columns, children = (write_formula(g, x, {link: links}) for x in op.link_fields(link))
    first = write_formula(g, op.root_slot(link), {link: g.reshape(g[op.roots], [roots.size])})

    inner, slots = g.inner(), g.fresh("slots")
    column, threshold, child = (
        inner.node("Gather", x, slots) for x in (columns, thresholds, children)
    )
    key = inner.node("GatherElements", g[op.keys], column, axis=1)
    is_above = primitive(inner, "lt", word, threshold, key)
    following = inner.node("Add", child, inner.cast(is_above, BOOL, I64))
    going = g.fresh("going"), nn.FLAG
    carried = [(g.fresh("level"), nn.COUNTER), going, (slots, walks)]
    body = inner.subgraph("step", carried, [going, (following, walks)])
    start = g.node("Expand", first, g.sizes(walks.shape))
    last = g.node("Loop", g.size(op.depth.data), g.constant(True), start, body=body)

    leaves = g.node("Gather", g[op.leaves], g.cast(g.node("Gather", thresholds, last), word, I64))
    by_forest = g.reshape(leaves, [rows, forests, roots.size // forests, scores])
    return g.node(_REDUCTIONS[op.combine.data], by_forest, g.constant([2], I64), keepdims=0)
