"""Reductions, and the normalisations that are built on them."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, var_operand_def

from nnopt.dialects import index
from nnopt.dialects.dtypes import F32, F64
from nnopt.dialects.formula import (
    Scalar,
    Source,
    Write,
    apply,
    fresh_axes,
    index_value,
    keep_row,
    reduce,
)
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType, type_of
from nnopt.dialects.nn.movement import replaced
from nnopt.dialects.parameters import Int, Ints, Real, Word
from nnopt.dialects.syntax import listed

_COMBINERS = {"sum": "add", "mean": "add", "product": "mul", "max": "max", "min": "min"}

LONG_SUM = 1 << 18
"""Past this many terms, a float32 total would round away much of each new one."""


def _combine(
    function: str, names: Sequence[str], shape: Shape, term: Callable[[Shape], Scalar]
) -> Scalar:
    """A reduction, in float64 if it is a sum that is known to be long."""
    total = reduce(function, names, shape, term)
    if function != "add" or total.dtype != F32 or not index.at_most(LONG_SUM, index.product(shape)):
        return total
    return reduce(function, names, shape, lambda at: term(at).cast(F64)).cast(F32)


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

        total = _combine(_COMBINERS[self.kind.data], [f"k{axis}" for axis in axes], sizes, term)
        if self.kind.data == "mean":
            return total / index_value(index.product(sizes), x.dtype)
        return total


def _along(function: str, size: Index, element: Callable[[Index], Scalar]) -> Scalar:
    return _combine(function, ["k"], (size,), lambda at: element(at[0]))


@irdl_op_definition
class ExtremesOp(TensorOp):
    """The minimum and then the maximum along an axis, which keeps size 2. It takes one pass."""

    name = "nn.extremes"
    input = operand_def(TensorType)
    axis = prop_def(Int)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        (x,) = operands
        require.axis(self.axis.data, len(x.shape))
        return TensorType.of(require.same_dtype(x, kinds="f"), replaced(x.shape, self.axis.data, 2))

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        axis = self.axis.data
        row = keep_row(x.shape[axis], lambda j: x[replaced(at, axis, j)])
        low, high = (_along(function, x.shape[axis], row) for function in ("min", "max"))
        return apply("select", index_value(at[axis]) > 0, high, low)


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
        peak = _along("fmax", size, scores)  # It is faster, and a NaN still reaches the sum.
        powers = keep_row(size, lambda j: apply("exp", scores(j) - peak))
        return powers(at[axis]) * (1 / _along("add", size, powers))


class RowOp(TensorOp, ABC):
    """Normalises each row along the last axis, in one kernel, so the row is read from the cache."""

    input = operand_def(TensorType)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        require.axis(0, len(operands[0].shape))
        require.same_dtype(*operands, kinds="f")
        return operands[0]


@irdl_op_definition
class LogSoftmaxOp(RowOp):
    name = "nn.log_softmax"

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        size = x.shape[-1]
        row = keep_row(size, lambda j: x[(*at[:-1], j)])
        peak = _along("fmax", size, row)  # It is faster, and a NaN still reaches the sum.

        def lesser_power(j: Index) -> Scalar:
            shifted = row(j) - peak
            return apply("select", apply("eq", shifted, 0), 0, apply("exp", shifted))

        # The largest term is exactly 1. Left in the sum, it would round away the small ones, which
        # are all there is to the logarithm of a near certainty.
        peaks = _along("add", size, lambda j: apply("eq", row(j), peak).cast(x.dtype))
        return row(at[-1]) - peak - apply("log1p", _along("add", size, lesser_power) + (peaks - 1))


@irdl_op_definition
class RmsNormOp(RowOp):
    """Divide the last axis by its root mean square. The scale is an op of its own."""

    name = "nn.rms_norm"
    epsilon = prop_def(Real)

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        (x,) = operands
        size = x.shape[-1]
        row = keep_row(size, lambda j: x[(*at[:-1], j)])
        mean_square = _along("add", size, lambda j: row(j) ** 2) / index_value(size, x.dtype)
        return row(at[-1]) * (1 / apply("sqrt", mean_square + self.epsilon.data))


@irdl_op_definition
class LayerNormOp(RowOp):
    """Give the last axis zero mean and unit variance. Scale and shift are ops of their own."""

    name = "nn.layer_norm"
    epsilon = prop_def(Real)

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
    """Normalise each channel with the `statistics`: a mean, and then a variance.

    One that is absent or has no elements is that of the input itself, over all the other axes.
    """

    name = "nn.batch_norm"
    input = operand_def(TensorType)
    scale = operand_def(TensorType)
    bias = operand_def(TensorType)
    statistics = var_operand_def(TensorType)
    axis = prop_def(Int)
    epsilon = prop_def(Real)

    @property
    def mean(self) -> SSAValue | None:
        return self._given(0)

    @property
    def variance(self) -> SSAValue | None:
        return self._given(1)

    @property
    def measures_input(self) -> bool:
        """Whether a statistic is computed when the model runs."""
        return self.mean is None or self.variance is None

    def _given(self, position: int) -> SSAValue | None:
        present = self.statistics[position : position + 1]
        return present[0] if present and type_of(present[0]).size != 0 else None

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        x, scale, bias, *statistics = operands
        require.that(len(statistics) <= 2, "the only statistics are a mean and a variance")
        require.axis(self.axis.data, len(x.shape))
        require.same_dtype(*operands, kinds="f")
        channels = x.shape[self.axis.data]
        for vector in (scale, bias, *(given for given in statistics if given.size != 0)):
            shape = vector.shape
            message = (
                f"the input has {channels} channels, but a parameter has shape {listed(shape)}"
            )
            require.that(len(shape) == 1, message)
            require.equal(shape[0], channels, message)
        return x

    def has_element_formula(self) -> bool:
        # In another op's loops, the statistics would be computed anew for every row.
        return not self.measures_input

    def writes(self, operands: Sequence[Source], axis_names: Sequence[str]) -> list[Write]:
        axes, at = fresh_axes(axis_names, self.type.shape)
        if self.measures_input:  # With the channel outermost, its statistics are computed once.
            axes = {name: axes[name] for name in index.variables(at[self.axis.data])} | axes
        return [Write(axes, at, self.element(at, operands))]

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        x, channel = operands[0], (at[self.axis.data],)
        # A batch is too long to be summed in float32, and a large mean needs the digits too.
        dtype = F64 if self.measures_input else x.dtype

        def entry(operand: int) -> Scalar:
            return operands[operand][channel].cast(dtype)

        own_mean, own_variance = self._moments(x, *channel)
        mean = own_mean if self.mean is None else entry(3)
        variance = own_variance if self.variance is None else entry(4)
        factor = entry(1) / apply("sqrt", variance + self.epsilon.data)
        return ((x[at].cast(dtype) - mean) * factor + entry(2)).cast(x.dtype)

    def _moments(self, x: Source, channel: Index) -> tuple[Scalar, Scalar]:
        axis = self.axis.data
        others = replaced(x.shape, axis)

        def average(term: Callable[[Scalar], Scalar]) -> Scalar:
            def cell(at: Shape) -> Scalar:
                return term(x[(*at[:axis], channel, *at[axis:])].cast(F64))

            total = reduce("add", [f"k{n}" for n in range(len(others))], others, cell)
            return total / index_value(index.product(others), F64)

        def squared_deviation(value: Scalar) -> Scalar:
            deviation = value - mean
            return deviation * deviation

        mean = average(lambda value: value)
        return mean, average(squared_deviation)
