"""Keeping float32 between the operators of a float16 or bfloat16 model.

An operator computes in float32, and an implicit cast gives its result the type that the model
declares. Rounding there would let a square overflow on its way to a small norm. `Tensor.cast`
already skips an implicit cast that it directly follows. This pass skips those that reach their
readers through data movement, branches and loops, by giving the values on the way the type
float32. A value that is only moved to an output, or that was never computed, stays narrow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeGuard

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue, Use
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, HALVES, DType
from nnopt.dialects.parameters import ElementType, Flag
from nnopt.transforms.graph_pass import GraphPass


@dataclass(frozen=True)
class KeepFloat32Pass(GraphPass):
    """Round float16 and bfloat16 results only at explicit casts and at outputs."""

    name = "keep-float32"

    def transform(self, graph: nn.Graph) -> None:
        ops = list(graph.block.walk())
        implicit = [op for op in ops if _is_implicit(op)]
        wide = _on_the_way(ops, [cast.result for cast in implicit])
        readers = [
            (op, position, _destination(op, position) in wide)
            for op in ops
            for position in range(len(op.operands))
        ]
        for op, position, wants_wide in readers:
            x = op.operands[position]
            if wants_wide and _slot(x) not in wide:
                _cast_operand(op, position, F32)
            elif not wants_wide and _slot(x) in wide and not isinstance(op, nn.CastOp):
                _cast_operand(op, position, nn.type_of(x).dtype)

        for cast in implicit:
            cast.implicit = Flag(False)
            cast.to = ElementType(F32) if cast.result in wide else cast.to
        arguments = [x for block in graph.blocks() for x in block.args if _slot(x) in wide]
        for value in (*arguments, *wide):
            Rewriter.replace_value_with_new_type(
                value, nn.TensorType.of(F32, nn.type_of(value).shape)
            )
        for op in ops:
            if isinstance(op, nn.CastOp) and op.input.type == op.result.type:
                Rewriter.replace_op(op, [], [op.input])


def computes_in_16_bits(module: ModuleOp) -> bool:
    return any(map(_is_implicit, module.walk()))


def _is_implicit(op: Operation) -> TypeGuard[nn.CastOp]:
    return isinstance(op, nn.CastOp) and op.implicit.data and op.to.data in HALVES


def _on_the_way(ops: Iterable[Operation], computed: Iterable[SSAValue]) -> set[SSAValue]:
    """Find the narrow values that lie between a computed result and a cast that reads it."""
    forwards: dict[SSAValue, list[SSAValue]] = defaultdict(list)
    backwards: dict[SSAValue, list[SSAValue]] = defaultdict(list)
    read = []
    for op in ops:
        for position, x in enumerate(op.operands):
            if isinstance(op, nn.CastOp):
                read.append(_slot(x))
            elif (destination := _destination(op, position)) is not None:
                forwards[_slot(x)].append(destination)
                backwards[destination].append(_slot(x))
    return _reachable(computed, forwards) & _reachable(read, backwards)


def _reachable(
    starts: Iterable[SSAValue], edges: Mapping[SSAValue, list[SSAValue]]
) -> set[SSAValue]:
    found: set[SSAValue] = set()
    pending = list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += edges.get(value, ())
    return found


def _destination(op: Operation, position: int) -> SSAValue | None:
    """Give the value that the elements of a 16-bit operand are moved into, if there is one."""
    if nn.type_of(op.operands[position]).dtype not in HALVES or _extends_cache(op):
        return None
    if isinstance(op, nn.YieldOp) and (parent := op.parent_op()) is not None:
        return parent.results[position]
    if isinstance(op, nn.ForOp | nn.WhileOp):
        return op.results[position]
    moves = isinstance(op, nn.TensorOp) and not isinstance(op, nn.CastOp | nn.BitcastOp)
    return op.results[0] if moves else None


def _slot(value: SSAValue) -> SSAValue:
    """A loop's result stands for the argument that carries it, since they share one type."""
    if isinstance(value, BlockArgument) and isinstance(
        loop := value.block.parent_op(), nn.ControlOp
    ):
        position = value.index - isinstance(loop, nn.ForOp)
        return loop.results[position] if position >= 0 else value
    return value


def _extends_cache(op: Operation) -> bool:
    """Tell whether the op appends to an input and returns it, as a KV cache does.

    Its readers get the rounded entries, as later calls will, and the cache is not copied twice.
    """
    return (
        isinstance(op, nn.ConcatOp)
        and any(isinstance(x.owner, Block) for x in op.inputs)
        and any(map(_returns, op.result.uses))
    )


def _returns(use: Use) -> bool:
    """A merged decoder's cache first leaves a branch, perhaps in a shape that both arms share."""
    op, branch = use.operation, use.operation.parent_op()
    if isinstance(branch, nn.IfOp) and isinstance(op, nn.YieldOp | nn.ReshapeOp):
        passed_on = branch.results[use.index] if isinstance(op, nn.YieldOp) else op.result
        return any(map(_returns, passed_on.uses))
    return isinstance(op, func.ReturnOp)


def _cast_operand(op: Operation, position: int, dtype: DType) -> None:
    cast = nn.CastOp.of(op.operands[position], to=dtype)
    maker = cast.input.owner
    cast.location = (maker if dtype in HALVES and isinstance(maker, Operation) else op).location
    Rewriter.insert_op(cast, InsertPoint.before(op))
    op.operands[position] = cast.result
