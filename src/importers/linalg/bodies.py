"""Runs the scalar region of a structured op on formulas, which gives the op's own formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nnopt.dialects import formula, index, nn
from nnopt.dialects.dtypes import BOOL, I64, widened
from nnopt.dialects.formula import Axes, Checked, Scalar, apply, index_value
from nnopt.dialects.index import Index
from nnopt.dialects.index.ranges import is_inside
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.linalg.formulas import generic, read, uniform
from nnopt.importers.linalg.scalars import SCALAR_OPS, literal
from nnopt.importers.linalg.scope import TERMINATORS, LinalgScope, named_arguments, named_results
from nnopt.importers.linalg.sizes import as_index
from nnopt.importers.linalg.tree import Constant, Op, Region

BODY_OPS = ("arith.constant", "linalg.index", "tensor.extract", "tensor.dim", "cf.assert")
"""These give no tensor, and mean the same inside a structured op as outside."""


@dataclass(frozen=True)
class Body:
    """One point of a structured op's loops. Outside of any such op, there are no loops."""

    scope: LinalgScope
    axes: Axes = field(default_factory=dict)
    point: Sequence[Scalar] = ()
    guard: Scalar | None = None
    """In an `scf.if`, both branches are computed, and this says whether the present one counts."""

    def run(self, region: Region, args: Sequence[Scalar]) -> list[Scalar]:
        values = self.scope.values.new_child(dict(named_arguments(region, args)))
        body = replace(self, scope=replace(self.scope, values=values))
        for op in region.ops:
            if op.name in TERMINATORS:
                return [*map(body.scope.scalar, op.operands)]
            try:
                values.update(named_results(op, body.op(op)))
            except ModelError as error:
                error.args = (f"{op.name} on line {op.line}: {error}",)
                raise
        return []

    def op(self, op: Op) -> Sequence[Scalar]:
        scope = self.scope
        match op.name:
            case "arith.constant":
                value: Constant = op["value"]
                if isinstance(value.data, str) or value.type.shape is not None:
                    raise UnsupportedError("a tensor cannot be made inside a structured op")
                dtype = value.type.dtype
                return [literal(value.data.astype(widened(dtype)).item(), dtype)]
            case "linalg.index":
                return [self.point[op.integers("dim")[0]]]
            case "tensor.dim":
                return [self._dimension(scope.tensor(op.operands[0]), scope.scalar(op.operands[1]))]
            case "tensor.extract":
                at = [*map(scope.scalar, op.operands[1:])]
                return [self.extract(scope.tensor(op.operands[0]), at)]
            case "cf.assert":
                self._assert(scope.scalar(op.operands[0]), str(op["msg"]))
                return []
            case "scf.if":
                return self._branch(scope.scalar(op.operands[0]), op.regions)
        if op.name not in SCALAR_OPS:
            raise UnsupportedError("it is not supported inside a structured op")
        return SCALAR_OPS[op.name](op, [*map(scope.scalar, op.operands)])

    def extract(self, tensor: Tensor, at: Sequence[Scalar]) -> Scalar:
        if len(at) != tensor.rank:
            raise ModelError(f"a tensor of rank {tensor.rank} cannot take {len(at)} indices")
        if (number := uniform(tensor)) is not None:
            return number
        tensor, at = self._broadcast(tensor, list(at))
        if self.guard is not None and (padded := self._padded_read(tensor, at)) is not None:
            return padded
        positions = [self.position(x, size) for x, size in zip(at, tensor.shape, strict=True)]
        numbers = tuple(x for x in positions if isinstance(x, int))
        if len(numbers) == len(at) and tensor.dtype.kind in "iu":
            known = self.scope.context.values[tensor.value]
            if known is not None and all(
                0 <= i < n for i, n in zip(numbers, known.shape, strict=True)
            ):
                entry = known[numbers]
                return index_value(entry if known.dtype == object else int(entry), tensor.dtype)
        return read(tensor, positions)

    def _padded_read(self, tensor: Tensor, at: Sequence[Scalar]) -> Scalar | None:
        """Where its branch is not taken, a read may fall outside, even of an empty tensor."""
        known = tuple(i for i in map(self._index, at) if i is not None)
        if len(known) < len(at):
            return None
        pairs = enumerate(zip(known, tensor.shape, strict=True))
        axes = tuple(axis for axis, (i, size) in pairs if not is_inside(i, size, self.axes))
        if not axes:
            return None
        wide, padding = tensor.cast(widened(tensor.dtype)), formula.Padding(axes, 0)
        return formula.Read(wide.dtype, wide.value, wide.shape, known, padding).cast(tensor.dtype)

    def _broadcast(self, tensor: Tensor, at: list[Scalar]) -> tuple[Tensor, list[Scalar]]:
        """Reading at `min(i, n - 1)` is a broadcast, if n was asserted to be 1 or i's extent."""
        shape = list(tensor.shape)
        for axis, size in enumerate(tensor.shape):
            known = None if isinstance(size, int) else self._index(at[axis])
            for name in index.variables(known or 0):
                whole, full = index.variable(name), self.axes[name]
                is_asserted = (size - 1) * (size - full) in self.scope.zeros
                if is_asserted and known == index.minimum(whole, size - 1):
                    shape[axis], at[axis] = full, index_value(whole)
        return tensor.broadcast(shape), at

    def position(self, value: Scalar, size: Index) -> Index | Checked:
        """An index that cannot be bounded before the loops run is checked in each iteration."""
        known = self._index(value)
        if known is not None:
            is_exact = index.is_affine(known) and self.guard is None
            if is_exact or is_inside(known, size, self.axes):
                return known
        value = value.cast(I64) if known is None else index_value(known)
        guarded = value if self.guard is None else apply("select", self.guard, value, 0)
        return Checked(I64, guarded, size)

    def _index(self, value: Scalar) -> Index | None:
        return as_index(value, self.scope.bound, self.axes)

    def _dimension(self, tensor: Tensor, axis: Scalar) -> Scalar:
        if not isinstance(number := as_index(axis), int):
            raise UnsupportedError("the axis must be a constant")
        return index_value(tensor.shape[tensor.axis(number)])

    def _branch(self, condition: Scalar, arms: Sequence[Region]) -> list[Scalar]:
        if (decided := self._index(condition)) is not None:
            return self.run(arms[0 if decided else 1], [])
        results = []
        for arm, taken in zip(arms, (condition, apply("xor", condition, True)), strict=True):
            guard = taken if self.guard is None else apply("and", self.guard, taken)
            results.append(replace(self, guard=guard).run(arm, []))
        return [apply("select", condition, a, b) for a, b in zip(*results, strict=True)]

    def _assert(self, holds: Scalar, message: str) -> None:
        if self.guard is not None:
            holds = apply("or", apply("xor", self.guard, True), holds)
        if self._index(holds) or (not self.axes and self._constrain(holds, message)):
            return
        if any(type(node) is Scalar for node in formula.nodes(holds)):
            raise UnsupportedError("it cannot depend on the running result of a reduction")
        axes = {name: size for name, size in self.axes.items() if name in holds.variables}
        everywhere = formula.Reduce(BOOL, axes, holds, "min") if axes else holds
        builder.add(nn.AssertOp.of(generic({}, everywhere).value, message))

    def _constrain(self, holds: Scalar, message: str) -> bool:
        """State an assertion on sizes without a kernel, and tell whether that was possible."""
        if not isinstance(holds, formula.Apply) or holds.function not in ("eq", "le", "lt"):
            return False
        a, b = (self._index(x) for x in holds.args)
        if (holds.function, a, b) == ("le", 0, None) and holds.args[1].dtype == I64:
            self.scope.size(holds.args[1])  # All the sizes that follow from it share its symbol.
            return False
        if a is None or b is None:
            return False
        if holds.function != "eq":
            a, b = index.minimum(b - a - (holds.function == "lt"), 0), 0
        if not index.bounds(a - b).low <= 0 <= index.bounds(a - b).high:
            return False  # It always fails, but perhaps in a branch that is never taken.
        self.scope.equate(a, b, message)
        return True
