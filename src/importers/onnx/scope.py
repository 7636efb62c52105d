"""Converting the nodes of one graph or function body, with the names that are visible there."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, TypeProto
from onnx.defs import OpSchema

from nnopt.dialects.dtypes import F32, WIDER, DType
from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import Error, ModelError, UnsupportedError
from nnopt.importers.causes import AttributeFault, ReportedError
from nnopt.importers.diagnostics import (
    check_argument_count,
    diagnosing,
)
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.labels import Vocabulary, check_labels, keeping_labels
from nnopt.importers.onnx.operators import OnnxOperators, OperatorDefinition, Opsets, opsets_of
from nnopt.importers.onnx.registry import OnnxNode
from nnopt.importers.onnx.repeats import Repeats
from nnopt.importers.onnx.structure import (
    NodeNames,
    before_layers,
    domain_of,
    in_order,
    reads_of,
    subgraphs,
    trimmed,
)
from nnopt.importers.onnx.tensors import OnnxTensorReader, tensor_type_of
from nnopt.importers.onnx.validation import validate
from nnopt.importers.onnx.values import Value
from nnopt.importers.scope import Scope

_OBSOLETE_ATTRIBUTES = ("consumed_inputs", "output_sequence")
"""Before opset 7, these told a runtime which buffers it could reuse or leave out."""


@dataclass(frozen=True, kw_only=True)
class OnnxScope(Scope):
    operators: OnnxOperators
    reader: OnnxTensorReader
    opsets: Opsets
    names: NodeNames = field(default_factory=NodeNames)
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    block_size: int = 0
    values: dict[str, Value | None] = field(default_factory=dict)
    """None stands for an optional input that a function's caller left out."""
    stored: dict[str, TensorProto | SparseTensorProto] = field(default_factory=dict)
    parent: OnnxScope | None = None
    bindings: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes given to the function that this scope is part of."""
    in_standard_body: bool = False
    """Whether this is the inlined body of a standard operator, which is reported as one node."""
    precedes_layer: bool = False
    """Whether a convolution or a matrix product may depend on the node being converted."""

    def __contains__(self, name: object) -> bool:
        return (
            name in self.values
            or name in self.stored
            or (self.parent is not None and name in self.parent)
        )

    def lookup(self, name: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        if name not in self.stored:
            return self.parent.lookup(name) if self.parent is not None and name else None
        with self.context.at_top():
            self.values[name] = self.vocabulary.constant(self.reader.read(self.stored[name]), name)
        return self.values[name]

    def add_initializers(self, graph: GraphProto) -> None:
        self.stored.update({tensor.name: tensor for tensor in graph.initializer})
        self.stored.update({sparse.values.name: sparse for sparse in graph.sparse_initializer})

    def needed_nodes(self, nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
        for name in (name for node in nodes for name in node.output[:] if name):
            if name in self.values or name in self.stored:
                raise ModelError(f"the tensor '{name}' is defined twice")
        ordered = in_order(nodes, self, outputs)
        if not self.in_standard_body:
            self._declare(nodes)
        return ordered

    def _declare(self, nodes: Sequence[NodeProto]) -> None:
        log, prefix = self.context.log, self.prefix
        names = [self.names.of(node, prefix) for node in nodes]  # Outer nodes go first.
        for name, node in zip(names, nodes, strict=True):
            reads = [prefix + x for x in reads_of(node)]
            log.declare(name, node.op_type, reads, [prefix + x for x in node.output[:]])
            for graph in subgraphs(node):  # A branch that is never taken is never converted.
                with log.converting(name):
                    self._declare(graph.node)

    def run(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        """Convert `nodes`, which are in order, and give the values of `outputs`."""
        needed = {name for node in nodes for name in reads_of(node)}.union(outputs)
        early, before_layer = before_layers(nodes), replace(self, precedes_layer=True)
        repeats = Repeats(self.values)
        for node in nodes:
            scope = self if early.isdisjoint(node.output[:]) else before_layer
            name = self.names.of(node, self.prefix)
            if self.in_standard_body:
                with diagnosing(f"node '{name}' ({node.op_type})", partial(self._validate, node)):
                    self._define(node, scope._convert(node, name, needed), needed)
                continue
            if (earlier := repeats.find(key := repeats.key(node))) is not None:
                self.context.count_node()
                self.context.log.converted(name, (), [earlier])
                self._define(node, [earlier], needed)
                continue
            with (
                self.surviving(name, node.input, node.output, partial(self._recover, node)),
                self.converting(name, node.op_type, partial(self._validate, node)),
            ):
                made = scope._convert(node, name, needed)
                self.context.log.converted(name, map(self.lookup, node.input[:]), made)
                self._define(node, made, needed)
                repeats.keep(key, made)
        results = [self.lookup(name) for name in outputs]
        if None in results:
            raise ModelError(f"the output '{outputs[results.index(None)]}' has no value")
        return [result for result in results if result is not None]

    def _recover(self, node: NodeProto) -> bool:
        """Take each output's type from the model or from ONNX, or else from the first input."""
        inferred: Mapping[str, TypeProto] = {}
        with suppress(Error):
            inferred = self._validate(node)
        inputs = (self.values.get(name) for name in node.input)
        like = next((x for x in inputs if isinstance(x, Tensor) and x.dtype.kind == "f"), None)
        is_certain = True
        for name in filter(None, node.output):
            kinds = (types.get(name) for types in (self.operators.declared_types, inferred))
            if known := next(filter(None, map(tensor_type_of, kinds)), None):
                self.values[name] = self.stand_in(name, *known)
            else:
                guess = (like.dtype, like.shape) if like else (F32, ())
                self.values[name], is_certain = self.stand_in(name, *guess), False
        return is_certain

    def _define(self, node: NodeProto, results: Sequence[Value | None], needed: set[str]) -> None:
        for position, output in enumerate(node.output[:]):
            if output and position < len(results):
                self.values[output] = results[position]
            elif output in needed:
                raise UnsupportedError(f"output {position + 1}, '{output}', is not supported")

    def _convert(self, node: NodeProto, name: str, needed: set[str]) -> Sequence[Value | None]:
        self.context.count_node()
        operator = self.operators.find(node, self.opsets)
        if not operator.is_supported:
            if not self.in_standard_body:
                raise ReportedError  # The scan has listed it, and this is a survey.
            raise UnsupportedError(f"its definition needs {node.op_type}, which is not supported")
        inputs = [self.lookup(name) for name in node.input[:]]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = dict(self._attributes(node, operator))
        if operator.converter is None:
            return self._inline(operator, node, name, inputs, attributes, needed)
        check_labels(node.op_type, inputs)
        takes = operator.converter.takes
        if takes != Takes.ANYTHING and not all(x is None or isinstance(x, Tensor) for x in inputs):
            raise ModelError("its inputs must be tensors, not sequences or optionals")
        outputs = tuple(trimmed(node.output[:]))
        used = frozenset(n for n, output in enumerate(outputs) if output in needed)
        view = OnnxNode(
            name,
            node.op_type,
            self.context,
            self.iterations,
            len(outputs),
            used,
            self.opsets.get(domain_of(node), 1),
            outputs,
            self.precedes_layer,
            self.vocabulary,
            self.block_size,
            tuple(inputs),
        )
        values = {
            key: self._plain(attribute, (name, *outputs)) for key, attribute in attributes.items()
        }
        if takes != (Takes.FLOATS if operator.schema is None else Takes.WIDE):
            return keeping_labels(node.op_type, inputs, operator.converter(view, inputs, values))
        wide = [
            x.cast(WIDER[x.dtype]) if isinstance(x, Tensor) and x.dtype in WIDER else x
            for x in inputs
        ]
        results = keeping_labels(node.op_type, inputs, operator.converter(view, wide, values))
        pairs = zip(results, _result_types(operator.schema, inputs, results), strict=False)
        return [
            x.declared_as(dtype) if dtype is not None and isinstance(x, Tensor) else x
            for x, dtype in pairs
        ]

    def _validate(self, node: NodeProto) -> Mapping[str, TypeProto]:
        operator = self.operators.find(node, self.opsets)
        if (schema := operator.schema) is None:
            return {}
        attributes = dict(self._attributes(node, operator))
        inputs = [self.lookup(name) for name in node.input]
        return validate(schema, node, inputs, attributes, self.context)

    def _inline(
        self,
        operator: OperatorDefinition,
        node: NodeProto,
        name: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        needed: set[str],
    ) -> list[Value | None]:
        present = ["" if value is None else f"input{n}" for n, value in enumerate(inputs)]
        call = NodeProto(
            op_type=node.op_type, input=present, output=node.output, attribute=attributes.values()
        )
        body = operator.body(call, inputs, self.opsets.get(domain_of(node), 0))
        if len(inputs) > len(body.input):
            raise ModelError(f"it takes at most {len(body.input)} inputs, not {len(inputs)}")
        scope = replace(
            self,
            opsets={**self.opsets, **opsets_of(body.opset_import)},
            values=dict(itertools.zip_longest(body.input, inputs)),
            stored={},
            parent=None,
            bindings={**operator.defaults(), **attributes},
            prefix=f"{name}/",
            in_standard_body=self.in_standard_body or operator.local is None,
            depth=self.depth + 1,
        )
        pairs = list(zip(node.output, body.output, strict=False))
        wanted = [inner for outer, inner in pairs if outer in needed]
        results = dict(
            zip(wanted, scope.run(scope.needed_nodes(body.node, wanted), wanted), strict=True)
        )
        return [results.get(inner) for _, inner in pairs]

    def _attributes(
        self, node: NodeProto, operator: OperatorDefinition
    ) -> Iterator[tuple[str, AttributeProto]]:
        declared = operator.attribute_types
        for attribute in node.attribute[:]:
            name = attribute.name
            if attribute.ref_attr_name:
                if attribute.ref_attr_name not in self.bindings:
                    continue
                attribute = copy.copy(self.bindings[attribute.ref_attr_name])
                attribute.name = name
            if declared is not None and name not in declared:
                raise AttributeFault(
                    f"there is no attribute '{name}' in opset {self.opsets.get(domain_of(node))}"
                )
            if declared is not None and attribute.type != declared[name]:
                raise AttributeFault(f"the attribute '{name}' has the wrong type")
            if declared is None or name not in _OBSOLETE_ATTRIBUTES:
                yield name, attribute

    def _plain(self, attribute: AttributeProto, node: tuple[str, ...]) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self.reader.read(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.reader.read(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return GraphAttribute(attribute.g, self, (*node, attribute.name))
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
        return onnx.helper.get_attribute_value(attribute)


@dataclass(frozen=True)
class GraphAttribute:
    """A graph attribute. Each call converts it afresh, at the place where ops are being built."""

    graph: GraphProto
    outer: OnnxScope
    place: tuple[str, ...]
    """The names of its node, of the node's outputs and of the attribute."""

    def __call__(self, *args: Value, iteration: Tensor | None = None) -> list[Value]:
        scope = self.outer.enter(self.place, iteration)
        # Old files list a graph's initializers among its inputs.
        stored = {tensor.name for tensor in self.graph.initializer}
        inputs = enumerate(x.name for x in self.graph.input)
        names = [name for position, name in inputs if position < len(args) or name not in stored]
        check_argument_count(len(names), len(args))
        values: dict[str, Value | None] = dict(zip(names, args, strict=True))
        scope = replace(scope, values=values, stored={}, parent=self.outer)
        scope.add_initializers(self.graph)
        outputs = [x.name for x in self.graph.output]
        results = scope.run(scope.needed_nodes(self.graph.node, outputs), outputs)
        check_labels("a loop or a branch", results)
        return results


def _type_parameters(formals: Sequence[OpSchema.FormalParameter]) -> Iterator[str]:
    """The name of each input's or output's type; the last repeats, as it may be variadic."""
    names = [formal.type_str for formal in formals]
    return itertools.chain(names, itertools.cycle(names[-1:]))


def _result_types(
    schema: OpSchema | None, inputs: Sequence[Value | None], results: Sequence[Value]
) -> Iterable[DType | None]:
    """Give the narrow type that each result is declared with, or None if it keeps its own."""
    narrow = [x.dtype if isinstance(x, Tensor) and x.dtype in WIDER else None for x in inputs]
    if (first := next((x for x in narrow if x is not None), None)) is None:
        return itertools.repeat(None)
    if schema is None:
        return (
            first if isinstance(x, Tensor) and x.dtype == WIDER[first] else None for x in results
        )
    pairs = zip(_type_parameters(schema.inputs), narrow, strict=False)
    named = {name: dtype for name, dtype in pairs if dtype is not None}
    return map(named.get, _type_parameters(schema.outputs))
