"""Walking an ensemble of decision trees. `decompositions/trees/` makes the tables.

A step has no branch: it reads a node, compares one key with the node's threshold, and adds the
outcome to the slot of the first child. A leaf is its own first child and tests column 0, which
holds zeros, so a walk that has arrived stays where it is. Many walks can then run side by side,
and hide each other's latency.

The sizes of the tables are tied to the widths of a node's bit fields. No node can then point
outside a table, and the generated code needs no bounds checks.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.dtypes import (
    BOOL,
    F32,
    I32,
    I64,
    NAMES,
    U32,
    U64,
    highest,
    kind_of,
    lowest,
    unsigned_like,
)
from nnopt.dialects.formula import (
    Checked,
    Earlier,
    Literal,
    Scalar,
    Source,
    Write,
    apply,
    fresh_axes,
    iterate,
    keep_row,
)
from nnopt.dialects.index import Index, static_size
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType, type_of
from nnopt.dialects.nn.elementwise import UnaryOp
from nnopt.dialects.parameters import Flag, Int, Word
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.errors import ModelError

MAX_GROUP = 64
"""The most trees in one group. The formula has a term for each."""

_COMBINERS = ("add", "min", "max")


@irdl_op_definition
class OrderKeyOp(UnaryOp):
    """Unsigned integers that are ordered like the floats. NaN has the lowest or the highest.

    Neighbouring floats have neighbouring keys, and both zeros have the same one.
    """

    name = "nn.order_key"
    nan_is_high = prop_def(Flag)

    def scalar(self, *args: Scalar) -> Scalar:
        (x,) = args
        if kind_of(x.dtype) != "f":
            raise ModelError(f"the element type cannot be {NAMES[x.dtype]}")
        signed = I32 if x.dtype == F32 else I64
        bits = apply("bitcast", x, dtype=signed)
        magnitude = apply("and", bits, highest(signed))
        number = apply("select", bits < 0, -magnitude, magnitude)
        is_nan = magnitude > np.array(np.inf, x.dtype).view(signed).item()
        key = apply(
            "select", is_nan, (highest if self.nan_is_high.data else lowest)(signed), number
        )
        return apply("bitcast", apply("xor", key, lowest(signed)), dtype=unsigned_like(x.dtype))


@irdl_op_definition
class TreeEnsembleOp(TensorOp):
    """`result[row, forest]` combines the leaves that a row reaches, in the order of the trees.

    - `keys[row, column]` are the features, as `nn.order_key` gives them. The number of columns
      is a power of two.
    - `nodes[slot]` is a threshold and a link. The link has a column in its low bits, and the slot
      of the first child in its high bits. A greater key goes on to the slot after that. There are
      2^n + 1 slots. In a leaf, the threshold is a row of `leaves`.
    - `roots[forest, group, tree]` are slots. No walk takes more than `depth` steps.
    """

    name = "nn.tree_ensemble"
    keys = operand_def(TensorType)
    nodes = operand_def(TensorType)
    roots = operand_def(TensorType)
    leaves = operand_def(TensorType)
    depth = prop_def(Int)
    combine = prop_def(Word, default_value=Word("add"))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        keys, nodes, roots, leaves = operands
        ranks = [len(x.shape) for x in operands]
        require.that(ranks == [2, 2, 3, 2], "the operands must have the ranks 2, 2, 3 and 2")
        word = require.same_dtype(keys, nodes, roots)
        require.that(word in (U32, U64), "keys, nodes and roots must be ui32 or ui64")
        sizes = (keys.shape[1], *nodes.shape, *roots.shape, *leaves.shape)
        fixed = all(isinstance(size, int) and size > 0 for size in sizes)
        require.that(fixed, "only the number of rows may be dynamic or 0")
        columns, slots, words, _, _, trees, *_ = map(static_size, sizes)
        require.that(columns.bit_count() == 1, "the number of columns must be a power of two")
        is_table = words == 2 and slots > 2 and (slots - 1).bit_count() == 1
        require.that(is_table, "the nodes must have the shape [2^n + 1, 2], for an n above 0")
        fits = columns * (slots - 1) <= 256**word.itemsize
        require.that(fits, "a column and a slot do not fit in one link")
        require.that(trees <= MAX_GROUP, f"a group has at most {MAX_GROUP} trees")
        require.that(self.depth.data >= 0, "the depth cannot be negative")
        known = self.combine.data in _COMBINERS
        require.that(known, f"leaves combine with one of {', '.join(_COMBINERS)}")
        dtype = require.same_dtype(leaves, kinds="f")
        return TensorType.of(dtype, [keys.shape[0], roots.shape[0], leaves.shape[1]])

    def axis_names(self) -> list[str]:
        return ["row", "forest", "score"]

    def writes(self, operands: Sequence[Source], axis_names: Sequence[str]) -> list[Write]:
        _, _, roots, leaves = operands
        dtype, shape, combine = self.type.dtype, self.type.shape, self.combine.data
        all_axes, everywhere = fresh_axes([f"{name}_start" for name in axis_names], shape)
        axes, (row, forest, group, score) = fresh_axes(
            [*axis_names[:2], "group", axis_names[2]], (shape[0], *roots.shape[:2], shape[2])
        )
        at, ordered = (row, forest, score), index.variables(group)
        reached = keep_row(
            roots.shape[2], lambda tree: self._leaf(operands, row, roots[forest, group, tree])
        )
        last = static_size(leaves.shape[0]) - 1
        total: Scalar = Earlier(dtype, self.result, shape, at, ordered=ordered)
        for tree in range(static_size(roots.shape[2])):
            leaf = Checked(I64, apply("min", reached(tree), last).cast(I64), leaves.shape[0])
            total = apply(combine, total, leaves[leaf, score])
        empty = Literal(dtype, REDUCTIONS[combine](dtype))
        return [Write(all_axes, everywhere, empty), Write(axes, at, total, ordered)]

    def link_fields(self, link: Scalar) -> tuple[Scalar, Scalar]:
        """Split a link into its column and the slot of its first child."""
        shift = 8 * link.dtype.itemsize - self._slot_mask.bit_length()
        column = apply("and", link, static_size(type_of(self.keys).shape[1]) - 1)
        return column.cast(I64), apply("shr", link, shift).cast(I64)

    def root_slot(self, root: Scalar) -> Scalar:
        return apply("and", root, self._slot_mask).cast(I64)

    @property
    def _slot_mask(self) -> int:
        return static_size(type_of(self.nodes).shape[0]) - 2

    def _leaf(self, operands: Sequence[Source], row: Index, root: Scalar) -> Scalar:
        """Walk one tree for one row, and give the number of the leaf."""
        keys, nodes, _, _ = operands

        def step(slot: Scalar) -> tuple[Scalar, Scalar]:
            node = Checked(I64, slot, nodes.shape[0])
            column, child = self.link_fields(nodes[node, 1])
            key = keys[row, Checked(I64, column, keys.shape[1])]
            return child + (key > nodes[node, 0]).cast(I64), column.cast(BOOL)

        reached = iterate(self.depth.data, self.root_slot(root), step)
        return nodes[Checked(I64, reached, nodes.shape[0]), 0]
