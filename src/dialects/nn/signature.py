"""A model's inputs and outputs: describing them, fixing their sizes and choosing among them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, Region, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.abi import TensorSpec
from nnopt.dialects import index, nn, syntax
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, full
from nnopt.dialects.nn.control_builder import require_zero, trace_block
from nnopt.dialects.parameters import Dim, Dims
from nnopt.errors import InputError, ModelError
from nnopt.names import quoted, respelled, spelled


def describe_tensor(name: str, tensor: syntax.ShapedType) -> TensorSpec:
    def dimension(size: Index) -> int | str:
        atom = index.as_atom(size)
        if atom is not None and atom.kind == "symbol":
            return atom.name
        return size if isinstance(size, int) else str(size)

    return TensorSpec(name, tuple(map(dimension, tensor.shape)), tensor.dtype)


def input_symbols(inputs: Mapping[str, syntax.ShapedType]) -> list[str]:
    """The symbols, which get their values from the shapes of the inputs."""
    found: dict[str, None] = {}
    for name, tensor in inputs.items():
        for size in (size for size in tensor.shape if not isinstance(size, int)):
            atom = index.as_atom(size)
            if atom is None or atom.kind != "symbol":
                raise ModelError(f"input '{name}' has the size {size}; use a number or one symbol")
            found[atom.name] = None
    return list(found)


@dataclass(frozen=True)
class Specialization:
    """Holds the choices that the user fixes at compile time."""

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    shared: frozenset[str] = frozenset()
    """An output will be written over each of these inputs."""

    def symbol_values(self, inputs: Mapping[str, Shape]) -> dict[str, int]:
        values = dict(self.dims)
        known = sorted(index.symbols(*(size for shape in inputs.values() for size in shape)))
        for name in values:
            if name not in known:
                raise InputError(f"the model has no dimension '{name}'; it has {quoted(known)}")
        for name, given in respelled(self.shapes, inputs).items():
            if name not in inputs:
                raise InputError(f"the model has no input '{name}'; it has {quoted(list(inputs))}")
            declared = syntax.listed(inputs[name])
            mismatch = f"input '{name}' has the shape {declared}, not {syntax.listed(given)}"
            if len(given) != len(inputs[name]):
                raise InputError(mismatch)
            for size, wanted in zip(inputs[name], given, strict=True):
                atom = index.as_atom(size)
                if atom is not None and values.setdefault(atom.name, wanted) != wanted:
                    raise InputError(f"{mismatch}: {atom.name} is already {values[atom.name]}")
                if atom is None and size != wanted:
                    raise InputError(mismatch)
        return values

    def apply(self, graph: nn.Graph) -> None:
        """Specialise a graph that is already built."""
        if self.outputs is not None:
            outputs = graph.outputs
            for name in self.outputs:
                if spelled(name, outputs) not in outputs:
                    raise InputError(
                        f"the model has no output '{name}'; it has {quoted([*outputs])}"
                    )
            graph.set_outputs({name: outputs[spelled(name, outputs)] for name in self.outputs})
            graph.dce()
        shapes = {name: nn.type_of(value).shape for name, value in graph.inputs.items()}
        if values := self.symbol_values(shapes):
            bind_symbols(graph, values)


def bind_symbols(graph: nn.Graph, values: Mapping[str, Index]) -> None:
    """Replace some of the inputs' symbols throughout a graph."""

    def bound(sizes: Shape) -> Shape:
        return tuple(index.bind_symbols(size, values) for size in sizes)

    def retype(value: SSAValue, tensor: nn.TensorType) -> None:
        Rewriter.replace_value_with_new_type(value, tensor)

    def bind_type(value: SSAValue) -> None:
        tensor = nn.type_of(value)
        retype(value, tensor.of(tensor.dtype, bound(tensor.shape)))

    def visit(block: Block) -> None:
        for arg in block.args:
            bind_type(arg)
        for op in block.ops:
            for name, attribute in op.properties.items():
                if isinstance(attribute, Dims):
                    op.properties[name] = Dims(bound(attribute.data))
                elif isinstance(attribute, Dim):
                    op.properties[name] = Dim(index.bind_symbols(attribute.data, values))
            if isinstance(op, nn.GenericOp):
                op.bind_symbols(values)
            else:
                for region in op.regions:
                    try:
                        visit(region.block)
                    except InputError as error:
                        if not isinstance(op, nn.IfOp):
                            raise
                        make_fail(region, str(error), map(nn.type_of, op.results))
            if not isinstance(op, nn.TensorOp):
                for result in op.results:
                    bind_type(result)
                continue
            try:
                retype(op.result, op.check(nn.Requirements()))
            except ModelError as error:
                raise InputError(f"{provenance.describe(op)}: {error}") from error

    def make_fail(branch: Region, message: str, results: Iterable[nn.TensorType]) -> None:
        """Replace a branch that cannot run with these sizes. It may never be taken."""
        checks = (x for x in branch.block.ops if isinstance(x, nn.RequireOp))
        failing = (x for x in checks if isinstance(x.zero.data, int) and x.zero.data)
        message = next((x.message.data for x in failing), message)

        def fail() -> list[Tensor]:
            require_zero(1, message)
            return [full(bound(x.shape), 0, x.dtype) for x in results]

        block = trace_block([], fail)
        branch.erase_block(0, safe_erase=False)
        branch.add_block(block)

    visit(graph.block)
    graph.update_type()
