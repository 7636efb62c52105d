"""Building ONNX graphs node by node: unique names, constants, and sizes worked out at run time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper
from xdsl.ir import Block, Operation, SSAValue

from nnopt.abi import FIRST_RUN, RUN_NUMBER
from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import I64, Array, DType
from nnopt.dialects.index import Atom, Index
from nnopt.errors import ModelError, UnsupportedError
from nnopt.support.onnx_release import require_narrow_types, require_opset

BASE_OPSET = 21
"""The first with 4-bit types. A model gets a later one only if it uses something newer."""

_TYPE_OPSETS = {"float4_e2m1fn": 23, "float8_e8m0fnu": 24, "int2": 25, "uint2": 25}
_TYPE_OPSETS |= {"float6_e2m3fn": 28, "float6_e3m2fn": 28}

_PLUMBING = frozenset(("Transpose", "Cast", "Pad", "Reshape", "Shape", "Concat", "Identity"))
"""Nodes that stand around the one that does an op's work, which gets the source node's name."""

Export = Callable[[Any, "GraphWriter"], str | list[str]]
"""Adds the nodes for an op, and returns the ONNX names of its results."""

F = TypeVar("F", bound=Export)

_EXPORTS: dict[type, Export] = {}


def exports(*kinds: type[Operation]) -> Callable[[F], F]:
    """Register a function for some ops, and for their subclasses that have none of their own."""

    def register(function: F) -> F:
        _EXPORTS.update(dict.fromkeys(kinds, function))
        return function

    return register


def _export_for(op: Operation) -> Export:
    for kind in type(op).__mro__:
        if kind in _EXPORTS:
            return _EXPORTS[kind]
    raise UnsupportedError("it has no ONNX form; rewrite it into other ops first, or use --emit nn")


class Names:
    """Hands out names that are all different."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {"", *taken}
        self._copies: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._copies[stem] += 1
            name = f"{stem}_{self._copies[stem]}"
        self._taken.add(name)
        return name


@dataclass
class Shared:
    """The state that a model's graph shares with the graphs of its loops and branches."""

    tensor_names: Names
    input_symbols: Mapping[str, tuple[str, int]]
    """The input, and its axis, that gives each symbol its value."""
    leaders: Mapping[str, Operation]
    """Maps each source node to the op whose ONNX node takes its name."""
    node_names: Names = field(default_factory=Names)
    values: dict[SSAValue, str] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    literals: dict[tuple[DType, tuple[int, ...], bytes], str] = field(default_factory=dict)
    transposes: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    opset: int = BASE_OPSET
    domains: set[str] = field(default_factory=set)
    """The nodes use these operator sets beside the standard one, each in its first version."""


class GraphWriter:
    """One graph under construction. `writer[value]` is the ONNX name of an `nn` value."""

    def __init__(self, shared: Shared, sizes: Mapping[Index, str] | None = None) -> None:
        self.shared = shared
        self.nodes: list[NodeProto] = []
        self.checks: list[str] = []
        """Scalars that are 0 if they can be computed. An output must be made to depend on them."""
        self._infos: dict[str, ValueInfoProto] = {}
        self._sizes = dict(sizes or {})
        self._stem = "value"

    def __getitem__(self, value: SSAValue) -> str:
        if value not in self.shared.values:
            assert isinstance(value.owner, nn.ConstantOp)
            blob = value.owner.value.data
            self.shared.values[value] = self.store(blob.array, blob.name)
        return self.shared.values[value]

    def inner(self) -> GraphWriter:
        """A writer for a branch or a loop's body, which may use all that is written so far."""
        return GraphWriter(self.shared, self._sizes)

    def write(self, block: Block) -> list[str]:
        """Write a block's ops, and give the names of what it yields."""
        *ops, terminator = block.ops
        for op in ops:
            if isinstance(op, nn.FusedOp):
                (self.shared.values[op.result],) = self.write(op.body.block)
            elif not isinstance(op, nn.ConstantOp):
                self._write_op(op)
        return [self[value] for value in terminator.operands]

    def _write_op(self, op: Operation) -> None:
        sources, start = provenance.sources(op), len(self.nodes)
        self._stem = sources[-1] if sources else op.name.partition(".")[2]
        try:
            results = _export_for(op)(op, self)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot export {provenance.describe(op)}: {error}") from None
        names = [results] if isinstance(results, str) else results
        for value, name in zip(op.results, names, strict=True):
            self.shared.values[value] = name
            self._infos[name] = self.describe(name, nn.type_of(value))
        added, stem = self.nodes[start:], sources[0] if sources else self._stem
        working = [node for node in added if node.op_type not in _PLUMBING] or added
        leads = self.shared.leaders.get(stem, op) is op
        for node in added:
            name = stem if leads and node is working[-1] else f"{stem}/{node.op_type}"
            node.name = self.shared.node_names.fresh(name)
            node.doc_string = f"{op.name} from {', '.join(sources)}" if sources else op.name

    def all_checks(self) -> str:
        """A 0 that depends on every check so far."""
        return self.chain("Add", self.checks or [self.constant(0, I64)])

    def after_checks(self, x: str) -> str:
        """Return a copy of the tensor that depends on the checks, so that they always run."""
        if not self.checks:
            return x
        shape = self.node("Add", self.node("Shape", x), self.all_checks())
        return self.node("Reshape", x, shape, allowzero=1)

    # Nodes

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.node_with(1, kind, *inputs, **attributes)[0]

    def node_with(self, results: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.fresh(f"{self._stem}/{kind}") for _ in range(results)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def fresh(self, stem: str) -> str:
        return self.shared.tensor_names.fresh(stem)

    def needs_opset(self, version: int) -> None:
        require_opset(version, f"writing opset {version}")
        self.shared.opset = max(self.shared.opset, version)

    def element_type(self, dtype: DType) -> int:
        self.needs_opset(_TYPE_OPSETS.get(dtype.name, BASE_OPSET))
        if dtype.type.__module__ != "numpy":
            require_narrow_types(dtype.name)
        try:
            return int(helper.np_dtype_to_tensor_dtype(dtype))
        except (KeyError, ValueError):
            raise UnsupportedError(f"ONNX has no type for {dtype}") from None

    def cast(self, x: str, source: DType, target: DType) -> str:
        """ONNX's own cast, which says nothing of floats that the target cannot hold."""
        return x if source == target else self.node("Cast", x, to=self.element_type(target))

    def as_type(self, value: SSAValue, dtype: DType) -> str:
        return self.cast(self[value], nn.type_of(value).dtype, dtype)

    def transpose(self, x: str, order: Sequence[int]) -> str:
        """Neighbouring transposes merge, as they do between two channels-last layers."""
        x, earlier = self.shared.transposes.get(x, (x, sorted(order)))
        merged = [earlier[axis] for axis in order]
        if merged == sorted(merged):
            return x
        result = self.node("Transpose", x, perm=merged)
        self.shared.transposes[result] = x, merged
        return result

    def reshape(self, x: str, shape: Sequence[Index]) -> str:
        may_be_empty = any(not index.at_most(1, size) for size in shape)
        return self.node("Reshape", x, self.sizes(shape), allowzero=1 if may_be_empty else None)

    def pad(self, x: str, pads: Sequence[Index], fill: npt.ArrayLike, dtype: DType) -> str:
        if all(pad == 0 for pad in pads):
            return x
        return self.node("Pad", x, self.sizes(pads), self.constant(fill, dtype))

    def constant(self, values: npt.ArrayLike, dtype: DType | None = None) -> str:
        array = np.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.shared.literals:
            self.shared.literals[key] = self.store(array)
        return self.shared.literals[key]

    def store(self, array: Array, stem: str = "constant") -> str:
        """An initializer that is shared with no equal one."""
        self.element_type(array.dtype)
        self.shared.constants[name := self.fresh(stem)] = array
        return name

    # Sizes

    def sizes(self, values: Sequence[Index]) -> str:
        """An int64 vector."""
        if all(isinstance(value, int) for value in values):
            return self.constant(np.array(values, I64))
        parts = [self._size(value) for value in values]
        return self.node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def size(self, value: Index) -> str:
        """An int64 scalar."""
        if isinstance(value, int):
            return self.constant(value, I64)
        return self.reshape(self._size(value), ())

    def range(self, count: Index, start: Index = 0, step: int = 1) -> str:
        return self.node("Range", *map(self.size, (start, start + count * step, step)))

    def tabulate(self, count: Index, function: Callable[[Index], Index]) -> str:
        """The int64 vector of `function(0)`, `function(1)` and so on."""
        position = index.symbol(self.fresh("position"))
        self._sizes[position] = self.range(count)
        value = function(position)
        table = self._size(value)
        is_vector = index.symbols(position) <= index.symbols(value)
        return table if is_vector else self.node("Expand", table, self.sizes([count]))

    def bind(self, symbol: str, scalar: str) -> None:
        self._sizes = {x: name for x, name in self._sizes.items() if symbol not in index.symbols(x)}
        self._sizes[index.symbol(symbol)] = self.reshape(scalar, (1,))

    def _size(self, value: Index) -> str:
        if isinstance(value, int):
            return self.constant([value], I64)
        if value not in self._sizes:
            terms = [
                self.chain("Mul", [*map(self._atom, monomial), *self._unless(coefficient, 1)])
                for monomial, coefficient in value.terms
            ]
            self._sizes[value] = self.chain("Add", [*terms, *self._unless(value.constant, 0)])
        return self._sizes[value]

    def _unless(self, number: int, neutral: int) -> list[str]:
        return [] if number == neutral else [self._size(number)]

    def chain(self, kind: str, parts: Sequence[str]) -> str:
        return reduce(lambda a, b: self.node(kind, a, b), parts)

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "symbol":
            if (symbol := index.symbol(atom.name)) not in self._sizes:
                self._sizes[symbol] = self._symbol(atom.name)
            return self._sizes[symbol]
        if atom.kind in ("min", "max"):
            return self.node(atom.kind.title(), *map(self._size, atom.args))
        whole, divisor = self._size(atom.args[0]), self._size(index.maximum(atom.args[1], 1))
        if atom.kind == "mod":
            return self.node("Mod", whole, divisor)
        if not index.at_most(0, atom.args[0]):  # Div rounds towards zero.
            whole = self.node("Sub", whole, self.node("Mod", whole, divisor))
        return self.node("Div", whole, divisor)

    def _symbol(self, name: str) -> str:
        if name in FIRST_RUN:  # An ONNX model cannot count its runs, but it can draw a number.
            seed = {"seed": 1.0} if name == RUN_NUMBER else {}
            drawn = self.node(
                "RandomUniform", shape=[1], high=2.0**53, dtype=TensorProto.DOUBLE, **seed
            )
            return self.node("Cast", drawn, to=TensorProto.INT64)
        if name not in self.shared.input_symbols:
            raise ModelError(f"nothing gives the size {index.symbol(name)} a value")
        source, axis = self.shared.input_symbols[name]
        return self.node("Shape", source, start=axis, end=axis + 1)

    # Graphs

    def describe(self, name: str, tensor: nn.TensorType) -> ValueInfoProto:
        def dimension(size: Index) -> int | str | None:
            atom = index.as_atom(size)
            if atom is not None and atom.name in self.shared.input_symbols:
                return atom.name
            return size if isinstance(size, int) else None

        element = self.element_type(tensor.dtype)
        return helper.make_tensor_value_info(name, element, [*map(dimension, tensor.shape)])

    def graph(
        self, name: str, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> GraphProto:
        """The nodes that the outputs need."""
        needed, kept = {output.name for output in outputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(x for inner in all_nodes([node]) for x in inner.input)
            node.name = node.name or self.shared.node_names.fresh(node.output[0])
        made = {x for node in kept for x in node.output} - {output.name for output in outputs}
        infos = [info for x, info in self._infos.items() if x in made]
        return helper.make_graph(kept[::-1], name, inputs, outputs, value_info=infos)

    def subgraph(
        self,
        name: str,
        inputs: Iterable[tuple[str, nn.TensorType]],
        outputs: Iterable[tuple[str, nn.TensorType]],
    ) -> GraphProto:
        """Runtimes want each output to be made inside, and no two of them to be the same."""
        results = [self.describe(self.node("Identity", x), tensor) for x, tensor in outputs]
        return self.graph(name, [self.describe(*item) for item in inputs], results)


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes, including those inside loops and branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g.node)
