"""Products with an operand that is repeated along a batch axis, as in grouped-query attention.

Exporters repeat each head of the keys and values for all the queries of its group, which copies
the whole KV cache several times. With the heads' axis split into groups and their members, the
product broadcasts instead, and the members are just more rows for one pass over the keys. The
split is carried through the ops between two such products, so that attention stays one chain.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, rebuild
from nnopt.dialects.nn.movement import matching_runs
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import rewrite

MAX_DEPTH = 8
"""At most this many ops lie between the scores and the product with the values."""


@rewrite
def broadcast_repeated_operand(product: nn.MatmulOp) -> Tensor | None:
    """a @ reshape(broadcast(b))  ->  reshape(reshape(a) @ b), if only batch axes are merged."""
    split = _repetition_behind(product.weights)
    if split is None or product.type.dtype.kind != "f" or product.bias:
        return None
    shapes = [nn.type_of(x).shape for x in product.operands]
    if any(len(shape) != split.rank or shape[split.axis] != split.size for shape in shapes):
        return None
    operands = (split.of(x, product) for x in product.operands)
    return rebuild(product, *operands).reshape(product.type.shape)


@dataclass(frozen=True)
class _Split:
    """Splits one batch axis of tensors of one rank into `parts`."""

    rank: int
    axis: int
    parts: Shape

    @property
    def size(self) -> Index:
        return index.product(self.parts)

    def of(self, value: SSAValue, product: Operation) -> Tensor:
        """Builds a value with the axis split, from as far back as no other op needs it whole."""
        between = self._between(value, MAX_DEPTH)
        users = {use.operation for op in between for use in op.result.uses}
        return self._build(value, between if users <= {*between, product} else set(), {})

    def _between(self, value: SSAValue, depth: int) -> set[nn.TensorOp]:
        """Finds the ops that lead to a value from tensors that are split already."""
        op = value.owner
        if not depth or not isinstance(op, nn.TensorOp) or not self._passes_through(op):
            return set()
        inner = {x for operand in op.operands for x in self._between(operand, depth - 1)}
        return {op, *inner} if inner or any(map(self._was_merged, op.operands)) else set()

    def _passes_through(self, op: nn.TensorOp) -> bool:
        from_end = self.axis - self.rank
        shapes = (nn.type_of(x).shape for x in op.operands)
        # Any other size is dynamic, and may turn out to be either.
        sizes = {shape[from_end] for shape in shapes if len(shape) >= -from_end}
        if len(op.type.shape) != self.rank or not sizes <= {1, self.size}:
            return False
        if isinstance(op, nn.SoftmaxOp):
            return op.axis.data > self.axis
        return isinstance(op, nn.ElementwiseOp) or _swaps_last_axes(op)

    def _was_merged(self, value: SSAValue) -> bool:
        view = producer(value, nn.ReshapeOp)
        if view is None or len(view.type.shape) != self.rank:
            return False
        if (found := _repetition(value)) is not None:
            return found[0] == self
        return nn.type_of(view.input).shape == self._shape(view.type.shape)

    def _build(
        self, value: SSAValue, between: set[nn.TensorOp], built: dict[SSAValue, Tensor]
    ) -> Tensor:
        if value in built:
            return built[value]
        op, x, more = value.owner, Tensor(value), len(self.parts) - 1
        if isinstance(op, nn.TensorOp) and op in between:
            operands = [self._build(operand, between, built) for operand in op.operands]
            if isinstance(op, nn.TransposeOp):
                result = operands[0].move_axis(-1, -2)
            elif isinstance(op, nn.SoftmaxOp):
                result = rebuild(op, *operands, axis=op.axis.data + more)
            else:
                result = rebuild(op, *operands)
        elif (found := _repetition(value)) is not None and found[0] == self:
            _, source, parts = found
            result = Tensor(source).reshape(self._shape(x.shape, parts))
        elif x.rank < self.rank - self.axis:  # It broadcasts along the whole axis.
            result = x
        else:
            result = x.reshape(self._shape((1,) * (self.rank - x.rank) + x.shape))
        return built.setdefault(value, result)

    def _shape(self, shape: Shape, parts: Shape | None = None) -> Shape:
        parts = parts or ((1,) * len(self.parts) if shape[self.axis] == 1 else self.parts)
        return (*shape[: self.axis], *parts, *shape[self.axis + 1 :])


def _swaps_last_axes(op: nn.TensorOp) -> bool:
    last = len(op.type.shape) - 1
    return isinstance(op, nn.TransposeOp) and op.order.data == (*range(last - 1), last, last - 1)


def _repetition_behind(value: SSAValue) -> _Split | None:
    """Looks through the transposition and the scaling of the keys."""
    for _ in range(MAX_DEPTH):
        op = value.owner
        if (found := _repetition(value)) is not None:
            return found[0]
        if not isinstance(op, nn.TensorOp) or not value.has_one_use():
            return None
        scales = isinstance(op, nn.MulOp | nn.DivOp) and nn.type_of(op.rhs).size == 1
        if (
            not (scales or _swaps_last_axes(op))
            or len(op.type.shape) != Tensor(op.operands[0]).rank
        ):
            return None
        value = op.operands[0]
    return None


def _repetition(value: SSAValue) -> tuple[_Split, SSAValue, Shape] | None:
    """Matches a broadcast whose new axes are all merged into one batch axis.

    Gives the split that undoes the merge, the tensor that is repeated, and its sizes in the parts.
    """
    view = producer(value, nn.ReshapeOp)
    copies = producer(view.input, nn.BroadcastOp) if view else None
    if view is None or copies is None:
        return None
    wide, merged, narrow = copies.type.shape, view.type.shape, nn.type_of(copies.input).shape
    narrow = (1,) * (len(wide) - len(narrow)) + narrow
    runs = [(old, new) for old, new in matching_runs(wide, merged) if wide[old] != narrow[old]]
    if len(runs) != 1:
        return None
    ((old, new),) = runs
    axes = [axis for axis in range(len(merged))[new] if merged[axis] != 1]
    parts = [(size, own) for size, own in zip(wide[old], narrow[old], strict=True) if size != 1]
    if len(axes) != 1 or axes[0] >= len(merged) - 2 or any(own not in (1, n) for n, own in parts):
        return None
    sizes, own_sizes = zip(*parts, strict=True)
    if merged[axes[0]] != index.product(sizes):
        return None
    return _Split(len(merged), axes[0], sizes), copies.input, own_sizes
