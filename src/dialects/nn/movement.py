"""Ops that move elements about without computing anything."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, var_operand_def

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64, highest, lowest
from nnopt.dialects.formula import Checked, Padding, Scalar, Source, Write, fresh_axes
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType, type_of
from nnopt.dialects.parameters import Dims, Int, Ints, Real
from nnopt.dialects.syntax import listed


def replaced(shape: Shape, axis: int, *sizes: Index) -> Shape:
    """`shape` with `sizes` standing where `axis` stood."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@irdl_op_definition
class ReshapeOp(TensorOp):
    name = "nn.reshape"
    input = operand_def(TensorType)
    shape = prop_def(Dims)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        message = f"cannot reshape {listed(x.shape)} to {listed(self.shape.data)}"
        require.equal(x.size, index.product(self.shape.data), message)
        return TensorType.of(x.dtype, self.shape.data)

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        source: list[Index] = []
        for old, new in matching_runs(x.shape, self.shape.data):
            source += index.delinearize(
                index.linearize(at[new], self.shape.data[new]), x.shape[old]
            )
        return x[source]


def behind_reshapes(value: SSAValue) -> SSAValue:
    """The tensor that any reshapes before this one start from."""
    while isinstance(value.owner, ReshapeOp):
        value = value.owner.input
    return value


def matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cut two shapes into runs of equal size, so that unrelated axes keep simple indices."""
    old_start = new_start = 0
    for old_end in range(1, len(old)):
        size = index.product(old[old_start:old_end])
        for new_end in range(new_start, len(new) + 1):
            if size == index.product(new[new_start:new_end]):
                yield slice(old_start, old_end), slice(new_start, new_end)
                old_start, new_start = old_end, new_end
                break
    yield slice(old_start, None), slice(new_start, None)


@irdl_op_definition
class TransposeOp(TensorOp):
    """Axis `i` of the result is axis `order[i]` of the input."""

    name = "nn.transpose"
    input = operand_def(TensorType)
    order = prop_def(Ints)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require.that(
            sorted(self.order.data) == list(range(len(x.shape))),
            f"{listed(self.order.data)} is not an order of the axes of {listed(x.shape)}",
        )
        return TensorType.of(x.dtype, [x.shape[axis] for axis in self.order.data])

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        return operands[0][[at[self.order.data.index(axis)] for axis in range(len(at))]]


@irdl_op_definition
class BroadcastOp(TensorOp):
    name = "nn.broadcast"
    input = operand_def(TensorType)
    shape = prop_def(Dims)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        require.broadcasts_to(operands[0].shape, self.shape.data)
        return TensorType.of(operands[0].dtype, self.shape.data)

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        return operands[0].broadcast(at, self.shape.data)


@irdl_op_definition
class SliceOp(TensorOp):
    """Takes `sizes` elements on each axis, from `starts` on and `steps` apart."""

    name = "nn.slice"
    input = operand_def(TensorType)
    starts = prop_def(Dims)
    sizes = prop_def(Dims)
    steps = prop_def(Ints)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        columns = (x.shape, self.starts.data, self.sizes.data, self.steps.data)
        require.that(len({*map(len, columns)}) == 1, "a slice needs one entry for each axis")
        require.that(not index.variables(*self.starts.data), "a start cannot hold a loop variable")
        message = f"the slice reaches outside the shape {listed(x.shape)}"
        for extent, start, size, step in zip(*columns, strict=True):
            for end in (start, start + (size - 1) * step):
                overshoot = index.maximum(-end, end - extent + 1)
                require.at_most(index.minimum(size, overshoot), 0, message)  # Unless it is empty.
        return TensorType.of(x.dtype, self.sizes.data)

    def tied_operand(self) -> SSAValue | None:
        """A slice of the first elements in memory is there already."""
        pairs = zip(type_of(self.input).shape, self.sizes.data, strict=True)
        cut = max((axis for axis, (whole, part) in enumerate(pairs) if whole != part), default=0)
        leads = {*self.starts.data} <= {0} and {*self.steps.data} <= {1}
        return self.input if leads and {*self.sizes.data[:cut]} <= {1} else None

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        columns = zip(self.starts.data, at, self.steps.data, strict=True)
        return operands[0][[start + position * step for start, position, step in columns]]


@irdl_op_definition
class PadOp(TensorOp):
    """Surround the input with `fill`. `pads` lists every axis's start, then every axis's end."""

    name = "nn.pad"
    input = operand_def(TensorType)
    pads = prop_def(Dims)
    fill = prop_def(Real, default_value=Real(0))

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        pads, rank, fill = self.pads.data, len(x.shape), self.fill.data
        require.that(len(pads) == 2 * rank, f"a tensor of rank {rank} needs {2 * rank} pads")
        require.same_dtype(x, kinds="fiub")
        fits = x.dtype.kind == "f" or (
            lowest(x.dtype) <= fill <= highest(x.dtype) and fill == int(fill)
        )
        require.that(fits, f"{fill} is not a value of the input's element type")
        sizes = [pads[axis] + size + pads[rank + axis] for axis, size in enumerate(x.shape)]
        return TensorType.of(x.dtype, sizes)

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        pads, rank = self.pads.data, len(at)
        padded = tuple(axis for axis in range(rank) if (pads[axis], pads[rank + axis]) != (0, 0))
        source = [position - pads[axis] for axis, position in enumerate(at)]
        return operands[0].read(source, Padding(padded, self.fill.data) if padded else None)


@irdl_op_definition
class ConcatOp(TensorOp):
    name = "nn.concat"
    inputs = var_operand_def(TensorType)
    axis = prop_def(Int)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        require.that(bool(operands), "there is nothing to concatenate")
        first, axis = operands[0].shape, self.axis.data
        require.axis(axis, len(first))
        for other in (operand.shape for operand in operands[1:]):
            message = f"shapes {listed(first)} and {listed(other)} do not join on axis {axis}"
            require.that(len(other) == len(first), message)
            for a, b in zip(replaced(first, axis), replaced(other, axis), strict=True):
                require.equal(a, b, message)
        length = index.total(operand.shape[axis] for operand in operands)
        return TensorType.of(require.same_dtype(*operands), replaced(first, axis, length))

    def tied_operand(self) -> SSAValue | None:
        is_outermost = all(size == 1 for size in self.type.shape[: self.axis.data])
        return self.inputs[0] if is_outermost else None

    def writes(self, operands: Sequence[Source], axis_names: Sequence[str]) -> list[Write]:
        axis = self.axis.data
        pieces = []
        start: Index = 0
        for operand in operands:
            axes, at = fresh_axes(axis_names, operand.shape)
            pieces.append(Write(axes, replaced(at, axis, start + at[axis]), operand[at]))
            start += operand.shape[axis]
        return pieces


@irdl_op_definition
class GatherOp(TensorOp):
    """Pick slices along an axis. Negative positions count from the end."""

    name = "nn.gather"
    input = operand_def(TensorType)
    positions = operand_def(TensorType)
    axis = prop_def(Int)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, positions = operands
        axis = self.axis.data
        require.axis(axis, len(x.shape))
        require.that(positions.dtype.kind == "i", "the indices must be signed integers")
        needed = index.minimum(positions.size, 1)
        require.at_most(needed, x.shape[axis], "there is nothing to pick from an empty axis")
        return TensorType.of(x.dtype, replaced(x.shape, axis, *positions.shape))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, positions = operands
        start = self.axis.data
        end = start + len(positions.shape)
        picked = Checked(I64, positions[at[start:end]].cast(I64), x.shape[start])
        return x[[*at[:start], picked, *at[end:]]]
