"""Constant folding and propagation: finds the tensors that are constants, or symbolic sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import formula, index, nn
from nnopt.dialects.blob import INLINE_LIMIT, Blob
from nnopt.dialects.dtypes import BOOL, F32, F64, I32, I64, Array, highest, lowest
from nnopt.dialects.index import Index
from nnopt.dialects.nn.base import MAX_TERM
from nnopt.dialects.nn.graph import symbols_used
from nnopt.dialects.nn.interpreter.evaluation import evaluate_op
from nnopt.dialects.nn.tracing import trace
from nnopt.errors import InputError
from nnopt.support.memo import Memo

Fact = TypeVar("Fact")

SMALL = 1 << 16
"""A result of up to this many elements is always worth computing ahead of time."""

_STEPS_LIMIT = 1 << 10
"""This limits the iterations of ordered axes, which the evaluator takes one by one."""

_WORK, _PRODUCT_WORK = 64, 1024
"""Folding may take this many steps for each element allowed. A matrix product's are far cheaper."""

_SIZES_LIMIT = 64

_NO_LIMIT = (2**63 - 1, 2**63)

GROWTH_BUDGET = 1 << 24
"""The elements that all the results computed ahead may add to those of a model's own constants."""

_folded = Memo[Array | None]()
"""Its arrays are shared, so no caller may write to them."""


def constant_value(value: SSAValue | None) -> Array | None:
    return blob.array if value and (blob := nn.constant_blob(value)) else None


def constant_name(value: SSAValue, default: str = "constant") -> str:
    return blob.name if (blob := nn.constant_blob(value)) else default


def is_replaceable(value: SSAValue) -> bool:
    """Whether a user can have a changed copy of a constant, and the model not grow by it."""
    return value.has_one_use() or index.size_hint(nn.type_of(value).size) <= INLINE_LIMIT


def viewed_constant(value: SSAValue) -> Array | None:
    """Finds a constant behind reshapes, broadcasts and slices. A uniform one comes as a scalar."""
    op = value.owner
    if not isinstance(op, nn.ReshapeOp | nn.BroadcastOp | nn.SliceOp):
        if (array := constant_value(value)) is None or not array.size:
            return array
        return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array
    source, shape = viewed_constant(op.input), [n for n in op.type.shape if isinstance(n, int)]
    if source is None or source.ndim == 0:
        return source
    if len(shape) < len(op.type.shape):
        return None
    if isinstance(op, nn.SliceOp):
        leads = {*op.starts.data} == {0} and {*op.steps.data} == {1}
        return source[tuple(map(slice, shape))] if leads else None
    return source.reshape(shape) if isinstance(op, nn.ReshapeOp) else np.broadcast_to(source, shape)


def scalar_constant(value: SSAValue) -> float | None:
    """The value of a constant with a single element."""
    if nn.type_of(value).size != 1 or (array := constant_value(value)) is None:
        return None
    return float(array.item())


def stated_value(value: SSAValue) -> Array | None:
    """A constant's array, or an object array of `Index` for sizes that hold symbols."""
    if isinstance(sizes := value.owner, nn.SizesOp):
        return _settled(np.array(sizes.values.data, object).reshape(sizes.shape.data), sizes)
    return constant_value(value)


def constant_fold(op: nn.TensorOp, operands: Sequence[Array], limit: int = 0) -> Array | None:
    """The op's result from known operands, unless it is too large or beyond the index algebra.

    `limit` allows more elements than `SMALL`. An op that would fault is left to do so at run
    time, for it may stand in a branch that is never taken.
    """
    size, limit = op.type.size, max(limit, SMALL)
    if not isinstance(size, int) or size > limit:
        return None
    # Every block of a model repeats the same arithmetic on shapes.
    is_small = size <= _SIZES_LIMIT and all(x.size <= _SIZES_LIMIT for x in operands)
    signature = op.signature if is_small else None
    key = signature and (signature, *map(_contents, operands))
    return _folded.recall(key, lambda: _fold(op, operands, size, limit))


def _contents(array: Array) -> Hashable:
    return tuple(array.flat) if array.dtype == object else array.tobytes()


def _fold(op: nn.TensorOp, operands: Sequence[Array], size: int, limit: int) -> Array | None:
    if symbols_used(op):
        return None
    try:
        if all(operand.dtype != object for operand in operands):
            return evaluate_op(op, operands, {}) if _is_affordable(op, limit) else None
        return _compute_sizes(op, operands) if size <= _SIZES_LIMIT else None
    except InputError:
        return None


def _is_affordable(op: nn.TensorOp, limit: int) -> bool:
    if isinstance(op, nn.ElementwiseOp | nn.ReshapeOp | nn.TransposeOp | nn.ConcatOp):
        return True
    uses_blas = isinstance(op, nn.MatmulOp) and op.type.dtype in (F32, F64)
    most_work = limit * (_PRODUCT_WORK if uses_blas else _WORK)
    for write in trace([op]):
        extents = dict(write.axes)
        work = index.size_hint(index.product(extents.values()))
        for node in formula.nodes(*write.roots):
            if isinstance(node, formula.Binder):
                extents |= node.axes
            if isinstance(node, formula.Reduce):
                names = node.variables.union(node.axes)
                work = max(work, index.size_hint(index.product(extents.get(n, 1) for n in names)))
        steps = index.size_hint(index.product(extents[name] for name in write.ordered))
        if work > most_work or steps > _STEPS_LIMIT:
            return False
    return True


class _Propagation(ABC, Generic[Fact]):
    """Constant propagation on demand, which looks at each op once. None stands for unknown."""

    def __init__(self) -> None:
        self._facts: dict[SSAValue, Fact | None] = {}

    @abstractmethod
    def _derive(self, op: nn.TensorOp, operands: Sequence[Fact]) -> Fact | None: ...

    def __getitem__(self, wanted: SSAValue) -> Fact | None:
        facts, pending = self._facts, [wanted]
        while pending:
            op = (value := pending[-1]).owner
            if value in facts or not isinstance(op, nn.TensorOp):
                facts.setdefault(pending.pop(), None)
                continue
            known = []
            for operand in op.operands:
                if (fact := facts.get(operand)) is not None:
                    known.append(fact)
                elif operand not in facts:
                    pending.append(operand)
            if pending[-1] is value:
                is_known = len(known) == len(op.operands)
                facts[pending.pop()] = self._derive(op, known) if is_known else None
        return facts[wanted]


class Constness(_Propagation[bool]):
    """Tells which values follow from constants and sizes alone, and computes none of them."""

    def _derive(self, op: nn.TensorOp, operands: Sequence[bool]) -> bool:
        return True

    def __contains__(self, value: SSAValue) -> bool:
        return bool(self[value])


class KnownValues(_Propagation[Array]):
    """Computes values through chains of ops, for an importer that needs a shape or an axis."""

    _budget = GROWTH_BUDGET

    def _derive(self, op: nn.TensorOp, operands: Sequence[Array]) -> Array | None:
        if isinstance(op, nn.ConstantOp | nn.SizesOp):
            return stated_value(op.result)
        if (size := index.size_hint(op.type.size)) > max(self._budget, _SIZES_LIMIT):
            return None
        result = constant_fold(op, operands)
        self._budget -= 0 if result is None else size
        return result


def quotient(a: Index, b: Index) -> Index | None:
    return a // b if index.at_most(0, a) and index.at_most(0, b) else None


def remainder(a: Index, b: Index) -> Index | None:
    return a % b if index.at_most(0, a) and index.at_most(0, b) else None


def is_less(a: Index, b: Index) -> bool | None:
    return True if index.at_most(a + 1, b) else False if index.at_most(b, a) else None


def is_equal(a: Index, b: Index) -> bool | None:
    return True if a == b else False if is_less(a, b) or is_less(b, a) else None


def _smaller(a: Index, b: Index) -> Index:
    """Exporters write the largest int64 for "no limit", and no size exceeds it."""
    if index.symbols(a, b) and (a in _NO_LIMIT or b in _NO_LIMIT):
        return b if a in _NO_LIMIT else a
    return index.minimum(a, b)


def _could_overflow(size: Index | None) -> bool:
    """Such an expression cannot be a size, so it is left for the model to compute as data."""
    return isinstance(size, index.Expr) and index.largest_number(size) > MAX_TERM


_ON_SIZES: dict[type[nn.TensorOp], Callable[..., Index | None]] = {
    nn.AddOp: lambda a, b: a + b,
    nn.SubOp: lambda a, b: a - b,
    nn.MulOp: lambda a, b: a * b,
    nn.NegOp: lambda a: -a,
    nn.DivOp: quotient,
    nn.RemOp: remainder,
    nn.MinOp: _smaller,
    nn.MaxOp: lambda a, b: -_smaller(-a, -b),
    nn.EqualOp: is_equal,
    nn.LessOp: is_less,
    nn.LessEqualOp: lambda a, b: is_less(a, b + 1),
    nn.SelectOp: lambda condition, a, b: a if condition else b,
    nn.CastOp: lambda a: a,
    nn.AbsOp: lambda a: index.maximum(a, -a),
}
_MOVES = (nn.ReshapeOp, nn.TransposeOp, nn.BroadcastOp, nn.SliceOp, nn.ConcatOp, nn.GatherOp)


def _compute_sizes(op: nn.TensorOp, operands: Sequence[Array]) -> Array | None:
    compares = isinstance(op, nn.EqualOp | nn.LessOp | nn.LessEqualOp)
    if op.type.dtype not in (I32, I64) and not compares:
        return None
    if function := _ON_SIZES.get(type(op)):
        args = (operand.astype(object) for operand in operands)
        results = np.array(np.frompyfunc(function, len(operands), 1)(*args), object)
        return None if any(map(_could_overflow, results.flat)) else _settled(results, op)
    if isinstance(op, nn.ReduceOp) and op.kind.data in ("sum", "product"):
        combine = np.add if op.kind.data == "sum" else np.multiply
        return _settled(
            np.array(combine.reduce(operands[0], op.axes.data, keepdims=True), object), op
        )
    if not isinstance(op, _MOVES):
        return None
    # Move numbered stand-ins with the ordinary evaluator, then look the real entries up.
    data_count = 1 if isinstance(op, nn.GatherOp) else len(operands)
    if any(operand.dtype == object for operand in operands[data_count:]):
        return None
    entries: list[Index] = []
    stand_ins = []
    for operand in operands[:data_count]:
        stand_ins.append(np.arange(operand.size).reshape(operand.shape) + len(entries))
        entries += operand.ravel().tolist()
    moved = _evaluate_on_stand_ins(op, [*stand_ins, *operands[data_count:]])
    picked = np.array([entries[number] for number in moved.ravel()], object)
    return _settled(picked.reshape(moved.shape), op)


def _evaluate_on_stand_ins(op: nn.TensorOp, operands: Sequence[Array]) -> Array:
    # A twin of the op on fresh constants, since tracing reads one-element constants from the IR.
    constants = [nn.ConstantOp.holding(Blob.of(np.asarray(operand))) for operand in operands]
    twin = type(op).of(*(constant.result for constant in constants), **op.parameters)
    twin.location = op.location
    return evaluate_op(twin, [np.asarray(operand) for operand in operands], {})


def _settled(values: Array, op: nn.TensorOp) -> Array | None:
    """An ordinary array again if no symbol is left."""
    entries = values.ravel().tolist()
    if any(entry is None for entry in entries):
        return None
    if op.type.dtype != BOOL and index.symbols(*entries):
        return values
    if any(not lowest(op.type.dtype) <= entry <= highest(op.type.dtype) for entry in entries):
        return None
    return values.astype(op.type.dtype)
