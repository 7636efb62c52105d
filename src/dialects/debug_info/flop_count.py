"""Counts a graph's FLOPs, and notes its ops before the passes change them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import formula, index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.debug_info.history import SourceNode, SourceOp, amend_history, history_of
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.known_values import Constness
from nnopt.dialects.nn.tracing import trace
from nnopt.dialects.operation import walk
from nnopt.support.memo import Memo

_CONVERSIONS = ("cast", "bitcast")

_counts = Memo[Index]()


def kind_of(op: Operation) -> str:
    return op.name.removeprefix("nn.")


def edge_key(producer: nn.TensorOp, reader: nn.TensorOp) -> Hashable:
    """Names a pair of ops in a way that holds in a clone of their module."""
    return tuple((op.name, op.type, provenance.sources(op)[-1:]) for op in (producer, reader))


def flops_of(op: nn.TensorOp) -> Index:
    """Count one for each primitive of an op's formula as it stands: two for a multiply-add."""
    # A layer's bias is what its first multiply-add adds to, so it costs nothing more.
    if isinstance(op, nn.ConvOp):
        return 2 * op.type.size * index.product(nn.type_of(op.weights).shape[1:])
    if isinstance(op, nn.MatmulOp | nn.PackedMatmulOp):
        return 2 * op.type.size * nn.type_of(op.input).shape[-1]
    if isinstance(op, nn.BlockMatmulOp):
        return 2 * op.type.size * index.product(nn.type_of(op.input).shape[-2:])
    if isinstance(op, nn.ScaledMatmulOp):
        return 4 * op.type.size * nn.type_of(op.weights).shape[-3]
    if isinstance(op, nn.CrossedMatmulOp):
        return 2 * op.type.size * (nn.type_of(op.input).shape[-1] - 4)
    if isinstance(op, nn.ScaledConvOp):
        return 2 * index.product(op.type.shape[:-1]) * nn.type_of(op.weights).size
    if isinstance(op, nn.ReshapeOp | nn.TransposeOp | nn.ConcatOp | nn.SizesOp | nn.ConstantOp):
        return 0
    return _counts.recall(op.signature, lambda: _count_primitives(op))


def _count_primitives(op: nn.TensorOp) -> Index:
    total: Index = 0
    for write in trace([op]):
        nodes, extents = list(formula.nodes(*write.roots)), dict(write.axes)
        for node in nodes:
            extents |= node.axes if isinstance(node, formula.Binder) else {}
        for node in nodes:
            if isinstance(node, formula.Reduce):
                total += index.product(extents[name] for name in node.variables.union(node.axes))
            elif isinstance(node, formula.Apply) and node.function not in _CONVERSIONS:
                total += index.product(extents[name] for name in node.variables)
    return total


def ops_in_loops(block: Block, trips: Shape = ()) -> Iterator[tuple[nn.TensorOp, Shape]]:
    """The ops other than constants, in order, each with the counts of the loops around it."""
    for op in block.ops:
        if isinstance(op, nn.TensorOp) and not isinstance(op, nn.ConstantOp):
            yield op, trips
        for inner in (inner for region in op.regions for inner in region.blocks):
            inside = (*trips, op.count.data) if isinstance(op, nn.ForOp) else trips
            yield from ops_in_loops(inner, inside)


def count_source_flops(graph: nn.Graph) -> None:
    """Note the graph's ops in its history, unless an earlier pass has."""
    history = history_of(graph.function)
    if history.ops is not None:
        return
    constants, noted = Constness(), []
    for op, trips in ops_in_loops(graph.block):
        window = op.parameters if isinstance(op, nn.WindowOp) else None
        for node in provenance.sources(op)[:1]:
            is_constant = op.result in constants
            noted.append(SourceOp(node, kind_of(op), flops_of(op), trips, is_constant, window))
    inputs = graph.inputs.items()
    shapes = {name: x.type.shape for name, x in inputs if isinstance(x.type, nn.TensorType)}
    amend_history(graph.function, ops=tuple(noted), input_shapes=shapes)
    if not history.nodes:
        makers = {name: _makers(value) for name, value in graph.outputs.items()}
        outputs = {name: nodes[0] for name, nodes in makers.items() if nodes}
        amend_history(graph.function, nodes=_nodes_named_in(graph, constants), outputs=outputs)


@contextmanager
def noting_removals(module: ModuleOp, remover: str) -> Iterator[None]:
    """Around a pass: put down to it the source nodes that it leaves without an op."""
    count_source_flops(nn.Graph.of(module))
    before = provenance.sources(*walk(module))
    yield
    provenance.flatten(ops := list(walk(module)))
    removed = dict.fromkeys(set(before).difference(provenance.sources(*ops)), remover)
    amend_history(module, removed_by={**history_of(module).removed_by, **removed})


def _makers(value: SSAValue) -> tuple[str, ...]:
    """The last node behind a value, looking through ops that stand for none."""
    op = value.owner
    while isinstance(op, Operation):
        op = nn.last_member(op)
        if (names := provenance.sources(op)) or not op.operands:
            return names[-1:]
        op = op.operands[0].owner
    return ()


def _nodes_named_in(graph: nn.Graph, constants: Constness) -> tuple[SourceNode, ...]:
    """The source nodes of a module that no importer made, as far as its locations tell."""
    nodes: dict[str, SourceNode] = {}
    places: dict[str, int] = {}
    for op in graph.walk():
        if not (names := provenance.sources(op)):
            continue
        reads = tuple(name for operand in op.operands for name in _makers(operand))
        is_constant = bool(op.results) and op.results[0] in constants
        for name in names:
            place = places.setdefault(name, len(places))
            node = nodes.get(name) or SourceNode(name, kind_of(op), (), "constant")
            # Nodes that share several ops would otherwise seem to read one another.
            inputs = (x for x in dict.fromkeys(node.reads + reads) if places.get(x, place) < place)
            kind = kind_of(op) if isinstance(op, nn.WindowOp | nn.MatmulOp) else node.op
            nodes[name] = SourceNode(
                name, kind, tuple(inputs), node.role if is_constant else "work"
            )
            reads = (name,)
    return tuple(nodes.values())
