"""Evaluating one op: its formula, interpreted on whole NumPy arrays.

Each loop variable of a formula gets one array axis, so a node's value is an array that has
size 1 along every variable that it does not depend on.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.ir import Block, SSAValue

from nnopt.dialects import formula, index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import F64, I32, I64, Array, DType, unsigned_like
from nnopt.dialects.formula import Scalar
from nnopt.dialects.index import Index, static_size
from nnopt.dialects.index.evaluation import on_grid
from nnopt.dialects.nn.tracing import trace
from nnopt.dialects.primitives import PRIMITIVES, REDUCTIONS
from nnopt.errors import InputError

_EXACT_TERMS = 1 << 21
"""A sum of this many products of 32 bits fits the 53 bits of a float64."""

_MOST_CODES = 1 << 22


def evaluate_op(op: nn.TensorOp, operands: Sequence[Array], sizes: Mapping[str, int]) -> Array:
    if isinstance(op, nn.ConstantOp):
        return op.value.data.array
    if (
        isinstance(op, nn.PackedMatmulOp)
        and operands[1].size > _MOST_CODES
        and len(operands[1]) > 1
    ):
        return _by_columns(op, operands, sizes)
    result = np.empty([static_size(size, sizes) for size in op.type.shape], op.type.dtype)
    tensors = dict(zip(op.operands, operands, strict=True)) | {op.result: result}
    try:
        with np.errstate(all="ignore"):
            for write in trace([op]) if result.size else ():
                ordered = [name for name in write.axes if name in write.ordered]
                for step in np.ndindex(*(static_size(write.axes[name], sizes) for name in ordered)):
                    fixed = dict(zip(ordered, step, strict=True))
                    _Interpreter(write, tensors, sizes, fixed).assign(result)
    except InputError as error:
        raise InputError(f"{provenance.describe(op)}: {error}") from None
    return result


def _by_columns(
    op: nn.PackedMatmulOp, operands: Sequence[Array], sizes: Mapping[str, int]
) -> Array:
    """Evaluate a large product in slices, since decoding its weights takes 20 bytes for each."""
    x, codes, *parameters = operands
    whole = [codes, *(np.broadcast_to(p, codes.shape[:2]) if p.size > 1 else p for p in parameters)]
    step, parts = max(_MOST_CODES // codes[0].size, 1), []
    for at in range(0, len(codes), step):
        arrays = [x, *(array[at : at + step] if array.size > 1 else array for array in whole)]
        block = Block(arg_types=[nn.TensorType.of(array.dtype, array.shape) for array in arrays])
        parts.append(evaluate_op(type(op).of(*block.args, **op.parameters), arrays, sizes))
    return np.concatenate(parts, -1)


def _small_operands(operands: Sequence[Scalar]) -> list[Scalar] | None:
    """The integers of up to 16 bits that two i32 operands were widened from.

    In float64 their products sum exactly, and BLAS does that many times faster.
    """
    casts = (x for x in operands if isinstance(x, formula.Apply) and x.function == "cast")
    sources = [x.args[0] for x in casts if x.dtype == I32]
    small = [x for x in sources if x.dtype.kind in "iu" and x.dtype.itemsize <= 2]
    return small if len(small) == len(operands) else None


class _Interpreter:
    """Evaluates one write, at one `fixed` point of its ordered axes and at all of the others."""

    def __init__(
        self,
        write: formula.Write,
        tensors: Mapping[SSAValue, Array],
        sizes: Mapping[str, int],
        fixed: Mapping[str, int],
    ) -> None:
        self.write, self.tensors, self.sizes, self.fixed = write, tensors, sizes, fixed
        axes = write.axes | dict.fromkeys(fixed, 1)
        for node in formula.nodes(*write.roots):
            if isinstance(node, formula.Binder):
                axes |= node.axes
        self.extents = {name: static_size(extent, sizes) for name, extent in axes.items()}
        self.position = {name: axis for axis, name in enumerate(axes)}
        self.values: dict[Scalar, Array] = {}

    def assign(self, result: Array) -> None:
        if not all(self.extents[name] for name in self.write.axes):
            return
        value, view = (
            self.value(self.write.value),
            self.strided(result, self.write.at, writeable=True),
        )
        if view is None:
            *picks, value = np.broadcast_arrays(*self.picks(self.write.at), value)
            result[tuple(picks)] = value
        else:
            view[...] = value

    def shape_over(self, names: frozenset[str]) -> list[int]:
        return [extent if name in names else 1 for name, extent in self.extents.items()]

    def value(self, node: Scalar) -> Array:
        if node not in self.values:
            value = np.asarray(self.compute(node), node.dtype)
            self.values[node] = value if value.ndim else value.reshape([1] * len(self.extents))
        return self.values[node]

    def compute(self, node: Scalar) -> Array:
        match node:
            case formula.Literal():
                return np.asarray(node.value)
            case formula.IndexValue():
                return self.at(node.value)
            case formula.Apply():
                primitive = PRIMITIVES[node.function]
                args = [self.value(arg) for arg in node.args]
                return primitive.numpy(*args, *([node.dtype] if primitive.converts else []))
            case formula.Choice():
                return np.asarray(
                    np.choose(self.at(node.position), [*map(self.value, node.options)])
                )
            case formula.Checked():
                return self.checked(self.value(node.position), static_size(node.extent, self.sizes))
            case formula.Read():
                return self.read(node)
            case formula.Reduce():
                return self.reduce(node)
            case formula.Iterate():
                return self.iterate(node)
            case formula.RowRead():
                return self.read_row(node)
        raise AssertionError(f"{type(node).__name__} has no value of its own")

    def read_row(self, node: formula.RowRead) -> Array:
        (name,), at = node.row.axes, self.at(node.position)
        row, axis = self.spread(node.row.body, node.row), self.position[name]
        if not node.is_padded:
            return np.take_along_axis(row, at, axis)
        inside = at < self.extents[name]
        return np.where(inside, np.take_along_axis(row, at * inside, axis), 0)

    def iterate(self, node: formula.Iterate) -> Array:
        (level,), value = node.axes, self.value(node.initial)
        inner = [x for x in formula.nodes(node.body, node.moving) if level in x.variables]
        for _ in range(self.extents[level]):
            for stale in inner:
                self.values.pop(stale, None)
            self.values[node.carried] = value
            if not self.value(node.moving).any():
                break
            value = self.value(node.body)
        return value

    def at(self, value: Index) -> Array:
        return on_grid(index.substitute(value, self.fixed), self.extents, self.sizes)

    @staticmethod
    def checked(positions: Array, extent: int) -> Array:
        outside = positions[(positions < -extent) | (positions >= extent)]
        if outside.size:
            raise InputError(f"index {outside[0]} is out of range for an axis of size {extent}")
        return np.where(positions < 0, positions + extent, positions)

    def read(self, read: formula.Read) -> Array:
        tensor, at = self.tensors[read.tensor], list(read.at)
        if not all(self.shape_over(read.variables)):
            return np.empty(self.shape_over(read.variables), read.dtype)
        if read.padding is not None:
            margins = [(0, 0)] * tensor.ndim
            for axis in read.padding.axes:
                position = at[axis]
                assert not isinstance(position, formula.Checked)
                reached = self.at(position)
                before = max(0, -int(reached.min()))
                margins[axis] = (before, max(0, int(reached.max()) + 1 - tensor.shape[axis]))
                at[axis] = position + before
            tensor = np.pad(tensor, margins, constant_values=read.padding.fill)
        view = self.strided(tensor, at)
        return np.asarray(tensor[self.picks(at)]) if view is None else view

    def picks(self, at: Sequence[Index | formula.Checked]) -> tuple[Array, ...]:
        return tuple(self.value(i) if isinstance(i, formula.Checked) else self.at(i) for i in at)

    def strided(
        self, tensor: Array, positions: Sequence[Index | formula.Checked], writeable: bool = False
    ) -> Array | None:
        """A view of `tensor[positions]` that copies nothing, if the indices are affine."""
        at = [position for position in positions if not isinstance(position, formula.Checked)]
        if len(at) < len(positions):
            return None
        known = (index.bind_symbols(index.substitute(i, self.fixed), self.sizes) for i in at)
        offset = index.linearize(known, tensor.shape)
        if not index.is_affine(offset):
            return None
        steps = [index.stride_along(offset, name) or 0 for name in self.extents]
        bits = np.lib.stride_tricks.as_strided(  # It does not know the narrow types.
            tensor.ravel()[index.at_origin(offset) :].view(unsigned_like(tensor.dtype)),
            self.shape_over(index.variables(*at)),
            [static_size(step) * tensor.itemsize for step in steps],
            writeable=writeable,
        )
        return bits.view(tensor.dtype)

    def spread(self, node: Scalar, binder: formula.Binder) -> Array:
        """The node's value at every point of the binder's axes, even those that it ignores."""
        return np.broadcast_to(self.value(node), self.shape_over(node.variables | {*binder.axes}))

    def summands(self, node: Scalar) -> Sequence[Scalar]:
        """Takes a sum of integers apart unless it wraps, since its terms may have fewer axes."""
        if not isinstance(node, formula.Apply) or node.function != "add" or node.dtype.kind != "i":
            return [node]
        largest = sum(int(abs(self.value(x).astype(I32)).max(initial=0)) for x in node.args)
        return node.args if largest <= np.iinfo(node.dtype).max else [node]

    def contract(self, node: formula.Reduce, operands: Sequence[Scalar], dtype: DType) -> Array:
        labelled: list[object] = []
        for operand in operands:
            used = sorted(self.position[name] for name in operand.variables | {*node.axes})
            spread = self.spread(operand, node).astype(dtype, copy=False)
            labelled += [spread.reshape([spread.shape[axis] for axis in used]), used]
        kept = node.variables & frozenset[str]().union(*(x.variables for x in operands))
        axes = sorted(self.position[name] for name in kept)
        total = np.einsum(*labelled, axes, optimize=True)  # type: ignore[call-overload]
        return np.asarray(np.reshape(total, self.shape_over(kept)))

    def reduce(self, node: formula.Reduce) -> Array:
        body = node.body
        if node.function == "add" and isinstance(body, formula.Apply) and body.function == "mul":
            # Written out, the products of a convolution would not fit in memory.
            terms = math.prod(self.extents[name] for name in node.axes)
            if terms > _EXACT_TERMS or (small := _small_operands(body.args)) is None:
                return self.contract(node, body.args, node.dtype)
            pairs = itertools.product(*map(self.summands, small))
            return np.asarray(sum(self.contract(node, x, F64).astype(I64) for x in pairs)).astype(
                I32
            )
        combine = PRIMITIVES[node.function].numpy
        assert isinstance(combine, np.ufunc)
        return np.asarray(
            combine.reduce(
                self.spread(body, node),
                axis=tuple(self.position[name] for name in node.axes),
                dtype=node.dtype,
                keepdims=True,
                initial=REDUCTIONS[node.function](node.dtype),
            )
        )
