"""Complex tensors, which never reach the IR. During import each is a pair of real tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from nnopt.dialects.dtypes import F32, F64, Array, DType
from nnopt.dialects.nn.builder import Tensor, full
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.errors import ModelError
from nnopt.importers.registry import Converter

PART_TYPES = {"complex64": F32, "complex128": F64}


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @staticmethod
    def of(x: Numbers) -> Complex:
        return x if isinstance(x, Complex) else Complex(x, full(x.shape, 0, x.dtype))

    @staticmethod
    def stored(array: Array, build: Callable[[Array], Tensor]) -> Complex:
        return Complex(build(array.real.copy()), build(array.imag.copy()))

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def product(self, other: Complex, times: Callable[[Tensor, Tensor], Tensor]) -> Complex:
        """Extend a product of real tensors, elementwise or of matrices, to complex ones."""
        return Complex(
            times(self.real, other.real) - times(self.imag, other.imag),
            times(self.real, other.imag) + times(self.imag, other.real),
        )

    def __mul__(self, other: Complex) -> Complex:
        return self.product(other, Tensor.__mul__)


Numbers: TypeAlias = Tensor | Complex


def declared_as(x: Numbers, dtype: DType, is_complex: bool) -> Numbers:
    """Give a result its declared type. As in a cast, a real type keeps only the real part."""
    if is_complex:
        return Complex.of(x).map(lambda part: part.cast(dtype))
    return (x.real if isinstance(x, Complex) else x).declared_as(dtype)


def part_by_part(convert: Callable[[list[Any]], Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Convert an operator that is linear in its complex inputs, once for each of their parts."""
    reals = convert([x.real if isinstance(x, Complex) else x for x in inputs])
    imags = convert([x.imag if isinstance(x, Complex) else x for x in inputs])
    # Each conversion gives a data-dependent size a symbol of its own.
    pairs = zip(reals, imags, strict=True)
    return [Complex(real, with_shape(imag, real.shape, "imaginary part")) for real, imag in pairs]


def check_complex_inputs(form: Converter[Any], inputs: Sequence[object]) -> None:
    """Require each input to be real or complex as its parameter's annotation says."""
    for position, x in enumerate(inputs):
        if x is None or not isinstance(x, form.parameter(position).annotation):
            raise ModelError(f"its input {position} has the wrong element type")
