"""Writing `nn` as one writes NumPy. Importers and rewrites build every op through this module.

Inside `with building(insert):`, arithmetic on `Tensor`s hands each new op to `insert`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import F32, HALVES, I64, DType, Number
from nnopt.dialects.index import Index, Shape
from nnopt.errors import ModelError

Operand: TypeAlias = "Tensor | Number"

MAX_JOINED = 32
"""More tensors are concatenated in stages: a kernel's compile time outgrows its length."""


@dataclass(frozen=True)
class _Site:
    insert: Callable[[Any], object]
    location: LocationAttr | None
    serial_numbers: Iterator[int]
    observe: Callable[[Operation], object] | None


_site: ContextVar[_Site] = ContextVar("site")


@contextmanager
def _at(site: _Site) -> Iterator[None]:
    token = _site.set(site)
    try:
        yield
    finally:
        _site.reset(token)


def building(
    insert: Callable[[Any], object], observe: Callable[[Operation], object] | None = None
) -> AbstractContextManager[None]:
    """`observe` sees every op, also those that a nested `building` sends somewhere else."""
    outer = _site.get(None) or _Site(insert, None, itertools.count(1), observe)
    return _at(replace(outer, insert=insert))


def located(location: LocationAttr) -> AbstractContextManager[None]:
    """Give a location to the ops that are built inside."""
    return _at(replace(_site.get(), location=location))


def add(op: Operation) -> list[Tensor]:
    site = _site.get()
    if site.location is not None and not isinstance(op, nn.ConstantOp):
        op.location = site.location
    site.insert(op)
    if site.observe is not None:
        site.observe(op)
    return [Tensor(result) for result in op.results]


def fresh_symbol(stem: str) -> str:
    return f"{stem}#{next(_site.get().serial_numbers)}"


@dataclass(frozen=True)
class Tensor:
    value: SSAValue

    @property
    def shape(self) -> Shape:
        return nn.type_of(self.value).shape

    @property
    def dtype(self) -> DType:
        return nn.type_of(self.value).dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Index:
        return index.product(self.shape)

    def axis(self, axis: int) -> int:
        """An axis that may count from the end, counted from the start."""
        return normalize_axis(axis, self.rank)

    def __add__(self, other: Operand) -> Tensor:
        return build(nn.AddOp, self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return build(nn.AddOp, other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return build(nn.SubOp, self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return build(nn.SubOp, other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return build(nn.MulOp, self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return build(nn.MulOp, other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return build(nn.DivOp, self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return build(nn.DivOp, other, self)

    def __neg__(self) -> Tensor:
        return build(nn.NegOp, self)

    def __abs__(self) -> Tensor:
        return build(nn.AbsOp, self)

    def __lt__(self, other: Operand) -> Tensor:
        return build(nn.LessOp, self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return build(nn.LessOp, other, self)

    def __le__(self, other: Operand) -> Tensor:
        return build(nn.LessEqualOp, self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return build(nn.LessEqualOp, other, self)

    def __and__(self, other: Operand) -> Tensor:
        return build(nn.AndOp, self, other)

    def __or__(self, other: Operand) -> Tensor:
        return build(nn.OrOp, self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return build(nn.XorOp, self, other)

    def __invert__(self) -> Tensor:
        return self ^ constant(~np.zeros((), self.dtype))

    def __lshift__(self, count: Operand) -> Tensor:
        return build(nn.ShlOp, self, count)

    def __rshift__(self, count: Operand) -> Tensor:
        return build(nn.ShrOp, self, count)

    def __mod__(self, other: Operand) -> Tensor:
        """The remainder has the dividend's sign, as `/` rounds integers towards zero."""
        return build(nn.RemOp, self, other)

    def __matmul__(self, other: Tensor) -> Tensor:
        """NumPy's matmul: a vector acts as a matrix and then loses that axis again."""
        a = self.unsqueeze([0]) if self.rank == 1 else self
        b = other.unsqueeze([1]) if other.rank == 1 else other
        product = build(nn.MatmulOp, a, b)
        return product.squeeze([-2] * (self.rank == 1) + [-1] * (other.rank == 1))

    def cast(self, dtype: DType) -> Tensor:
        if dtype == self.dtype:
            return self
        if isinstance(op := self.value.owner, nn.CastOp) and op.implicit.data:
            return Tensor(op.input).cast(dtype)
        return build(nn.CastOp, self, to=dtype)

    def declared_as(self, dtype: DType) -> Tensor:
        """Give an operator's result its type. In 16 bits, later operators read it unrounded."""
        if dtype not in HALVES or self.dtype != F32:
            return self.cast(dtype)
        return build(nn.CastOp, self, to=dtype, implicit=True)

    def bitcast(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else build(nn.BitcastOp, self, to=dtype)

    def reshape(self, shape: Iterable[Index]) -> Tensor:
        shape = tuple(shape)
        return self if shape == self.shape else build(nn.ReshapeOp, self, shape=shape)

    def broadcast(self, shape: Iterable[Index]) -> Tensor:
        shape = tuple(shape)
        return self if shape == self.shape else build(nn.BroadcastOp, self, shape=shape)

    def transpose(self, order: Iterable[int]) -> Tensor:
        order = tuple(order)
        unchanged = order == tuple(range(self.rank))
        return self if unchanged else build(nn.TransposeOp, self, order=order)

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(order)

    def squeeze(self, axes: Iterable[int]) -> Tensor:
        dropped = {self.axis(axis) for axis in axes}
        return self.reshape(size for axis, size in enumerate(self.shape) if axis not in dropped)

    def unsqueeze(self, axes: Sequence[int]) -> Tensor:
        rank = self.rank + len(axes)
        added = {normalize_axis(axis, rank) for axis in axes}
        if len(added) != len(axes):
            raise ModelError(f"the axes {list(axes)} repeat")
        sizes = iter(self.shape)
        return self.reshape([1 if axis in added else next(sizes) for axis in range(rank)])

    def along(self, axis: int, rank: int) -> Tensor:
        """A vector, shaped to broadcast along one axis of a tensor of the given rank."""
        return self.reshape([self.size] + [1] * (rank - axis - 1))

    def narrow(self, axis: int, start: Index, size: Index) -> Tensor:
        return build(
            nn.SliceOp,
            self,
            starts=nn.replaced((0,) * self.rank, axis, start),
            sizes=nn.replaced(self.shape, axis, size),
            steps=(1,) * self.rank,
        )

    def flip(self, axis: int) -> Tensor:
        starts = nn.replaced((0,) * self.rank, axis, self.shape[axis] - 1)
        steps = nn.replaced((1,) * self.rank, axis, -1)
        return build(nn.SliceOp, self, starts=starts, sizes=self.shape, steps=steps)

    def take(self, positions: Tensor, axis: int = 0) -> Tensor:
        return build(nn.GatherOp, self, positions, axis=self.axis(axis))

    def reduce(self, kind: str, axes: Iterable[int]) -> Tensor:
        """The reduced axes stay, with size 1."""
        ordered = tuple(sorted({self.axis(axis) for axis in axes}))
        return build(nn.ReduceOp, self, kind=kind, axes=ordered) if ordered else self


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def build(kind: type[nn.TensorOp], /, *operands: Operand, **parameters: Any) -> Tensor:
    """Add an op. Plain numbers become constants of the type of the last tensor operand."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    values = [x if isinstance(x, Tensor) else constant(x, tensors[-1].dtype) for x in operands]
    return add(kind.of(*(x.value for x in values), **parameters))[0]


def rebuild(op: nn.TensorOp, *operands: Tensor, **changes: Any) -> Tensor:
    """Add an op like `op`, on other operands and with some parameters changed."""
    return build(type(op), *operands, **(op.parameters | changes))


def constant(values: npt.ArrayLike, dtype: DType | None = None, name: str = "constant") -> Tensor:
    return add(nn.ConstantOp.holding(Blob.of(np.asarray(values, dtype), name)))[0]


def sizes(values: Sequence[Index], shape: tuple[int, ...] | None = None) -> Tensor:
    """An int64 tensor, by default a vector, of numbers that may depend on dimension symbols."""
    shape = (len(values),) if shape is None else shape
    if index.symbols(*values):
        return build(nn.SizesOp, values=tuple(values), shape=shape)
    return constant(np.array(values, I64).reshape(shape))


def size_value(size: Index, dtype: DType = I64) -> Tensor:
    """A size as a scalar."""
    return sizes([size], ()).cast(dtype)


def iota(count: Index) -> Tensor:
    return build(nn.IotaOp, count=count)


def full(shape: Iterable[Index], value: Number, dtype: DType) -> Tensor:
    return constant(value, dtype).broadcast(shape)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    while len(parts) > MAX_JOINED:
        starts = range(0, len(parts), MAX_JOINED)
        parts = [concat(parts[start : start + MAX_JOINED], axis) for start in starts]
    return build(nn.ConcatOp, *parts, axis=parts[0].axis(axis))


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([part.unsqueeze([axis]) for part in parts], axis)


def maximum(a: Operand, b: Operand) -> Tensor:
    return build(nn.MaxOp, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return build(nn.MinOp, a, b)


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    return build(nn.SelectOp, condition, if_true, if_false)


def equal(a: Operand, b: Operand) -> Tensor:
    return build(nn.EqualOp, a, b)


def exp(x: Tensor) -> Tensor:
    return build(nn.ExpOp, x)


def log(x: Tensor) -> Tensor:
    return build(nn.LogOp, x)


def sqrt(x: Tensor) -> Tensor:
    return build(nn.SqrtOp, x)
