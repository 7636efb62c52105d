"""Computing a decoder's logits for its last position only, which is all that generating needs."""

from __future__ import annotations

from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.nn.builder import Tensor, located, rebuild
from nnopt.errors import UsageError
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.insertion import building_before

MAX_DEPTH = 200
"""The cut moves back through at most this many ops in a row, which is several layers."""


@dataclass(frozen=True)
class LastPositionPass(GraphPass):
    """Cut the named output to its last position, and leave out the work for the others."""

    name = "last-position"

    output: str | None = None
    """With no name nothing is cut, since no pass changes a model's results unasked."""

    def transform(self, graph: nn.Graph) -> None:
        if self.output is None:
            return
        outputs = graph.outputs
        logits = outputs.get(self.output)
        if logits is None or (rank := len(nn.type_of(logits).shape)) < 2:
            raise UsageError(f"'{self.name}' needs an output '{self.output}' with a row of logits")
        whole = _ancestors([x for name, x in outputs.items() if name != self.output])
        assert graph.block.last_op is not None
        with building_before(graph.block.last_op):
            last = _LastRows(whole).of(logits, rank - 2, MAX_DEPTH)
        graph.set_outputs({**outputs, self.output: last.value})
        graph.dce()


def _ancestors(values: list[SSAValue]) -> set[SSAValue]:
    found: set[SSAValue] = set()
    while values:
        if (value := values.pop()) not in found:
            found.add(value)
            if isinstance(value.owner, Operation):
                values += [x for op in value.owner.walk() for x in op.operands]
    return found


@dataclass
class _LastRows:
    whole: set[SSAValue]
    """Another output, such as the KV cache, needs all the rows of these tensors anyway."""
    _made: dict[tuple[SSAValue, int], Tensor] = field(default_factory=dict)

    def of(self, value: SSAValue, axis: int, depth: int) -> Tensor:
        """Builds the last slice of a tensor along an axis, from that of its operands if it can."""
        x, op = Tensor(value), value.owner
        if x.shape[axis] == 1:
            return x
        if (value, axis) not in self._made:
            moved = None
            if isinstance(op, nn.TensorOp) and value not in self.whole and depth > 0:
                moved = self._from_operands(op, axis, depth - 1)
            self._made[value, axis] = moved or x.narrow(axis, x.shape[axis] - 1, 1)
        return self._made[value, axis]

    def _from_operands(self, op: nn.TensorOp, axis: int, depth: int) -> Tensor | None:
        if (axes := _operand_axes(op, axis)) is None:
            return None
        operands = [
            Tensor(x) if own is None else self.of(x, own, depth)
            for x, own in zip(op.operands, axes, strict=True)
        ]
        with located(op.location):
            if isinstance(op, nn.ReshapeOp):
                return operands[0].reshape(nn.replaced(op.type.shape, axis, 1))
            return rebuild(op, *operands)


def _operand_axes(op: nn.TensorOp, axis: int) -> list[int | None] | None:
    """If an op treats each position along an axis alone, gives each operand's axis of positions."""
    shape, shapes = op.type.shape, [nn.type_of(x).shape for x in op.operands]
    rank, first_only = len(shape), [None] * (len(shapes) - 1)
    match op:
        case nn.ElementwiseOp():
            aligned = ((axis - rank + len(own), own) for own in shapes)
            axes = [n if n >= 0 and own[n] != 1 else None for n, own in aligned]
            sizes = {own[n] for n, own in zip(axes, shapes, strict=True) if n is not None}
            return axes if sizes == {shape[axis]} else None
        case nn.MatmulOp() if axis == rank - 2:
            return [len(shapes[0]) - 2, *first_only]
        case nn.PackedMatmulOp() | nn.RowOp() if axis < rank - 1:
            return [axis, *first_only]
        case nn.ReduceOp() if axis not in op.axes.data:
            return [axis]
        case nn.ReshapeOp():
            before, (source,) = index.product(shape[:axis]), shapes
            same = (n for n, size in enumerate(source) if size == shape[axis])
            found = next((n for n in same if index.product(source[:n]) == before), None)
            return None if found is None else [found]
    return None
