"""A whole module as upstream MLIR: its function, its control flow and its run-time checks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import index, nn, syntax
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import I64, widened
from nnopt.dialects.index import Index
from nnopt.dialects.nn.labels import declared_labels
from nnopt.dialects.nn.signature import input_symbols
from nnopt.dialects.stages import Stage
from nnopt.errors import UnsupportedError, UsageError
from nnopt.exporters.linalg.formulas import export_formula
from nnopt.exporters.linalg.named_ops import export_named
from nnopt.exporters.linalg.writer import Value, Writer, tensor_type, typed


def export_text(module: ModuleOp) -> Iterator[str]:
    """Give the text in pieces, with the weights inside. Any error is raised before the first."""
    if (stage := Stage.of(module)) != Stage.NN:
        raise UsageError(f"linalg is written from the nn stage, and the module is at {stage}")
    labels = declared_labels(module)
    if strings := (*labels.string_inputs, *labels.string_outputs):
        raise UnsupportedError(f"cannot export '{strings[0]}': linalg has no tensors of strings")
    writer = _GraphWriter()
    with writer.region("module {"):
        writer.function(nn.Graph.of(module))
    return writer.text()


class _GraphWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[SSAValue, Value] = {}

    def function(self, graph: nn.Graph) -> None:
        types = {name: nn.type_of(value) for name, value in graph.inputs.items()}
        _, args = self.results(list(types.values()))
        pairs = zip(args, types.items(), strict=True)
        inputs = ", ".join(f"{arg.name}: {_declaration(*entry)}" for arg, entry in pairs)
        outputs = ", ".join(_declaration(name, nn.type_of(x)) for name, x in graph.outputs.items())
        with self.region(f"func.func @main({inputs}) -> ({outputs}) {{"):
            for symbol in map(index.symbol, input_symbols(types)):
                x = next(x for x in args if symbol in x.shape)
                self.define(symbol, self.dimension(x, x.shape.index(symbol)))
            for name, x in zip(types, args, strict=True):
                self.check_shape(name, x)
            self.line(f"return {typed(self.block(graph.block, args))}")

    def dimension(self, x: Value, axis: int) -> str:
        return self.scalar(f"tensor.dim {x.name}, {self.size(axis)} : {x.type}")

    def check_shape(self, name: str, x: Value) -> None:
        """Assert the dynamic sizes of an input that other inputs, or other axes, have given."""
        for axis, size in enumerate(x.shape):
            if index.symbols(size) and (actual := self.dimension(x, axis)) != self.size(size):
                holds = self.scalar(f"arith.cmpi eq, {actual}, {self.size(size)} : index")
                self.check(holds, f"axis {axis} of the input '{name}' must have the size {size}")

    def block(self, block: Block, args: Sequence[Value] = ()) -> list[Value]:
        """Write a block's ops, and give what it yields."""
        self.values.update(zip(block.args, args, strict=True))
        *ops, terminator = block.ops
        outer = self.location
        for op in ops:
            self.location = "".join(f" loc({index.quoted(x)})" for x in provenance.sources(op)[:1])
            try:
                results = self.export(op, [self.values[x] for x in op.operands])
            except UnsupportedError as error:
                if op.regions and not isinstance(op, nn.TensorOp):
                    raise
                raise UnsupportedError(
                    f"cannot export {provenance.describe(op)}: {error}"
                ) from None
            self.values.update(zip(op.results, results, strict=True))
        self.location = outer
        return [self.values[x] for x in terminator.operands]

    def export(self, op: Operation, operands: list[Value]) -> list[Value]:
        match op:
            case nn.ConstantOp():
                return [self.constant(op.value.data.array)]
            case nn.TreeEnsembleOp():
                raise UnsupportedError("linalg has no form for a walk down a tree; use --emit onnx")
            case nn.TensorOp():
                for condition in op.conditions():
                    self.require_zero(
                        condition.zero, f"{provenance.describe(op)}: {condition.message}"
                    )
                return [export_named(self, op, operands) or export_formula(self, op, operands)]
            case nn.FusedOp():
                return self.block(op.body.block)
            case nn.IfOp():
                return self.branch(op, operands[0])
            case nn.ForOp():
                return self.counted_loop(op, operands)
            case nn.WhileOp():
                return self.while_loop(op, operands)
            case nn.BindOp():
                size = self.scalar(f"arith.index_cast {self.extract(operands[0])} : i64 to index")
                is_size = self.scalar(f"arith.cmpi sge, {size}, {self.size(0)} : index")
                self.check(is_size, f"{provenance.describe(op)}: a size cannot be negative")
                self.define(index.symbol(op.symbol), size)
            case nn.AssertOp():
                self.check(self.extract(operands[0]), op.message.data)
            case nn.RequireOp():
                self.require_zero(op.zero.data, op.message.data)
            case _:
                raise UnsupportedError("it cannot be part of a model")
        return []

    def require_zero(self, size: Index, message: str) -> None:
        self.check(
            self.scalar(f"arith.cmpi eq, {self.size(size)}, {self.size(0)} : index"), message
        )

    def branch(self, op: nn.IfOp, condition: Value) -> list[Value]:
        flag, (lead, results) = (
            self.extract(condition),
            self.results([*map(nn.type_of, op.results)]),
        )
        with self.region(f"{lead}scf.if {flag} -> {_types(results)} {{", ""):
            self.line(f"scf.yield {typed(self.block(op.if_true.block))}")
        with self.region("} else {", "}" + self.location):
            self.line(f"scf.yield {typed(self.block(op.if_false.block))}")
        return results

    def counted_loop(self, op: nn.ForOp, initial: list[Value]) -> list[Value]:
        """The stacked results are carried too, and each iteration inserts its rows."""
        count, types = len(initial), [*map(nn.type_of, op.results)]
        initial = self.loop_state(op, initial, is_first=True)
        initial += [self.empty(x.dtype, x.shape) for x in types[count:]]
        (lead, results), (_, carried), counter = (
            self.results(initial),
            self.results(initial),
            self.fresh(),
        )
        bounds = f"{self.size(0)} to {self.size(op.count.data)} step {self.size(1)}"
        state = f"iter_args{_assignments(carried, initial)} -> {_types(results)} " * bool(results)
        with self.region(f"{lead}scf.for {counter} = {bounds} {state}{{", "}" + self.location):
            number = self.scalar(f"arith.index_cast {counter} : index to i64")
            step = self.tensor(f"tensor.from_elements {number} :", I64, ())
            carried = self.take_sizes(op, carried)
            yielded = self.block(op.body.block, [step, *carried[:count]])
            self.define(position := index.variable("step"), counter)
            for n, stack in enumerate(carried[count:], count):
                row = self.reshape(yielded[n], (1, *yielded[n].shape))
                starts = nn.replaced((0,) * len(row.shape), 0, position)
                yielded[n] = self.insert(row, stack, starts, [1] * len(starts))
            following = self.loop_state(op, yielded[:count]) + yielded[count:]
            self.line(f"scf.yield {typed(following)}")
        return self.take_sizes(op, results)

    def while_loop(self, op: nn.WhileOp, initial: list[Value]) -> list[Value]:
        initial, flag = self.loop_state(op, initial, is_first=True), len(op.carried_sizes)
        (lead, results), (_, before), (_, after) = (self.results(initial) for _ in range(3))
        signature = f"{_types(results)} -> {_types(results)}"
        with self.region(f"{lead}scf.while {_assignments(before, initial)} : {signature} {{", ""):
            self.line(f"scf.condition({self.extract(before[flag])}) {typed(before)}")
        with self.region("} do {", "}" + self.location):
            self.line(f"^bb0({', '.join(f'{x.name}: {x.type}' for x in after)}):")
            yielded = self.block(op.body.block, self.take_sizes(op, after))
            self.line(f"scf.yield {typed(self.loop_state(op, yielded))}")
        return self.take_sizes(op, results)

    def loop_state(self, op: nn.LoopOp, values: list[Value], is_first: bool = False) -> list[Value]:
        """Give the carried sizes as scalars, and then the values in the types that are carried."""
        state = []
        for size in op.carried_sizes:
            value = self.size(size.initial if is_first else size.following)
            number = self.scalar(f"arith.index_cast {value} : index to i64")
            state.append(self.tensor(f"tensor.from_elements {number} :", I64, ()))
        for x, carried in zip(values, map(nn.type_of, op.carried), strict=True):
            wanted = Value(x.name, x.dtype, carried.shape)
            cast = f"tensor.cast {typed([x])} to"
            state.append(
                wanted if wanted.type == x.type else self.tensor(cast, x.dtype, wanted.shape)
            )
        return state

    def take_sizes(self, op: nn.LoopOp, state: list[Value]) -> list[Value]:
        """Define the symbols that a loop carries, and give the rest of its state."""
        for size, x in zip(op.carried_sizes, state, strict=False):
            value = self.scalar(f"arith.index_cast {self.extract(x)} : i64 to index")
            self.define(index.symbol(size.symbol), value)
        return state[len(op.carried_sizes) :]


def _declaration(name: str, tensor: nn.TensorType) -> str:
    """Give an input's or output's type, and what upstream's types cannot say as attributes."""
    attributes = [f"nn.name = {index.quoted(name)}"]
    names = [atom.name if (atom := index.as_atom(size)) else "" for size in tensor.shape]
    if any(names):
        attributes.append(f"nn.dims = {syntax.listed(map(index.quoted, names))}")
    if widened(tensor.dtype).kind == "u":
        attributes.append("nn.unsigned")
    return f"{tensor_type(tensor.dtype, tensor.shape)} {{{', '.join(attributes)}}}"


def _types(values: Sequence[Value]) -> str:
    return f"({', '.join(x.type for x in values)})"


def _assignments(args: Sequence[Value], initial: Sequence[Value]) -> str:
    return f"({', '.join(f'{a.name} = {b.name}' for a, b in zip(args, initial, strict=True))})"
