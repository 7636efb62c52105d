"""The ops that make, take apart and compute with complex numbers."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F64
from nnopt.dialects.nn.builder import Tensor, build, equal, exp, full, log, maximum, sqrt, where
from nnopt.importers.nodes import Node
from nnopt.importers.tensorflow.complex_numbers import Complex, Numbers
from nnopt.importers.tensorflow.ops import arithmetic, layers, shapes
from nnopt.importers.tensorflow.registry import on_complex

_BIG = 2.0**600
"""Scaling by this brings any float64 whose square is out of range back into range."""


@on_complex("Complex")
def from_parts(real: Tensor, imag: Tensor) -> Complex:
    shape = nn.Requirements().broadcast(real.shape, imag.shape)
    return Complex(real.broadcast(shape), imag.broadcast(shape))


@on_complex("Cast", "Real")
def cast(x: Numbers) -> Numbers:
    """The result's declared type does the work."""
    return x


@on_complex("Imag")
def imaginary_part(z: Complex) -> Tensor:
    return z.imag


@on_complex("Conj")
def conjugate(z: Complex) -> Complex:
    return z.conjugate()


@on_complex("ComplexAbs")
def magnitude(z: Complex) -> Tensor:
    if z.real.dtype != F64:  # Its squares fit in float64.
        wide = z.map(lambda part: part.cast(F64))
        return sqrt(wide.real * wide.real + wide.imag * wide.imag).cast(z.real.dtype)
    peak = maximum(abs(z.real), abs(z.imag))
    scale = where(peak > _BIG**0.5, 1 / _BIG, where(peak < _BIG**-0.5, _BIG, full((), 1, F64)))
    z = z.map(lambda part: part * scale)
    return sqrt(z.real * z.real + z.imag * z.imag) / scale


@on_complex("Angle")
def angle(z: Complex) -> Tensor:
    return arithmetic.angle(z.imag, z.real)


@on_complex("Mul")
def multiply(a: Complex, b: Complex) -> Complex:
    return a * b


@on_complex("Square")
def square(z: Complex) -> Complex:
    return z * z


@on_complex("Div", "RealDiv")
def divide(a: Complex, b: Complex) -> Complex:
    """Dividing by the magnitude twice avoids its square, which may overflow."""
    size = magnitude(b)
    return (a * b.conjugate().map(lambda part: part / size)).map(lambda part: part / size)


@on_complex("DivNoNan")
def divide_no_nan(a: Complex, b: Complex) -> Complex:
    is_zero = equal(b.real, 0) & equal(b.imag, 0)
    return divide(a, b).map(lambda part: where(is_zero, 0, part))


@on_complex("Reciprocal", "Inv")
def reciprocal(z: Complex) -> Complex:
    return divide(ones_like(z), z)


@on_complex("Sign")
def direction(z: Complex) -> Complex:
    return divide_no_nan(z, Complex.of(magnitude(z)))


@on_complex("OnesLike")
def ones_like(z: Complex) -> Complex:
    return Complex.of(full(z.real.shape, 1, z.real.dtype))


def _from_polar(size: Tensor, phase: Tensor) -> Complex:
    return Complex(size * build(nn.CosOp, phase), size * build(nn.SinOp, phase))


@on_complex("Exp")
def exponential(z: Complex) -> Complex:
    return _from_polar(exp(z.real), z.imag)


@on_complex("Log")
def logarithm(z: Complex) -> Complex:
    return Complex(log(magnitude(z)), angle(z))


@on_complex("Sqrt")
def square_root(z: Complex) -> Complex:
    return _from_polar(sqrt(magnitude(z)), angle(z) / 2)


@on_complex("Equal", "NotEqual", ignores=["incompatible_shape_error"])
def compare(node: Node, a: Complex, b: Complex) -> Tensor:
    same = equal(a.real, b.real) & equal(a.imag, b.imag)
    return same if node.op_type == "Equal" else ~same


@on_complex("ConjugateTranspose")
def conjugate_transpose(node: Node, z: Complex, perm: Tensor) -> Complex:
    return z.conjugate().map(lambda part: shapes.transpose(node, part, perm))


@on_complex("MatMul", ignores=["grad_a", "grad_b"])
def matmul(a: Complex, b: Complex, *, transpose_a: bool, transpose_b: bool) -> Complex:
    return a.product(
        b, lambda x, y: layers.matmul(x, y, transpose_a=transpose_a, transpose_b=transpose_b)
    )


@on_complex("BatchMatMul", "BatchMatMulV2", ignores=["grad_x", "grad_y"])
def batch_matmul(a: Complex, b: Complex, *, adj_x: bool, adj_y: bool) -> Complex:
    a, b = a.conjugate() if adj_x else a, b.conjugate() if adj_y else b
    return a.product(b, lambda x, y: layers.batch_matmul(x, y, adj_x=adj_x, adj_y=adj_y))
