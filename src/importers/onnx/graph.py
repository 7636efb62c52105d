"""Walking an ONNX graph: its inputs, its nodes in a workable order, and its outputs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto
from xdsl.dialects.builtin import LocationAttr, ModuleOp, UnknownLoc
from xdsl.ir import Block

from nnopt.dialects import index, nn, provenance
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, building, constant
from nnopt.dialects.nn.known_values import KnownValues
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import Error, InputError, ModelError, UnsupportedError
from nnopt.importers.onnx.registry import Node, find_converter
from nnopt.importers.onnx.tensors import TensorReader, element_type

OLDEST_OPSET, NEWEST_OPSET = 7, 29

_DEFAULT_DOMAINS = ("", "ai.onnx")
_PLACEHOLDER_NAMES = ("", "?", "None", "-1")
"""What exporters write for a dimension that has no name. Two of these need not be equal."""


def read_model(path: Path) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ModelError(f"{path} is truncated or damaged, or is not an ONNX model") from error
    if not model.HasField("graph"):
        raise ModelError(f"{path} is incomplete, or is not an ONNX model: it holds no graph")
    return model


def import_model(model: ModelProto, path: Path | None, fixed: Specialization) -> ModuleOp:
    """`path` is where the model came from, for finding its external data."""
    return _Importer(model, TensorReader(path)).run(fixed)


class _Importer:
    def __init__(self, model: ModelProto, reader: TensorReader) -> None:
        self.graph, self.reader = model.graph, reader
        _check_names(model.graph)
        self.opset = _default_opset(model)
        self.initializers = {tensor.name: tensor for tensor in self.graph.initializer}
        self.block = Block()
        self.tensors: dict[str, Tensor] = {}
        self.needed: set[str] = set()
        self.known = KnownValues()
        self.location: LocationAttr = UnknownLoc()

    def run(self, fixed: Specialization) -> ModuleOp:
        outputs = [x.name for x in self.graph.output] if fixed.outputs is None else fixed.outputs
        if not outputs:
            raise ModelError("the model has no outputs")
        if self.graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        inputs = [x for x in self.graph.input if x.name not in self.initializers]
        given = {x.name for x in inputs} | self.initializers.keys()
        nodes = _in_order(self.graph.node, given, outputs)
        self.check_supported(nodes)
        self.needed = {name for node in nodes for name in node.input if name}.union(outputs)
        self.add_inputs(inputs, fixed)
        with building(self.insert):
            for node in nodes:
                self.convert(node)
            results = {name: self.tensor(name).value for name in outputs}
        graph = nn.Graph.around(self.block, [x.name for x in inputs], results)
        graph.remove_unused()
        return ModuleOp([graph.function])

    def check_supported(self, nodes: Sequence[NodeProto]) -> None:
        missing: dict[str, list[str]] = defaultdict(list)
        for node in nodes:
            if node.domain not in _DEFAULT_DOMAINS:
                missing[f"{node.domain}.{node.op_type}"].append(_name_of(node))
            elif find_converter(node.op_type, self.opset) is None:
                missing[node.op_type].append(_name_of(node))
        if missing:
            listed = "; ".join(f"{op} ({_some_nodes(names)})" for op, names in missing.items())
            raise UnsupportedError(f"unsupported operator{'s' * (len(missing) > 1)}: {listed}")

    def add_inputs(self, inputs: Sequence[ValueInfoProto], fixed: Specialization) -> None:
        shapes = {x.name: _declared_shape(x, fixed) for x in inputs}
        if len(shapes) < len(inputs):
            raise ModelError("two inputs of the model have the same name")
        values = fixed.symbol_values(shapes)
        for declared in inputs:
            try:
                dtype = element_type(declared.type.tensor_type.elem_type)
            except ModelError as error:
                raise type(error)(f"input '{declared.name}': {error}") from error
            shape = [index.bind_symbols(size, values) for size in shapes[declared.name]]
            arg = self.block.insert_arg(nn.TensorType.of(dtype, shape), len(self.block.args))
            arg.name_hint = (
                re.sub(r"[^A-Za-z0-9]+", "_", declared.name).strip("_0123456789") or None
            )
            self.tensors[declared.name] = Tensor(arg)

    def insert(self, op: nn.TensorOp) -> None:
        if not isinstance(op, nn.ConstantOp):
            op.location = self.location
        self.block.add_op(op)

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = constant(self.reader.read(self.initializers[name]), name=name)
        return self.tensors[name]

    def convert(self, node: NodeProto) -> None:
        self.location = provenance.location_of([_name_of(node)])
        converter = find_converter(node.op_type, self.opset)
        assert converter is not None
        try:
            inputs = [self.tensor(name) if name else None for name in _trimmed(node.input)]
            view = Node(node.op_type, self.opset, tuple(_trimmed(node.output)), self.known)
            results = converter(view, inputs, dict(self.attributes(node)))
            for position, name in enumerate(view.outputs):
                if position < len(results):
                    self.tensors[name] = results[position]
                elif name in self.needed:
                    raise UnsupportedError(f"output {position + 1}, '{name}', is not supported")
        except Error as error:
            raise type(error)(f"node '{_name_of(node)}' ({node.op_type}): {error}") from error

    def attributes(self, node: NodeProto) -> Iterator[tuple[str, Any]]:
        try:
            declared = onnx.defs.get_schema(node.op_type, self.opset).attributes
        except onnx.defs.SchemaError:
            raise ModelError(f"the operator does not exist in opset {self.opset}") from None
        for attribute in node.attribute:
            if attribute.name not in declared:
                raise ModelError(f"there is no attribute '{attribute.name}' in opset {self.opset}")
            if attribute.type != int(declared[attribute.name].type):  # type: ignore[call-overload]
                raise ModelError(f"the attribute '{attribute.name}' has the wrong type")
            if attribute.type == AttributeProto.TENSOR:
                yield attribute.name, self.reader.read(attribute.t)
            elif attribute.type == AttributeProto.STRING:
                yield attribute.name, attribute.s.decode(errors="replace")
            else:
                yield attribute.name, onnx.helper.get_attribute_value(attribute)


def _check_names(graph: GraphProto) -> None:
    """Protobuf hands back bytes for a string that is not UTF-8."""
    names: list[object] = [x.name for x in (*graph.input, *graph.output)]
    names += [tensor.name for tensor in graph.initializer]
    names += [dim.dim_param for x in graph.input for dim in x.type.tensor_type.shape.dim]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    if not all(isinstance(name, str) for name in names):
        raise ModelError("the model is damaged: a name in it is not valid text")


def _default_opset(model: ModelProto) -> int:
    versions = [x.version for x in model.opset_import if x.domain in _DEFAULT_DOMAINS]
    if not versions:
        if any(node.domain in _DEFAULT_DOMAINS for node in model.graph.node):
            raise ModelError("the model is incomplete: it does not say which opset it uses")
        return NEWEST_OPSET
    if not OLDEST_OPSET <= versions[0] <= NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {versions[0]}, and nnopt reads opsets {OLDEST_OPSET} to "
            f"{NEWEST_OPSET}; export it again with one of those"
        )
    return int(versions[0])


def _declared_shape(declared: ValueInfoProto, fixed: Specialization) -> Shape:
    name, tensor = declared.name, declared.type.tensor_type
    if not declared.type.HasField("tensor_type"):
        raise UnsupportedError(f"input '{name}' is not a tensor")
    if not tensor.HasField("shape"):
        if name not in fixed.shapes:
            raise InputError(
                f"input '{name}' has no declared rank; give it with --shape or shapes="
            )
        return tuple(fixed.shapes[name])
    shape: list[Index] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            named = dim.dim_param not in _PLACEHOLDER_NAMES
            shape.append(index.symbol(dim.dim_param if named else f"{name}_{axis}"))
    return tuple(shape)


def _in_order(
    nodes: Sequence[NodeProto], given: set[str], outputs: Iterable[str]
) -> list[NodeProto]:
    """The nodes that the outputs need, in the file's order as far as that is a valid one."""
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or makers.setdefault(name, position) != position:
                raise ModelError(f"the tensor '{name}' is defined twice")

    def makers_of(names: Iterable[str], user: str) -> list[int]:
        for name in names:
            if name not in makers and name not in given:
                raise ModelError(f"{user} '{name}', but the model has no such tensor")
        return [makers[name] for name in names if name in makers]

    def visit(roots: Iterable[int]) -> list[int]:
        finished: dict[int, None] = {}
        open_nodes: set[int] = set()
        stack = [(root, False) for root in sorted(roots, reverse=True)]
        while stack:
            position, expanded = stack.pop()
            node = nodes[position]
            if expanded:
                finished[position] = None
            elif position not in finished:
                if position in open_nodes:
                    raise ModelError(f"the graph has a cycle through node '{_name_of(node)}'")
                open_nodes.add(position)
                needs = makers_of([*filter(None, node.input)], f"node '{_name_of(node)}' reads")
                stack += [(position, True), *((maker, False) for maker in reversed(needs))]
        return list(finished)

    needed = visit(makers_of(list(outputs), "an output is to be"))
    return [nodes[position] for position in visit(needed)]


def _trimmed(names: Sequence[str]) -> list[str]:
    """Without the empty names at the end, which stand for optional inputs left out."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _name_of(node: NodeProto) -> str:
    """A node without a name goes by its first output."""
    return node.name or next(filter(None, node.output), node.op_type)


def _some_nodes(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:3])
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"node{'s' * (len(names) > 1)} {shown}{more}"
