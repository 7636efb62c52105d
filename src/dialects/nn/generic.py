"""The op that carries its formula with it, for computations that no other op names."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Self

from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import irdl_op_definition, prop_def, region_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.rewriter import Rewriter

from nnopt.dialects import formula, index, loop, syntax
from nnopt.dialects.dtypes import I64
from nnopt.dialects.formula import Axes, Checked, Scalar, Source
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.index.ranges import reach
from nnopt.dialects.loop.formula_writer import FormulaWriter
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType, type_of
from nnopt.dialects.parameters import Dims
from nnopt.errors import ModelError

DeclareAxes = Callable[[Sequence[str], Shape], tuple[Axes, Shape]]

_SCALAR_OPS = (
    *(loop.LiteralOp, loop.IndexOp, loop.ComputeOp, loop.CheckOp),
    *(loop.LoadOp, loop.ReduceOp, loop.YieldOp),
)


@irdl_op_definition
class GenericOp(TensorOp):
    """The region yields `result[i0, i1, ...]`, written in the scalar ops of `loop`.

    Its arguments stand for the operands, and it uses no other value from outside.
    """

    name = "nn.generic"
    inputs = var_operand_def(TensorType)
    shape = prop_def(Dims)
    body = region_def("single_block")

    @classmethod
    def computing(cls, axes: Axes, root: Scalar) -> Self:
        """Store a formula. The result has one axis for each of `axes`, in their order."""
        reads = (node for node in formula.nodes(root) if isinstance(node, formula.Read))
        tensors = list(dict.fromkeys(read.tensor for read in reads))
        block = Block(arg_types=[loop.BufferType(type_of(x).data) for x in tensors])
        writer = FormulaWriter(block, dict(zip(tensors, block.args, strict=True)))
        names = {variable: f"i{axis}" for axis, variable in enumerate(axes)}
        block.add_op(loop.YieldOp.create(operands=[writer.element(axes, names, root)]))
        shape = tuple(axes.values())
        op = cls.create(
            operands=tensors,
            result_types=[TensorType.of(root.dtype, shape)],
            properties={"shape": Dims(shape)},
            regions=[Region(block)],
        )
        try:
            op.check(Requirements())
        except ModelError:
            op.erase()
            raise
        return op

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        block, shape = self.body.block, self.shape.data
        wanted = [loop.BufferType(x.data) for x in operands]
        message = "the region needs one buffer argument for each operand, of the same shape"
        require.that(list(block.arg_types) == wanted, message)
        extents = {f"i{axis}": size for axis, size in enumerate(shape)}
        value = _check_block(require, block, extents, set(block.args))
        return TensorType.of(loop.dtype_of(value), shape)

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        return self.formula_at(at, operands, formula.fresh_axes)

    def formula_at(self, at: Shape, operands: Sequence[Source], declare: DeclareAxes) -> Scalar:
        """Give the formula, with the variables of its reductions made by `declare`."""
        sources = dict[SSAValue, Source](zip(self.body.block.args, operands, strict=True))
        names = {f"i{axis}": position for axis, position in enumerate(at)}
        return _Reader(sources, declare).block(self.body.block, names)

    @property
    def indices(self) -> list[Index]:
        return [x for op in self.body.walk() if isinstance(op, loop.IndexedOp) for x in op.indices]

    def bind_symbols(self, values: Mapping[str, Index]) -> None:
        """Replace symbols in the region, after the operands have had theirs replaced."""
        for arg, operand in zip(self.body.block.args, self.inputs, strict=True):
            Rewriter.replace_value_with_new_type(arg, loop.BufferType(type_of(operand).data))
        for op in self.body.walk():
            if isinstance(op, loop.IndexedOp):
                op.map_indices(lambda position: index.bind_symbols(position, values))

    def parameters_text(self) -> str:
        """Two ops on the same operands are equal exactly if this text is."""
        stream = io.StringIO()
        Printer(stream).print_region(self.body)
        return f"{self.shape.text} {stream.getvalue()}"

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operands(self.operands)
        printer.print_string(f" : {self.type.data} ")
        printer.print_region(self.body)
        syntax.print_location(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: syntax.parse_value(parser)
        )
        parser.parse_punctuation(":")
        shaped = syntax.parse_shaped(parser)
        return cls.create(
            operands=operands,
            result_types=[TensorType(shaped)],
            properties={"shape": Dims(shaped.shape)},
            regions=[parser.parse_region()],
        )


def _check_block(
    require: Requirements, block: Block, extents: Axes, defined: set[SSAValue]
) -> SSAValue:
    """Check that a block is a formula whose loads stay inside, and give what it yields."""
    defined = set(defined)

    def unless_empty(excess: Index, message: str) -> None:
        require.at_most(reduce(index.minimum, extents.values(), excess), 0, message)

    for op in block.ops:
        require.that(isinstance(op, _SCALAR_OPS), f"{op.name} cannot be part of a formula")
        require.that(defined.issuperset(op.operands), "a formula uses only its own values")
        if isinstance(op, loop.IndexedOp):
            known = () if isinstance(op, loop.ReduceOp) else extents
            for name in index.variables(*op.indices).difference(known):
                raise ModelError(f"{op.name} cannot use the variable {name}")
            require.computable(*op.indices)
        if isinstance(op, loop.ReduceOp):
            inner = {axis.name: axis.extent for axis in op.axes.data}
            is_new = len(inner) == len(op.names) and not inner.keys() & extents.keys()
            require.that(is_new, "each axis of a formula needs a name of its own")
            for extent in inner.values():
                require.at_most(0, extent, "a reduction cannot have a negative length")
            _check_block(require, op.body.block, extents | inner, defined)
        elif isinstance(op, loop.CheckOp):
            unless_empty(1 - op.extent.data, "there is nothing to pick from an empty axis")
        elif isinstance(op, loop.LoadOp):
            shape = loop.buffer_type(op.buffer).shape
            for position, size in zip(op.at.data, shape, strict=True):
                if position.index is not None and not position.padded:
                    message = f"an index reaches outside the shape {syntax.listed(shape)}"
                    unless_empty(reach(position.index, extents).overshoot(size), message)
        defined.update(op.results)
    if not isinstance(block.last_op, loop.YieldOp):
        raise ModelError("a formula ends with loop.yield")
    return block.last_op.value


class _Reader:
    """Turns the ops of a region back into the nodes that they were written from."""

    def __init__(self, sources: Mapping[SSAValue, Source], declare: DeclareAxes) -> None:
        self.sources, self.declare = sources, declare
        self.nodes: dict[SSAValue, Scalar] = {}

    def block(self, block: Block, names: Mapping[str, Index]) -> Scalar:
        *ops, last = block.ops
        for op in ops:
            self.nodes[op.results[0]] = self._node(op, names)
        return self.nodes[last.operands[0]]

    def _node(self, op: object, names: Mapping[str, Index]) -> Scalar:
        match op:
            case loop.LiteralOp():
                return formula.Literal(loop.dtype_of(op.result), op.value.data)
            case loop.IndexOp():
                return formula.index_value(index.substitute(op.value.data, names))
            case loop.ComputeOp():
                args = (self.nodes[arg] for arg in op.args)
                return formula.apply(op.function.data, *args, dtype=loop.dtype_of(op.result))
            case loop.CheckOp():
                return Checked(I64, self.nodes[op.position], op.extent.data)
            case loop.LoadOp():
                return self._load(op, names)
        assert isinstance(op, loop.ReduceOp)
        axes, at = self.declare(op.names, tuple(axis.extent for axis in op.axes.data))
        term = self.block(op.body.block, {**names, **dict(zip(op.names, at, strict=True))})
        return formula.Reduce(term.dtype, axes, term, op.function.data) if axes else term

    def _load(self, op: loop.LoadOp, names: Mapping[str, Index]) -> Scalar:
        lookups = (x for value in op.lookups if isinstance(x := self.nodes[value], Checked))
        at = [
            next(lookups) if p.index is None else index.substitute(p.index, names)
            for p in op.at.data
        ]
        padded = tuple(axis for axis, position in enumerate(op.at.data) if position.padded)
        padding = None if op.fill is None else formula.Padding(padded, op.fill.data)
        return self.sources[op.buffer].read(at, padding)
