"""Tied weights: a language model's last product uses its table of embeddings, transposed.

Once the transpose is folded, or if the exporter wrote both, the model holds that matrix twice.
This pass lets the lookup read columns of the product's copy, and `share-packed` later follows that
copy into its packed order. A lookup reads few elements, so their order hardly matters to it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import unsigned_like
from nnopt.dialects.nn.builder import Tensor, add
from nnopt.dialects.nn.narrow_weights import MANY_WEIGHTS, stored_blob
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.rewriting import Rewrite, apply_rewrites

BAND = 64
"""This many rows are compared at a time, so that their transpose stays in cache."""


@dataclass(frozen=True)
class TieWeightsPass(GraphPass):
    """Look embeddings up in the weights of a product, where those are the table transposed."""

    name = "tie-weights"
    suits_export = False  # Other runtimes look embeddings up by rows.

    def transform(self, graph: nn.Graph) -> None:
        products = (op for op in graph.block.walk() if isinstance(op, nn.MatmulOp))
        matrices = dict.fromkeys(blob for op in products if (blob := stored_blob(op.weights)))

        def look_up_columns(op: nn.GatherOp) -> Tensor | None:
            table = nn.constant_blob(op.input)
            if table is None or len(table.shape) != 2 or op.axis.data != 0:
                return None
            twin = next((blob for blob in matrices if _is_transpose(blob, table)), None)
            if twin is None:
                return None
            (matrix,) = add(nn.ConstantOp.holding(twin))
            return matrix.take(Tensor(op.positions), axis=1).move_axis(0, -1)

        if matrices:
            apply_rewrites(graph, [Rewrite(look_up_columns, (nn.GatherOp,))], repeat=False)


def _is_transpose(matrix: Blob, table: Blob) -> bool:
    if (matrix.dtype, matrix.shape) != (table.dtype, table.shape[::-1]) or matrix is table:
        return False
    rows, columns = (x.array.view(unsigned_like(x.dtype)) for x in (table, matrix))
    bands = (slice(start, start + BAND) for start in range(0, len(rows), BAND))
    return rows.size >= MANY_WEIGHTS and all(
        np.array_equal(rows[x].T, columns[:, x]) for x in bands
    )
