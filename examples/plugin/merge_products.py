"""A pass that looks across ops: it merges parallel products, such as attention's Q, K and V."""

from collections import defaultdict

import numpy as np

from nnopt.extend import GraphPass, constant, insert_pass, nn, rebuild, replace_tensors, value_of


class MergeProducts(GraphPass):
    """Compute the products of one input with several constant matrices as one product."""

    name = "merge-products"

    def transform(self, graph):
        groups = defaultdict(list)
        for op in graph.ops(nn.MatmulOp):
            if is_dense_layer(op):
                # Products in different branches stay apart, as only one of them may run.
                groups[op.input, op.parent, op.bias is None].append(op)
        for products in groups.values():
            if len(products) > 1:
                merge(products)


def is_dense_layer(op):
    arrays = [value_of(x) for x in op.operands[1:]]  # The weights, and the bias if there is one.
    return all(x is not None and x.dtype == np.float32 for x in arrays) and arrays[0].ndim == 2


def merge(products):
    columns = zip(*(op.operands[1:] for op in products), strict=True)
    joined = [constant(np.concatenate([value_of(x) for x in parts], -1)) for parts in columns]
    merged = rebuild(products[0], products[0].input, *joined)
    pieces = merged.split([op.type.shape[-1] for op in products], axis=-1)
    replace_tensors({op.result: piece for op, piece in zip(products, pieces, strict=True)})


insert_pass(MergeProducts, after="recognize")
