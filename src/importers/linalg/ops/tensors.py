"""The ops of `tensor`, and linalg's packing, which only move elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnopt.dialects import formula, index, nn
from nnopt.dialects.dtypes import BOOL, I64, WIDER, widened
from nnopt.dialects.formula import Axes, Scalar, index_value
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, build
from nnopt.importers.linalg.bodies import Body
from nnopt.importers.linalg.formulas import generic, uniform
from nnopt.importers.linalg.scalars import literal
from nnopt.importers.linalg.scope import LinalgScope, as_tensor, converts
from nnopt.importers.linalg.sizes import as_index
from nnopt.importers.linalg.tree import DYNAMIC, Op, Region


def _result_shape(scope: LinalgScope, op: Op, operands: Sequence[str]) -> Shape:
    return scope.sizes(op.types[0].shape or (), iter(operands))


@converts("tensor.empty")
def empty(scope: LinalgScope, op: Op) -> Tensor:
    return builder.full(_result_shape(scope, op, op.operands), 0, op.types[0].dtype)


@converts("tensor.splat")
def splat(scope: LinalgScope, op: Op) -> Tensor:
    value = as_tensor(scope.scalar(op.operands[0]))
    return value.broadcast(_result_shape(scope, op, op.operands[1:]))


@converts("tensor.cast")
def cast(scope: LinalgScope, op: Op) -> Tensor:
    """Every result is checked against its type, and this op does no more."""
    return scope.tensor(op.operands[0])


@converts("tensor.rank")
def rank(scope: LinalgScope, op: Op) -> Scalar:
    return index_value(scope.tensor(op.operands[0]).rank)


@converts("tensor.from_elements")
def from_elements(scope: LinalgScope, op: Op) -> Tensor:
    shape, dtype = _result_shape(scope, op, []), op.types[0].dtype
    scalars = [*map(scope.scalar, op.operands)]
    known = [size for x in scalars if (size := as_index(x, scope.bound)) is not None]
    if len(known) == len(scalars):
        return builder.sizes(known).cast(dtype).reshape(shape)
    return builder.stack([*map(as_tensor, scalars)]).reshape(shape)


@converts("tensor.generate")
def generate(scope: LinalgScope, op: Op) -> Tensor:
    return generic(*_element_of(scope, op.regions[0], _result_shape(scope, op, op.operands)))


def _element_of(scope: LinalgScope, region: Region, shape: Shape) -> tuple[Axes, Scalar]:
    """Give the formula of a region that takes an element's indices."""
    axes = {f"d{axis}": size for axis, size in enumerate(shape)}
    at = [index_value(index.variable(name)) for name in axes]
    (element,) = Body(scope, axes, at).run(region, at)
    return axes, element


# Reshaping


@converts("tensor.collapse_shape")
def collapse_shape(scope: LinalgScope, op: Op) -> Tensor:
    x, groups = scope.tensor(op.operands[0]), op.groups("reassociation")
    return x.reshape(index.product(x.shape[axis] for axis in group) for group in groups)


@converts("tensor.expand_shape")
def expand_shape(scope: LinalgScope, op: Op) -> Tensor:
    shape = scope.sizes(op.integers("static_output_shape"), iter(op.operands[1:]))
    return scope.tensor(op.operands[0]).reshape(shape)


@converts("tensor.reshape")
def reshape(scope: LinalgScope, op: Op) -> Tensor:
    x, given = map(scope.tensor, op.operands)
    shape = [
        scope.size(Body(scope).extract(given, [index_value(axis)])) if size is None else size
        for axis, size in enumerate(op.types[0].shape or ())
    ]
    return x.reshape(shape)


@converts("tensor.concat")
def concat(scope: LinalgScope, op: Op) -> Tensor:
    return builder.concat([*map(scope.tensor, op.operands)], *op.integers("dim"))


@converts("tensor.pad")
def pad(scope: LinalgScope, op: Op) -> Tensor:
    x, operands = scope.tensor(op.operands[0]), iter(op.operands[1:])
    low, high = (scope.sizes(op.integers(name), operands) for name in ("static_low", "static_high"))
    shape = tuple(a + size + b for a, size, b in zip(low, x.shape, high, strict=True))
    return _padded(x, low + high, *_element_of(scope, op.regions[0], shape))


def _padded(x: Tensor, pads: Shape, axes: Axes, fill: Scalar) -> Tensor:
    number = fill.children[0] if x.dtype in WIDER and len(fill.children) == 1 else fill
    wide = x.cast(widened(x.dtype))
    if isinstance(number, formula.Literal) and number.dtype == wide.dtype:
        return build(nn.PadOp, wide, pads=pads, fill=number.value).cast(x.dtype)
    is_inside = build(nn.PadOp, builder.full(x.shape, True, BOOL), pads=pads)
    inside = build(nn.PadOp, wide, pads=pads).cast(x.dtype)
    return builder.where(is_inside, inside, generic(axes, fill))


# Slices


def _slice(scope: LinalgScope, op: Op, operands: Iterator[str]) -> tuple[Shape, Shape, Shape]:
    starts, sizes, steps = (
        scope.sizes(op.integers(f"static_{name}"), operands)
        for name in ("offsets", "sizes", "strides")
    )
    return starts, sizes, steps


@converts("tensor.extract_slice")
def extract_slice(scope: LinalgScope, op: Op) -> Tensor:
    x = scope.tensor(op.operands[0])
    starts, sizes, steps = _slice(scope, op, iter(op.operands[1:]))
    if index.symbols(*steps):
        for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
            x = x.take(_positions(start, size, step), axis)
    else:
        x = build(nn.SliceOp, x, starts=starts, sizes=sizes, steps=steps)
    # The result leaves out some of the axes whose size is stated to be 1.
    kept, stated = list[Index](), list(op.types[0].shape or ())
    for size, written in zip(sizes, op.integers("static_sizes"), strict=True):
        if written != 1 or stated[:1] == [1]:
            kept.append(size)
            del stated[:1]
    return x.reshape(kept)


def _positions(start: Index, size: Index, step: Index) -> Tensor:
    return builder.iota(size) * builder.size_value(step) + builder.size_value(start)


@converts("tensor.insert_slice")
def insert_slice(scope: LinalgScope, op: Op) -> Tensor:
    part, whole = map(scope.tensor, op.operands[:2])
    starts, sizes, steps = _slice(scope, op, iter(op.operands[2:]))
    return inserted(part.reshape(sizes), whole, starts, steps)


def inserted(part: Tensor, whole: Tensor, starts: Shape, steps: Shape) -> Tensor:
    """Replace a slice of `whole`, one axis at a time."""
    columns = list(zip(starts, part.shape, steps, whole.shape, strict=True))
    axes = [a for a, (start, size, step, full) in enumerate(columns) if (start, size) != (0, full)]
    if not axes:
        return part
    if len(axes) > 1 and set(steps) == {1} and (fill := uniform(whole)) is not None:
        ends = tuple(full - start - size for start, size, _, full in columns)
        if not isinstance(fill, formula.Apply) and all(index.at_most(0, n) for n in starts + ends):
            return _padded(part, starts + ends, {}, fill)
    start, size, step, full = columns[axis := axes[0]]
    starts, steps = nn.replaced(starts, axis, 0), nn.replaced(steps, axis, 1)
    if step != 1:
        positions = _positions(start, size, step)
        updates = inserted(part, whole.take(positions, axis), starts, steps).move_axis(axis, 0)
        return build(nn.ScatterOp, whole.move_axis(axis, 0), positions, updates).move_axis(0, axis)
    middle = inserted(part, whole.narrow(axis, start, size), starts, steps)
    before, after = _pieces(whole, axis, 0, start), _pieces(whole, axis, start + size, full)
    return builder.concat([*before, middle, *after], axis)


def _pieces(x: Tensor, axis: int, start: Index, end: Index) -> list[Tensor]:
    """Give a range of an axis. A chain of insertions thus becomes one concatenation."""
    if start == end:
        return []
    if (start, end) == (0, x.shape[axis]):
        return [x]
    if (fill := uniform(x)) is not None:
        nn.Requirements().at_most(start, end, "the slice reaches outside its tensor")
        return [as_tensor(fill).broadcast(nn.replaced(x.shape, axis, end - start))]
    joined = x.value.owner
    if isinstance(joined, nn.ConcatOp) and joined.axis.data == axis:
        found: list[Tensor] = []
        offset: Index = 0
        for part in map(Tensor, joined.inputs):
            first, last = (
                index.maximum(start - offset, 0),
                index.minimum(end - offset, part.shape[axis]),
            )
            if index.at_most(offset + part.shape[axis], start) or index.at_most(end, offset):
                pass
            elif index.at_most(first, last):
                found += _pieces(part, axis, first, last)
            else:
                break
            offset += part.shape[axis]
        else:
            if index.total(part.shape[axis] for part in found) == end - start:
                return found
    return [x.narrow(axis, start, end - start)]


@converts("tensor.insert")
def insert(scope: LinalgScope, op: Op) -> Tensor:
    value, whole = as_tensor(scope.scalar(op.operands[0])), scope.tensor(op.operands[1])
    offset: Scalar = index_value(0)
    for name, size in zip(op.operands[2:], whole.shape, strict=True):
        offset = offset * index_value(size) + formula.Checked(I64, scope.scalar(name), size)
    flat = build(nn.ScatterOp, whole.reshape([whole.size]), as_tensor(offset), value)
    return flat.reshape(whole.shape)


# Packing


@converts("linalg.pack")
def pack(scope: LinalgScope, op: Op) -> Tensor:
    x, result = map(scope.tensor, op.operands[:2])
    order = _tiled_order(op, x.rank)
    split = [result.shape[axis] for axis in order]
    shape = _joined(split, op)
    if shape != x.shape:
        has_fill = len(op.operands) > 2 + op.integers("static_inner_tiles").count(DYNAMIC)
        fill = scope.scalar(op.operands[2]) if has_fill else literal(0, x.dtype)
        ends = tuple(a - b for a, b in zip(shape, x.shape, strict=True))
        x = _padded(x, (0,) * x.rank + ends, {}, fill)
    return x.reshape(split).transpose(map(order.index, range(result.rank)))


@converts("linalg.unpack")
def unpack(scope: LinalgScope, op: Op) -> Tensor:
    x, result = map(scope.tensor, op.operands[:2])
    split = x.transpose(_tiled_order(op, result.rank))
    zeros, ones = (0,) * result.rank, (1,) * result.rank
    whole = split.reshape(_joined(split.shape, op))
    return build(nn.SliceOp, whole, starts=zeros, sizes=result.shape, steps=ones)


def _tiled_order(op: Op, rank: int) -> list[int]:
    """List the packed tensor's axes with each tile right after the axis that it was cut from."""
    outer = op.integers("outer_dims_perm", []) or [*range(rank)]
    tiles = {axis: [rank + n] for n, axis in enumerate(op.integers("inner_dims_pos"))}
    return [x for axis in range(rank) for x in (outer.index(axis), *tiles.get(axis, []))]


def _joined(split: Sequence[Index], op: Op) -> Shape:
    sizes, tiled = iter(split), op.integers("inner_dims_pos")
    rank = len(split) - len(tiled)
    return tuple(next(sizes) * (next(sizes) if axis in tiled else 1) for axis in range(rank))
