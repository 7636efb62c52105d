"""Reductions, and the normalisations that are built on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from nnopt.dialects import index
from nnopt.dialects.formula import Scalar, Source, apply, index_value, keep_row, reduce
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.nn.movement import replaced
from nnopt.dialects.parameters import Int, Ints, Real, Word
from nnopt.dialects.syntax import listed

_COMBINERS = {"sum": "add", "mean": "add", "product": "mul", "max": "max", "min": "min"}


@irdl_op_definition
class ReduceOp(TensorOp):
    """The reduced axes stay in the result, with size 1."""

    name = "nn.reduce"
    input = operand_def(TensorType)
    kind = prop_def(Word)
    axes = prop_def(Ints)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        kind, axes = self.kind.data, self.axes.data
        require.that(kind in _COMBINERS, f"the kind must be one of {', '.join(_COMBINERS)}")
        require.that(list(axes) == sorted(set(axes)), "the axes must be distinct and ascending")
        for axis in axes:
            require.axis(axis, len(x.shape))
        dtype = require.same_dtype(x, kinds="fiub" if kind in ("max", "min") else "fiu")
        return TensorType.of(dtype, [1 if a in axes else size for a, size in enumerate(x.shape)])

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        axes = self.axes.data
        sizes = tuple(x.shape[axis] for axis in axes)

        def term(inner: Shape) -> Scalar:
            reduced = dict(zip(axes, inner, strict=True))
            return x[[reduced.get(axis, position) for axis, position in enumerate(at)]]

        total = reduce(_COMBINERS[self.kind.data], [f"k{axis}" for axis in axes], sizes, term)
        if self.kind.data == "mean":
            return total / index_value(index.product(sizes), x.dtype)
        return total


def _along(function: str, size: Index, element: Callable[[Index], Scalar]) -> Scalar:
    return reduce(function, ["k"], (size,), lambda at: element(at[0]))


@irdl_op_definition
class SoftmaxOp(TensorOp):
    name = "nn.softmax"
    input = operand_def(TensorType)
    axis = prop_def(Int)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        require.axis(self.axis.data, len(operands[0].shape))
        require.same_dtype(*operands, kinds="f")
        return operands[0]

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        axis = self.axis.data
        size = x.shape[axis]
        scores = keep_row(size, lambda j: x[replaced(at, axis, j)])
        peak = _along("max", size, scores)
        powers = keep_row(size, lambda j: apply("exp", scores(j) - peak))
        return powers(at[axis]) * (1 / _along("add", size, powers))


@irdl_op_definition
class LayerNormOp(TensorOp):
    """Give the last axis zero mean and unit variance. Scale and shift are ops of their own."""

    name = "nn.layer_norm"
    input = operand_def(TensorType)
    epsilon = prop_def(Real)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        require.axis(0, len(operands[0].shape))
        require.same_dtype(*operands, kinds="f")
        return operands[0]

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        size = x.shape[-1]
        count = index_value(size, x.dtype)
        row = keep_row(size, lambda j: x[(*at[:-1], j)])
        mean = _along("add", size, row) / count

        def squared_deviation(j: Index) -> Scalar:
            # The mean of squares less the squared mean would cancel when the mean is large.
            deviation = row(j) - mean
            return deviation * deviation

        variance = _along("add", size, squared_deviation) / count
        return (row(at[-1]) - mean) * (1 / apply("sqrt", variance + self.epsilon.data))


@irdl_op_definition
class BatchNormOp(TensorOp):
    """Normalise each channel with given statistics."""

    name = "nn.batch_norm"
    input = operand_def(TensorType)
    scale = operand_def(TensorType)
    bias = operand_def(TensorType)
    mean = operand_def(TensorType)
    variance = operand_def(TensorType)
    axis = prop_def(Int)
    epsilon = prop_def(Real)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, *vectors = operands
        require.axis(self.axis.data, len(x.shape))
        require.same_dtype(*operands, kinds="f")
        channels = x.shape[self.axis.data]
        for shape in (vector.shape for vector in vectors):
            message = (
                f"the input has {channels} channels, but a parameter has shape {listed(shape)}"
            )
            require.that(len(shape) == 1, message)
            require.equal(shape[0], channels, message)
        return x

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        scale, bias, mean, variance = (vector[(at[self.axis.data],)] for vector in operands[1:])
        factor = scale / apply("sqrt", variance + self.epsilon.data)
        return (operands[0][at] - mean) * factor + bias
