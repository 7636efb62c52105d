"""Importing a whole graph: its inputs, its nodes and its outputs."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from nnopt.dialects import index, nn, provenance
from nnopt.dialects.dtypes import WIDER
from nnopt.dialects.nn.builder import Tensor, building, located
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import Error, UnsupportedError
from nnopt.importers.knowledge import Knowledge
from nnopt.importers.refusals import check_census
from nnopt.importers.tensorflow.definitions import definition_of
from nnopt.importers.tensorflow.protos import GraphDef
from nnopt.importers.tensorflow.registry import CONVERTERS, Node, Takes
from nnopt.importers.tensorflow.tensors import (
    TensorReader,
    element_type,
    numeric_type,
    partial_shape,
)


def import_graph(
    graph: GraphDef,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    fixed: Specialization | None = None,
) -> ModuleOp:
    """`inputs` and `outputs` map the names that users see to the graph's tensors."""
    fixed = fixed or Specialization()
    nodes = {node.name: node for node in graph.node}

    def port(text):
        name, _, number = text.partition(":")
        return name, int(number or 0)

    def reads(node):
        return [port(x) for x in node.input if x[0] != "^"]

    if inputs is None:
        inputs = {x.name: x.name for x in graph.node if x.op == "Placeholder"}
    if outputs is None:
        read = {port(x.lstrip("^"))[0] for node in graph.node for x in node.input}
        outputs = {x.name: x.name for x in graph.node if x.name not in read and x.op != "NoOp"}
    if fixed.outputs:
        outputs = {name: outputs.get(name, name) for name in fixed.outputs}
    used = {port(x) for x in outputs.values()}
    order, stack = {}, [(name, False) for name, _ in used]
    while stack:
        name, done = stack.pop()
        if done:
            order[name] = nodes[name]
        elif name not in order:
            used.update(reads(nodes[name]))
            stack += [(name, True), *((x, False) for x, _ in reads(nodes[name]))]
    missing = {}
    for node in order.values():
        if node.op not in (*CONVERTERS, "Const", "Placeholder", "Identity", "IdentityN"):
            missing.setdefault(node.op, []).append(node.name)
    check_census(0, missing)
    block, knowledge, reader, values = Block(), Knowledge(), TensorReader(), {}
    for name, tensor in inputs.items():
        node = nodes[port(tensor)[0]]
        sizes = enumerate(fixed.shapes.get(name) or partial_shape(node.attr["shape"].shape))
        shape = [
            index.symbol(f"{name}_{a}" if a else "batch") if n is None else n for a, n in sizes
        ]
        kind = nn.TensorType.of(element_type(node.attr["dtype"].type), tuple(shape))
        arg = block.insert_arg(kind, len(block.args))
        knowledge.input_names[arg], values[node.name] = name, [Tensor(arg)]

    def plain(definition, node, name):
        value, field = definition.attribute(node, name), definition.field(name)
        readers = {"s": bytes.decode, "type": element_type, "shape": partial_shape}
        read = (readers | {"tensor": reader.read}).get(field, lambda x: x)
        if definition.attributes[name].type.startswith("list"):
            return [read(x) for x in getattr(value.list, field)]
        return read(getattr(value, field))

    def convert(node, args):
        if node.op == "Const":
            return [reader.build(node.attr["value"].tensor, node.name)]
        if node.op in ("Identity", "IdentityN"):
            return args
        converter, definition = CONVERTERS[node.op], definition_of(node.op)
        for name in definition.attributes.keys() - converter.attributes - definition.implied:
            if name not in converter.ignores and not definition.is_default(node, name):
                raise UnsupportedError(f"the attribute '{name}' is not supported")
        if converter.takes == Takes.WIDE:
            args = [x.cast(WIDER.get(x.dtype, x.dtype)) for x in args]
        types = definition.output_types(node)
        wanted = frozenset(n for n in range(len(types)) if (node.name, n) in used)
        view = [Node(node.name, node.op, knowledge, (), len(types), wanted)] * converter.takes_node
        names = converter.attributes & definition.attributes.keys()
        attributes = {name: plain(definition, node, name) for name in names}
        results = converter.function(*view, *definition.grouped(node, args), **attributes)
        results = [results] if isinstance(results, Tensor) else results
        return [x.cast(numeric_type(code)) for x, code in zip(results, types, strict=False)]

    with building(block.add_op, observe=knowledge.note):
        for node in (x for x in order.values() if x.name not in values):
            try:
                with located(provenance.location_of([node.name])):
                    values[node.name] = convert(node, [values[x][n] for x, n in reads(node)])
            except Error as error:
                error.args = (f"node '{node.name}' ({node.op}): {error}",)
                raise
    results = {name: values[port(x)[0]][port(x)[1]].value for name, x in outputs.items()}
    result = nn.Graph.around(block, list(inputs), results)
    result.remove_unused()
    return ModuleOp([result.function])
