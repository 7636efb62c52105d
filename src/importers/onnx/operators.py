"""Finding out what a node means: a converter, a function of the model's, or one of ONNX's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, OperatorSetIdProto, TypeProto
from onnx.defs import OpSchema

from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.causes import refuse, refuse_unsupported
from nnopt.importers.onnx.registry import (
    CONVERTERS,
    FIRST_MODERN_OPSET,
    load_converters,
    load_standard_converter,
)
from nnopt.importers.onnx.structure import all_graphs, check_names, domain_of, name_of, subgraphs
from nnopt.importers.onnx.values import TensorSequence, Value
from nnopt.importers.registry import Converter
from nnopt.importers.traversal import scan_operators
from nnopt.support.memo import Memo
from nnopt.support.onnx_release import KNOWN_OPSET, upgrade_advice

OLDEST_OPSET, _NEWEST_CONVERTED = 1, 29
NEWEST_OPSET = min(_NEWEST_CONVERTED, KNOWN_OPSET)

_AHEAD_OF_THEIR_OPSET = {"LayerNormalization": 17, "ThresholdedRelu": 10}
"""onnxruntime runs these in models of any opset, as the given one defines them."""

_FIRST_IR_WITH_OPSETS = 3

Opsets = Mapping[str, int]


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


@cache
def _schema(op_type: str, version: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except (onnx.defs.SchemaError, TypeError):  # The second is for an absurd version.
        return None


@dataclass(frozen=True)
class OperatorDefinition:
    schema: OpSchema | None = None
    converter: Converter[Value] | None = None
    local: FunctionProto | None = None

    @cached_property
    def attribute_types(self) -> Mapping[str, int] | None:
        """Each attribute's type, if a schema declares them."""
        schema: Any = self.schema
        return schema and {name: int(x.type) for name, x in schema.attributes.items()}

    @cached_property
    def is_supported(self) -> bool:
        schema: Any = self.schema  # Its stubs lack the function bodies.
        has_body = schema is not None and (
            schema.has_function or schema.has_context_dependent_function
        )
        return has_body or self.converter is not None or self.local is not None

    def body(self, node: NodeProto, inputs: Sequence[Value | None], version: int) -> FunctionProto:
        """The function to inline for a node that has no converter."""
        if self.local is not None:
            return self.local
        schema: Any = self.schema
        fixed, dependent = (
            schema.function_opset_versions,
            schema.context_dependent_function_opset_versions,
        )
        known = sorted([*fixed, *dependent])
        version = max((v for v in known if v <= version), default=known[0])
        try:
            if version in fixed:
                data = schema.get_function_with_opset_version(version)
            else:
                types = [type_proto(value).SerializeToString() for value in inputs]
                data = schema.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), types
                )
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(f"the inputs or attributes are wrong: {error}") from error
        if not data:
            raise UnsupportedError("these inputs and attributes are not supported")
        function: FunctionProto = FunctionProto.FromString(data)
        return function

    def defaults(self) -> dict[str, AttributeProto]:
        if self.local is not None:
            return {attribute.name: attribute for attribute in self.local.attribute_proto}
        assert self.schema is not None
        declared = self.schema.attributes.items()
        return {name: x.default_value for name, x in declared if x.default_value.type}


def type_proto(value: Value | None) -> TypeProto:
    if isinstance(value, TensorSequence):
        first = (
            value.contents[0] if value.loose_items and isinstance(value.contents, tuple) else None
        )
        return onnx.helper.make_sequence_type_proto(type_proto(first))
    if not isinstance(value, Tensor):
        return TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape
    )


@dataclass(frozen=True, eq=False)
class _NodeList:
    nodes: Sequence[NodeProto]
    opsets: Opsets


def _opset_faults(version: int) -> Iterator[str]:
    if not OLDEST_OPSET <= version <= _NEWEST_CONVERTED:
        yield (
            f"the model uses opset {version}, and nnopt reads opsets {OLDEST_OPSET} to "
            f"{NEWEST_OPSET}; export it again with one of those"
        )
    elif version > NEWEST_OPSET:
        yield upgrade_advice(f"the model's opset, {version},")


def _named(node: NodeProto, opsets: Opsets) -> str:
    """Name an unsupported operator, and the opset that it needs if a later one would do."""
    if domain := domain_of(node):
        return f"{domain}.{node.op_type}"
    for version in range(max(opsets[""], OLDEST_OPSET), NEWEST_OPSET + 1):
        if schema := _schema(node.op_type, version, ""):
            later = OperatorDefinition(schema, CONVERTERS.find(node.op_type, version))
            if later.is_supported:
                return f"{node.op_type} in opset {opsets['']}, as it exists only from {version} on"
    return str(node.op_type)


class OnnxOperators:
    """The operators that one model can use."""

    def __init__(self, model: ModelProto) -> None:
        self.opsets = opsets_of(model.opset_import)
        if 0 < model.ir_version < _FIRST_IR_WITH_OPSETS:
            self.opsets.setdefault("", OLDEST_OPSET)
        elif self.opsets:  # It lists only other domains. onnxruntime then takes the newest.
            self.opsets.setdefault("", NEWEST_OPSET)
        self._functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._definitions = Memo[OperatorDefinition]()
        for function in model.functions:
            check_names(function.node, *function.input, *function.output)
        self._model = model
        refuse(_opset_faults(self.opsets.get("", NEWEST_OPSET)))

    @cached_property
    def declared_types(self) -> dict[str, TypeProto]:
        """The types that the model states for its tensors, in any of its graphs."""
        graphs = all_graphs(self._model.graph)
        return {x.name: x.type for graph in graphs for x in (*graph.value_info, *graph.output)}

    def find(self, node: NodeProto, opsets: Opsets) -> OperatorDefinition:
        domain = domain_of(node)
        if not domain and "" not in opsets:
            raise ModelError("the model is incomplete: it does not say which opset it uses")
        key = (domain, node.op_type, node.overload, opsets.get(domain))
        return self._definitions.recall(key, lambda: self._look_up(node, domain, opsets))

    def _look_up(self, node: NodeProto, domain: str, opsets: Opsets) -> OperatorDefinition:
        local = self._functions.get((domain, node.op_type, node.overload))
        schema = _schema(node.op_type, opsets[domain], domain) if domain in opsets else None
        if local is not None:
            return OperatorDefinition(local=local)
        if domain or schema is None or opsets[domain] < FIRST_MODERN_OPSET:
            load_converters()
        else:
            load_standard_converter(node.op_type)
        if schema is None and not domain and onnx.defs.has(node.op_type):
            if node.op_type in _AHEAD_OF_THEIR_OPSET:
                schema = _schema(node.op_type, _AHEAD_OF_THEIR_OPSET[node.op_type], domain)
            elif node.op_type not in CONVERTERS.former:
                return OperatorDefinition()
        name = f"{domain}.{node.op_type}" if domain else node.op_type
        return OperatorDefinition(schema, CONVERTERS.find(name, opsets.get(domain, 1)))

    def check(self, nodes: Sequence[NodeProto]) -> None:
        """List every unsupported operator in one error, and refuse a model past the limits."""
        functions: dict[int, _NodeList] = {}

        def nodes_of(body: _NodeList) -> Iterator[tuple[str, str | None, list[_NodeList]]]:
            for node in body.nodes:
                operator = self.find(node, body.opsets)
                callees = [_NodeList(graph.node, body.opsets) for graph in subgraphs(node)]
                if (local := operator.local) is not None:
                    opsets = {**body.opsets, **opsets_of(local.opset_import)}
                    callees.append(functions.setdefault(id(local), _NodeList(local.node, opsets)))
                yield (
                    name_of(node),
                    None if operator.is_supported else _named(node, body.opsets),
                    callees,
                )

        unsupported = scan_operators(_NodeList(nodes, self.opsets), nodes_of)
        refuse_unsupported(unsupported, "; a plugin can define an operator (see docs/extending.md)")
