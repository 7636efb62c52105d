"""Tree ensembles on a GPU. A thread walks all the trees for its row, which suits only many rows."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.nn.builder import Tensor, concat, rebuild
from nnopt.dialects.nn.decompositions.addressing import running
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.rewriting import apply_rewrites, rewrite

FEW_ROWS = 2048
FEW_TREES = 16

MOST_LEAVES = 1 << 22
"""The trees' own results take memory, so there are at most this many."""


@dataclass(frozen=True)
class ParallelTreesPass(GraphPass):
    """Give each tree of an ensemble a GPU's thread of its own, in the calls that have few rows."""

    name = "parallel-trees"
    suits_export = False

    def transform(self, graph: nn.Graph) -> None:
        apply_rewrites(graph, [walk_trees_apart], repeat=False)


@rewrite
def walk_trees_apart(op: nn.TreeEnsembleOp) -> Tensor | None:
    keys, nodes, roots, leaves = map(Tensor, op.operands)
    rows, forests, scores = op.type.shape
    trees = index.static_size(roots.size // forests)
    limit = min(FEW_ROWS, MOST_LEAVES // index.static_size(roots.size * scores))
    # A call's rows all go one way. The kernels of the other then have empty grids.
    few = rows * index.maximum(0, 1 - rows // (limit + 1))
    many = rows * index.minimum(1, rows // (limit + 1))
    if trees <= FEW_TREES or few == 0:
        return None
    each = rebuild(op, keys.narrow(0, 0, few), nodes, roots.reshape([roots.size, 1, 1]), leaves)
    # Unlike a reduction, a scan keeps the order of the trees, on which a tie of classes depends.
    totals = running(each.reshape([few, forests, trees, scores]), op.combine.data, 2)
    parts = [totals.narrow(2, trees - 1, 1).squeeze([2])]
    if many != 0:
        parts.append(rebuild(op, keys.narrow(0, 0, many), nodes, roots, leaves))
    return (concat(parts, 0) if parts[1:] else parts[0]).reshape(op.type.shape)
