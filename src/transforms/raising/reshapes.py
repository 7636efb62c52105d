"""Moves reshapes out of the way. Upstream's fusion leaves them anywhere in a chain of ops.

First they sink, so that a chain works in one shape, in which patterns such as softmax show. Then
those that are left rise, where they can cancel and let a product keep its epilogue.
"""

from __future__ import annotations

from collections.abc import Iterable

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, rebuild
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import rewrite

MAX_CHAIN = 16

_Follower = nn.ElementwiseOp | nn.ReduceOp | nn.SoftmaxOp


@rewrite
def sink_views(op: nn.ElementwiseOp | nn.ReduceOp) -> Tensor:
    """Move an op above the views of its operands. It is for one sweep, from first to last."""
    return _above_views(Tensor(op.result))


def _above_views(result: Tensor) -> Tensor:
    op = result.value.owner
    assert isinstance(op, nn.ElementwiseOp | nn.ReduceOp)
    varying = [x for x in map(Tensor, op.operands) if not _is_constant(x)]
    whole = [x for x in varying if x.shape == _domain(op)]
    if whole and all(_source(x).shape != x.shape for x in whole):
        moved = _in_shape(op, _source(whole[0]).shape)
        return result if moved is None else _above_transpose(moved).reshape(result.shape)
    return _above_transpose(result)


def _above_transpose(result: Tensor) -> Tensor:
    """f(transpose(x), c)  ->  transpose(f(x, c)), so that the layer before can absorb c."""
    op = result.value.owner
    assert isinstance(op, nn.TensorOp)
    varying = [x for x in op.operands if not _is_constant(Tensor(x))]
    view = producer(varying[0], nn.TransposeOp) if len(varying) == 1 else None
    if view is None or not isinstance(op, nn.ElementwiseOp) or view.type.shape != result.shape:
        return result
    if len({use.operation for use in view.result.uses if use.operation.parent}) > 1:
        return result
    order = view.order.data

    def before(x: Tensor) -> Tensor:
        if x.value is view.result:
            return Tensor(view.input)
        padded = x.reshape((1,) * (len(order) - x.rank) + x.shape)
        return x if x.size == 1 else padded.transpose(map(order.index, range(len(order))))

    return _above_views(rebuild(op, *map(before, map(Tensor, op.operands)))).transpose(order)


def _is_constant(x: Tensor) -> bool:
    op = x.value.owner
    if isinstance(op, nn.ReshapeOp | nn.TransposeOp):
        return _is_constant(Tensor(op.input))
    return isinstance(op, nn.ConstantOp)


@rewrite
def lift_reshape(op: nn.ReshapeOp) -> Tensor | None:
    """reshape(f(x, y))  ->  f(reshape(x), reshape(y)), if it will cancel or end in a product."""
    inner = op.input.owner
    if not isinstance(inner, nn.ElementwiseOp | nn.SoftmaxOp) or not op.input.has_one_use():
        return None
    is_worthwhile = inner.parent is op.parent and _ends_well(inner, op.type.shape, MAX_CHAIN)
    return _in_shape(inner, op.type.shape) if is_worthwhile else None


@rewrite
def unflatten_batch(op: nn.ReshapeOp) -> Tensor | None:
    """reshape(a @ b)  ->  reshape(a) @ reshape(b), where the reshape changes only the batch."""
    product, shape = producer(op.input, nn.MatmulOp), op.type.shape
    if product is None or product.parent is not op.parent or not _takes_batch(product, shape):
        return None
    a, b, *bias = map(Tensor, product.operands)
    return rebuild(product, *(_reshape(x, shape[:-2] + x.shape[-2:]) for x in (a, b)), *bias)


def _takes_batch(product: nn.MatmulOp, shape: Shape) -> bool:
    a, b = Tensor(product.input), Tensor(product.weights)
    is_batched = b.rank > 2 and a.shape[:-2] == b.shape[:-2]
    return is_batched and shape[-2:] == product.type.shape[-2:] and product.result.has_one_use()


def _ends_well(op: object, shape: Shape, depth: int) -> bool:
    if isinstance(op, nn.MatmulOp):
        return _takes_batch(op, shape)
    if not depth or not isinstance(op, nn.ElementwiseOp | nn.SoftmaxOp):
        return isinstance(op, nn.ReshapeOp) and _source(Tensor(op.result)).shape == shape
    whole = (x for x in op.operands if x.has_one_use() and Tensor(x).shape == op.type.shape)
    return any(_ends_well(x.owner, shape, depth - 1) for x in whole)


def _in_shape(op: _Follower, shape: Shape) -> Tensor | None:
    """Build an op anew, with its loops over another shape of the same size."""
    old, operands = _domain(op), [*map(Tensor, op.operands)]
    if 0 in old:
        return None
    if isinstance(op, nn.ElementwiseOp):
        shapes = [_regrouped(x.shape, old, shape) if x.rank else () for x in operands]
        found = [x for x in shapes if x is not None]
        return rebuild(op, *map(_reshape, operands, found)) if found == shapes else None
    is_softmax = isinstance(op, nn.SoftmaxOp)
    rows = nn.replaced(old, op.axis.data, 1) if isinstance(op, nn.SoftmaxOp) else op.type.shape
    kept = _regrouped(rows, old, shape) or shape
    axes = tuple(axis for axis, size in enumerate(shape) if size != kept[axis])
    if not axes or (is_softmax and len(axes) > 1):
        return None
    changes = {"axis": axes[0]} if is_softmax else {"axes": axes}
    return rebuild(op, _reshape(operands[0], shape), **changes)


def _domain(op: _Follower) -> Shape:
    return Tensor(op.input).shape if isinstance(op, nn.ReduceOp) else op.type.shape


def _regrouped(narrow: Shape, old: Shape, new: Shape) -> Shape | None:
    """Give the shape that broadcasts to `new` as `narrow` does to `old`, if there is one."""
    narrow = (1,) * (len(old) - len(narrow)) + narrow
    shape: Shape = ()
    for before, after in nn.matching_runs(old, new):
        if narrow[before] == old[before]:
            shape += new[after]
        elif index.product(narrow[before]) == 1:
            shape += (1,) * len(new[after])
        else:
            return None
    return shape


def _source(x: Tensor) -> Tensor:
    return Tensor(nn.behind_reshapes(x.value))


def _reshape(x: Tensor, shape: Iterable[Index]) -> Tensor:
    return _source(x).reshape(shape)
