"""Writing `nn` as one writes NumPy. Importers and rewrites build every op through this module.

Inside `with building(insert):`, arithmetic on `Tensor`s hands each new op to `insert`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import F32, HALVES, I64, NAMES, DType, Number
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.subscripts import Span, subscripted
from nnopt.dialects.parameters import Dims, ElementType
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UsageError

Operand: TypeAlias = "Tensor | Number"

MAX_JOINED = 32
"""More tensors are concatenated in stages: a kernel's compile time outgrows its length."""


class _Site(NamedTuple):
    insert: Callable[[Any], object]
    location: LocationAttr | None
    serial_numbers: Iterator[int]
    observe: Callable[[Operation], object] | None


_site: ContextVar[_Site] = ContextVar("site")


class _At:
    """Builds at a site within a block. It is entered for every node and every rewrite tried."""

    def __init__(self, site: _Site) -> None:
        self._site = site

    def __enter__(self) -> None:
        self._token = _site.set(self._site)

    def __exit__(self, *details: object) -> None:
        _site.reset(self._token)


def building(
    insert: Callable[[Any], object], observe: Callable[[Operation], object] | None = None
) -> AbstractContextManager[None]:
    """`observe` sees every op, also those that a nested `building` sends somewhere else."""
    outer = _site.get(None) or _Site(insert, None, itertools.count(1), None)
    return _At(_Site(insert, outer.location, outer.serial_numbers, observe or outer.observe))


def builds_into(insert: Callable[[Any], object]) -> bool:
    return (site := _site.get(None)) is not None and site.insert == insert


def _current_site() -> _Site:
    if (site := _site.get(None)) is None:
        raise UsageError(
            "ops can be built only in a pass on the graph, a rewrite, a converter "
            "or a function given to build_model"
        )
    return site


def current_place() -> Callable[[], AbstractContextManager[None]]:
    """Return a function that builds at the end of the present block, from a region inside it."""
    return partial(building, _current_site().insert)


def located(location: LocationAttr) -> AbstractContextManager[None]:
    """Give a location to the ops that are built inside."""
    return _At(_current_site()._replace(location=location))


def named(name: str) -> AbstractContextManager[None]:
    """Make the ops that are built inside count as one source node."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"a node's name is a string, not {name!r}")
    return located(provenance.location_of([name]))


def add(op: Operation) -> list[Tensor]:
    site = _current_site()
    if site.location is not None and not isinstance(op, nn.ConstantOp):
        op.location = site.location
    site.insert(op)
    if site.observe is not None:
        site.observe(op)
    return [Tensor(result) for result in op.results]


def fresh_symbol(stem: str) -> str:
    return f"{stem}#{next(_current_site().serial_numbers)}"


@dataclass(frozen=True)
class Tensor:
    value: SSAValue

    __array_ufunc__ = None
    """With this, `array * tensor` builds an op too."""
    __iter__ = None

    def __post_init__(self) -> None:
        if not isinstance(self.value, SSAValue):
            raise UsageError(
                "Tensor takes an op's operand or result, as in Tensor(op.result), "
                f"not {_kind_of(self.value)}"
            )

    def __repr__(self) -> str:
        return f"Tensor({nn.type_of(self.value).data})"

    @property
    def producer(self) -> Operation | None:
        """The op that computes it, or None for an input of the model or of a loop's body."""
        return self.value.owner if isinstance(self.value.owner, Operation) else None

    @property
    def users(self) -> list[Operation]:
        """The ops in the graph that read it, each once. `func.return` reads the outputs."""
        readers = dict.fromkeys(use.operation for use in self.value.uses)
        return [op for op in reversed(readers) if op.parent is not None]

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

    def __pow__(self, other: Operand) -> Tensor:
        return build(nn.PowOp, self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return build(nn.PowOp, other, self)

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
        other = other if isinstance(other, Tensor) else _as_operand(other, self.dtype)
        a = self.unsqueeze([0]) if self.rank == 1 else self
        b = other.unsqueeze([1]) if other.rank == 1 else other
        product = build(nn.MatmulOp, a, b)
        return product.squeeze([-2] * (self.rank == 1) + [-1] * (other.rank == 1))

    def __getitem__(self, key: object) -> Tensor:
        """NumPy's basic indexing. A position or a bound may be a dynamic size."""
        spans, shape = subscripted(self.shape, key)
        is_whole = spans == [Span(0, length) for length in self.shape]
        return (self if is_whole else self.slice(spans)).reshape(shape)

    def cast(self, dtype: DType) -> Tensor:
        if (dtype := ElementType.of(dtype).data) == self.dtype:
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
        """One size may be -1, for what is left over."""
        shape = Dims.of(shape).data
        if -1 in shape:
            others = index.product(size for size in shape if size != -1)
            if shape.count(-1) > 1 or index.bounds(others).high <= 0:
                raise ModelError(f"cannot reshape {listed(self.shape)} to {listed(shape)}")
            shape = nn.replaced(shape, shape.index(-1), self.size // others)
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

    def slice(self, spans: Sequence[Span]) -> Tensor:
        starts, sizes, steps = ([span[field] for span in spans] for field in range(3))
        return build(nn.SliceOp, self, starts=starts, sizes=sizes, steps=steps)

    def narrow(self, axis: int, start: Index, size: Index, step: int = 1) -> Tensor:
        spans = [Span(0, length) for length in self.shape]
        spans[self.axis(axis)] = Span(start, size, step)
        return self.slice(spans)

    def flip(self, axis: int) -> Tensor:
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], step=-1)

    def split(self, parts: int | Sequence[Index], axis: int) -> list[Tensor]:
        """Cut an axis into a number of equal parts, or into parts of the given sizes."""
        length = self.shape[self.axis(axis)]
        is_count = not isinstance(parts, Iterable)
        if isinstance(parts, Iterable):
            sizes = list(parts)
        else:
            sizes = [length // int(parts) for _ in range(parts)]
        if index.total(sizes) != length or not sizes:
            wanted = f"{parts} equal parts" if is_count else f"parts of sizes {listed(sizes)}"
            raise ModelError(f"an axis of size {length} does not split into {wanted}")
        starts = itertools.accumulate(sizes, initial=0)
        return [self.narrow(axis, start, size) for start, size in zip(starts, sizes, strict=False)]

    def take(self, positions: Tensor, axis: int = 0) -> Tensor:
        return build(nn.GatherOp, self, positions, axis=self.axis(axis))

    def reduce(self, kind: str, axes: int | Iterable[int]) -> Tensor:
        """The reduced axes stay, with size 1."""
        axes = axes if isinstance(axes, Iterable) else [axes]
        ordered = tuple(sorted({self.axis(axis) for axis in axes}))
        return build(nn.ReduceOp, self, kind=kind, axes=ordered) if ordered else self


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def as_tensor(given: Tensor | SSAValue) -> Tensor:
    return given if isinstance(given, Tensor) else Tensor(given)


def _as_operand(given: object, dtype: DType | None) -> Tensor:
    if isinstance(given, Tensor | SSAValue):
        return as_tensor(given)
    if not isinstance(given, int | float | np.generic | np.ndarray):
        advice = "; an op's result is op.result" * isinstance(given, Operation)
        raise UsageError(
            f"an operand is a tensor, a number or an array, not {_kind_of(given)}{advice}"
        )
    if dtype is None:
        raise UsageError("one operand must be a tensor, to give the others a type; use constant")
    if dtype.kind in "biu" and not _holds(dtype, given):
        raise ModelError(
            f"the tensor is {NAMES[dtype]}, which cannot hold "
            f"{'the values of the array' if np.ndim(given) else given}; cast the tensor first"
        )
    return constant(given, dtype)


def _holds(dtype: DType, values: npt.ArrayLike) -> bool:
    try:
        with np.errstate(invalid="ignore"):
            return bool(np.all(np.asarray(values, dtype) == values))
    except (OverflowError, ValueError):
        return False


def _kind_of(given: object) -> str:
    return "None" if given is None else f"a {type(given).__name__}"


def build(kind: type[nn.TensorOp], /, *operands: Operand | SSAValue, **parameters: Any) -> Tensor:
    """Add an op. Numbers and arrays become constants of the type of the last tensor operand."""
    _current_site()
    if not (isinstance(kind, type) and issubclass(kind, nn.TensorOp)):
        raise UsageError(f"build takes a class of ops first, such as nn.ReluOp, not {kind!r}")
    if "get_irdl_definition" not in vars(kind):
        raise UsageError(f"{kind.__name__} is a family of ops, or lacks @define_op")
    tensors = [x for x in operands if isinstance(x, Tensor | SSAValue)]
    dtype = as_tensor(tensors[-1]).dtype if tensors else None
    return add(kind.of(*(_as_operand(x, dtype).value for x in operands), **parameters))[0]


def rebuild(op: nn.TensorOp, *operands: Tensor | SSAValue, **changes: Any) -> Tensor:
    """Add an op like `op`, on other operands and with some parameters changed."""
    return build(type(op), *operands, **(op.parameters | changes))


def constant(values: npt.ArrayLike, dtype: DType | None = None, name: str = "constant") -> Tensor:
    array = np.asarray(values, dtype)
    if array.dtype not in NAMES:
        raise UsageError(f"a constant holds numbers, and not elements of type {array.dtype}")
    return add(nn.ConstantOp.holding(Blob.of(array, name)))[0]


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


def concat(parts: Sequence[Tensor | SSAValue], axis: int) -> Tensor:
    if not parts:
        raise ModelError("there are no tensors to concatenate")
    while len(parts) > MAX_JOINED:
        starts = range(0, len(parts), MAX_JOINED)
        parts = [concat(parts[start : start + MAX_JOINED], axis) for start in starts]
    return build(nn.ConcatOp, *parts, axis=as_tensor(parts[0]).axis(axis))


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([part.unsqueeze([axis]) for part in parts], axis)


def maximum(a: Operand, b: Operand) -> Tensor:
    return build(nn.MaxOp, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return build(nn.MinOp, a, b)


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    """Of two numbers, neither gives the other a type, so they would take the condition's."""
    if not any(isinstance(x, Tensor | SSAValue | bool) for x in (if_true, if_false)):
        raise UsageError("one of where's choices must be a tensor, to give a type; use constant")
    return build(nn.SelectOp, condition, if_true, if_false)


def equal(a: Operand, b: Operand) -> Tensor:
    return build(nn.EqualOp, a, b)


def exp(x: Tensor) -> Tensor:
    return build(nn.ExpOp, x)


def log(x: Tensor) -> Tensor:
    return build(nn.LogOp, x)


def sqrt(x: Tensor) -> Tensor:
    return build(nn.SqrtOp, x)
