"""Recognition of functions that exporters spell out op by op."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.nn.builder import Tensor, build
from nnopt.dialects.nn.decompositions.logarithms import log_softmax
from nnopt.dialects.nn.known_values import scalar_constant
from nnopt.transforms.matching import either_order, is_about, producer
from nnopt.transforms.patterns import capture, match
from nnopt.transforms.rewrite_pass import RewritePass
from nnopt.transforms.rewriting import rewrite

_X, _Y = capture("x"), capture("y")
_MEAN = match(nn.ReduceOp, _X, kind="mean", name="mean")
_CENTRED, _RECIPROCAL = _X - _MEAN, 1 / _X
_ERF_GATE, _TANH_GATE = 1 + match(nn.ErfOp, _X), 1 + match(nn.TanhOp, _X)
_FLOORED_DIFFERENCE = match(nn.MaxOp, _MEAN - _Y, 0)
_SHIFTED = match(nn.SubOp, _X, match(nn.ReduceOp, _Y, kind="max", name="peak"), name="shifted")
_SUM_OF_EXP = match(nn.ReduceOp, match(nn.ExpOp, _SHIFTED), kind="sum", name="total")


@rewrite
def recognize_layer_norm(op: nn.DivOp | nn.MulOp) -> Tensor | None:
    """d / sqrt(mean(d * d) + epsilon), where d = x - mean(x) over the last axes.

    Keras multiplies the reciprocal of the root by the layer's scale first.
    """
    for numerator, other in either_order(op):
        spread = _Spread.of(other) if isinstance(op, nn.DivOp) else _Spread.inverted_in(other)
        if spread is None or _centred(numerator) != (spread.x, spread.axes):
            continue
        x, axes = Tensor(spread.x), spread.axes
        if axes and axes == tuple(range(x.rank - len(axes), x.rank)):
            rows = x.reshape([*x.shape[: axes[0]], index.product(x.shape[axes[0] :])])
            result = build(nn.LayerNormOp, rows, epsilon=spread.epsilon).reshape(x.shape)
            return result if spread.scale is None else result * Tensor(spread.scale)
    return None


@rewrite
def recognize_rms_norm(op: nn.DivOp | nn.MulOp) -> Tensor | None:
    """x / sqrt(mean(x * x) + epsilon) over the last axis, or x times that root's reciprocal."""
    for x, other in either_order(op):
        if isinstance(op, nn.MulOp):
            if (inverse := _RECIPROCAL.find(other)) is None:
                continue
            other = inverse["x"].value
        for mean, epsilon in _means_under_root(other):
            is_last = mean.axes.data == (len(op.type.shape) - 1,) and x.type == op.type
            if is_last and _Product.of(mean.input, whole=x) == _Product(1.0, (x, x)):
                return build(nn.RmsNormOp, Tensor(x), epsilon=epsilon)
    return None


def _means_under_root(value: SSAValue) -> Iterator[tuple[nn.ReduceOp, float]]:
    """Yield the ways to read a value as sqrt(mean + epsilon)."""
    root = producer(value, nn.SqrtOp)
    shifted = producer(root.input, nn.AddOp) if root else None
    for variance, offset in either_order(shifted) if shifted else ():
        mean, epsilon = _mean(_uncorrected(variance)), scalar_constant(offset)
        if mean is not None and epsilon is not None:
            yield mean, epsilon


@rewrite
def centre_first(op: nn.AddOp) -> Tensor | None:
    """x * f + (b - mean(x) * f)  ->  (x - mean(x)) * f + b, where f divides by x's deviation.

    TensorFlow normalises so. The two products cancel when the mean is large.
    """
    for scaled, shift in either_order(op):
        product = producer(scaled, nn.MulOp)
        for x, factor in either_order(product) if product else ():
            spread = _Spread.inverted_in(factor)
            if spread is None or spread.x is not x:
                continue
            for term, sign, bias in _terms(shift):
                parts = _Product.of(term, whole=factor)
                others = [part for part in parts.factors if part is not factor]
                if parts.scale * sign != -1 or (len(parts.factors), len(others)) != (2, 1):
                    continue
                if (mean := _mean(others[0])) and (mean.input, mean.axes.data) == (x, spread.axes):
                    result = (Tensor(x) - Tensor(mean.result)) * Tensor(factor)
                    return result if bias is None else result + Tensor(bias)
    return None


def _terms(value: SSAValue) -> list[tuple[SSAValue, int, SSAValue | None]]:
    """Yield the ways to read a value as a signed term, plus perhaps something else."""
    if difference := producer(value, nn.SubOp):
        return [(difference.rhs, -1, difference.lhs)]
    if total := producer(value, nn.AddOp):
        return [(term, 1, rest) for term, rest in either_order(total)]
    return [(value, 1, None)]


@dataclass(frozen=True)
class _Spread:
    """sqrt(mean(d * d) + epsilon), where d = x - mean(x) and both means are over `axes`."""

    x: SSAValue
    axes: tuple[int, ...]
    epsilon: float
    scale: SSAValue | None = None

    @staticmethod
    def of(value: SSAValue) -> _Spread | None:
        for mean, epsilon in _means_under_root(value):
            squares = _Product.of(mean.input)
            match [*map(_centred, squares.factors)]:
                case [(x, axes), same] if same == (x, axes) and axes == mean.axes.data:
                    return _Spread(x, axes, epsilon) if squares.scale == 1 else None
        return None

    @staticmethod
    def inverted_in(value: SSAValue) -> _Spread | None:
        """Match `1 / spread`, or that times a `scale`."""
        product = producer(value, nn.MulOp)
        for inverse, scale in either_order(product) if product else [(value, None)]:
            if (root := _RECIPROCAL.find(inverse)) and (spread := _Spread.of(root["x"].value)):
                return replace(spread, scale=scale)
        return None


@rewrite
def recognize_gelu(op: nn.MulOp | nn.DivOp) -> Tensor | None:
    """0.5 * x * (1 + erf(x / sqrt 2)), or the form with erfc or tanh, its factors in any order."""
    if op.type.dtype.kind != "f":
        return None
    product = _Product.of(op.result, limit=2)
    if product.scale != 0.5 or len(product.factors) != 2:
        return None
    for x, gate in (product.factors, product.factors[::-1]):
        if (erfc := producer(gate, nn.ErfcOp)) and _is_term(erfc.input, -math.sqrt(0.5), x, 1):
            return build(nn.GeluOp, Tensor(x))
        if (erf := _ERF_GATE.find(gate)) and _is_term(erf["x"].value, math.sqrt(0.5), x, 1):
            return build(nn.GeluOp, Tensor(x))
        if (tanh := _TANH_GATE.find(gate)) and _is_gelu_cubic(tanh["x"].value, x):
            return build(nn.GeluOp, Tensor(x), approximate=True)
    return None


@rewrite(_SHIFTED - match(nn.LogOp, _SUM_OF_EXP), shared=True)
def recognize_log_softmax(
    x: Tensor, y: Tensor, peak: nn.ReduceOp, total: nn.ReduceOp
) -> Tensor | None:
    """d - log(sum(exp(d))), where d = x - max(x). As written, it rounds a small result to 0."""
    is_own_peak = peak.axes == total.axes and _same(y.value, x.value)
    return log_softmax(x, total.axes.data) if is_own_peak else None


def _same(a: SSAValue, b: SSAValue) -> bool:
    """Compare two values past their casts, since each use of a narrow value widens it anew."""
    casts = producer(a, nn.CastOp), producer(b, nn.CastOp)
    return a is b or (a.type == b.type and all(casts) and len({x.input for x in casts if x}) == 1)


@dataclass(frozen=True)
class _Product:
    """A constant times some tensors, however the multiplications were bracketed."""

    scale: float
    factors: tuple[SSAValue, ...]

    @staticmethod
    def of(value: SSAValue, limit: int = 4, whole: SSAValue | None = None) -> _Product:
        """Look through at most `limit` levels of ops, and never inside `whole`."""
        op = value.owner
        if (number := scalar_constant(value)) is not None:
            return _Product(number, ())
        if limit and value is not whole and isinstance(op, nn.NegOp):
            inner = _Product.of(op.input, limit - 1 if op.input.has_one_use() else 0, whole)
            return _Product(-inner.scale, inner.factors)
        # A value that is used twice is one factor: it is the x of the function.
        if limit and value is not whole and isinstance(op, nn.MulOp | nn.DivOp | nn.PowOp):
            left, right = (
                _Product.of(x, limit - 1 if x.has_one_use() else 0, whole) for x in op.operands
            )
            if isinstance(op, nn.MulOp):
                return _Product(left.scale * right.scale, left.factors + right.factors)
            if isinstance(op, nn.DivOp) and not right.factors and right.scale:
                return _Product(left.scale / right.scale, left.factors)
            if isinstance(op, nn.PowOp) and not right.factors and right.scale in (2, 3):
                power = int(right.scale)
                return _Product(math.prod([left.scale] * power), left.factors * power)
        return _Product(1.0, (value,))


def _is_term(value: SSAValue, scale: float, x: SSAValue, power: int) -> bool:
    product = _Product.of(value, whole=x)
    return is_about(product.scale, scale) and product.factors == (x,) * power


def _is_gelu_cubic(value: SSAValue, x: SSAValue) -> bool:
    """sqrt(2 / pi) * (x + 0.044715 * x^3)"""
    product = _Product.of(value)
    if not is_about(product.scale, math.sqrt(2 / math.pi)) or len(product.factors) != 1:
        return False
    total = producer(product.factors[0], nn.AddOp)
    return total is not None and any(
        linear is x and _is_term(cubic, nn.GeluOp.CUBIC, x, 3)
        for linear, cubic in either_order(total)
    )


def _mean(value: SSAValue) -> nn.ReduceOp | None:
    reduce = producer(value, nn.ReduceOp)
    return reduce if reduce is not None and reduce.kind.data == "mean" else None


def _centred(value: SSAValue) -> tuple[SSAValue, tuple[int, ...]] | None:
    """Return `x` and the axes, if the value is `x - mean(x)`."""
    found = _CENTRED.find(value)
    return (found["x"].value, found["mean"].axes.data) if found else None


def _uncorrected(variance: SSAValue) -> SSAValue:
    """mean(d * d), from max(mean(d * d) - mean(d)^2, 0). If d is centred, mean(d) is only noise."""
    if (found := _FLOORED_DIFFERENCE.find(variance)) is None:
        return variance
    mean_square: nn.ReduceOp = found["mean"]
    correction = _Product.of(found["y"].value)
    match [*map(_mean, correction.factors)]:
        case [nn.ReduceOp() as mean, same] if same is mean and correction.scale == 1:
            centred, axes = _centred(mean.input), mean_square.axes.data
            is_squared = mean.input in _Product.of(mean_square.input).factors
            if is_squared and centred is not None and centred[1] == mean.axes.data == axes:
                return mean_square.result
    return variance


@dataclass(frozen=True)
class RecognizePass(RewritePass):
    """Turn spelled-out layer norm, RMS norm, GELU and log-softmax into single ops."""

    name = "recognize"
    rewrites = (
        *(centre_first, recognize_layer_norm, recognize_rms_norm),
        *(recognize_gelu, recognize_log_softmax),
    )
