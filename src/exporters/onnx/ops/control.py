"""Branches, loops, checks, and sizes that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import GraphProto
from xdsl.ir import Block, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BOOL, I64
from nnopt.exporters.onnx.writer import GraphWriter, exports

Typed = tuple[str, nn.TensorType]


def _arguments(values: Sequence[SSAValue], g: GraphWriter) -> list[Typed]:
    g.shared.values.update({value: g.fresh(value.name_hint or "carried") for value in values})
    return [(g[value], nn.type_of(value)) for value in values]


def _results(block: Block, g: GraphWriter) -> list[Typed]:
    return list(zip(g.write(block), map(nn.type_of, nn.yielded(block)), strict=True))


@exports(nn.BindOp)
def bind(op: nn.BindOp, g: GraphWriter) -> list[str]:
    g.bind(op.symbol, g[op.value])
    return []


@exports(nn.AssertOp)
def assert_(op: nn.AssertOp, g: GraphWriter) -> list[str]:
    return _fail_if(g.node("Not", g[op.condition]), g)


@exports(nn.RequireOp)
def require(op: nn.RequireOp, g: GraphWriter) -> list[str]:
    return _fail_if(g.cast(g.size(op.zero.data), I64, BOOL), g)


def _fail_if(condition: str, g: GraphWriter) -> list[str]:
    """ONNX has no assertion, but a position out of range is an error."""
    g.checks.append(g.node("Gather", g.constant([0], I64), g.cast(condition, BOOL, I64)))
    return []


def _checks_inside(op: nn.ControlOp, inner: GraphWriter) -> list[Typed]:
    """A region gives its checks as one more output."""
    return [(inner.all_checks(), nn.COUNTER)] if nn.has_checks(op) else []


def _control_node(
    op: nn.ControlOp, g: GraphWriter, kind: str, *inputs: str, **graphs: GraphProto
) -> list[str]:
    count = len(nn.symbols_bound(op)) + len(op.results)
    results = g.node_with(count + nn.has_checks(op), kind, *inputs, **graphs)
    g.checks += [g.node("ReduceSum", x, keepdims=0) for x in results[count:]]
    return results[:count]


@exports(nn.IfOp)
def if_(op: nn.IfOp, g: GraphWriter) -> list[str]:
    def branch(name: str, block: Block) -> GraphProto:
        inner = g.inner()
        return inner.subgraph(name, [], _results(block, inner) + _checks_inside(op, inner))

    if not op.results and not nn.has_checks(op):
        return []
    then, otherwise = branch("then", op.if_true.block), branch("else", op.if_false.block)
    return _control_node(op, g, "If", g[op.condition], then_branch=then, else_branch=otherwise)


def _loop(op: nn.LoopOp, g: GraphWriter, count: str, condition: str) -> list[str]:
    """The carried sizes travel as scalars, ahead of the carried tensors."""
    inner, sizes = g.inner(), op.carried_sizes
    is_counted = isinstance(op, nn.ForOp)
    args = _arguments(op.body.block.args, inner)
    counter = args.pop(0) if is_counted else (g.fresh("iteration"), nn.COUNTER)
    going, scalars = (g.fresh("going"), nn.FLAG), [(g.fresh("size"), nn.COUNTER) for _ in sizes]
    for size, (name, _) in zip(sizes, scalars, strict=True):
        inner.bind(size.symbol, name)
    values = _results(op.body.block, inner)
    following = [(inner.size(size.following), nn.COUNTER) for size in sizes]
    outputs = [going if is_counted else values[0], *following, *values, *_checks_inside(op, inner)]
    body = inner.subgraph("body", [counter, going, *scalars, *args], outputs)
    initial = [*(g.size(size.initial) for size in sizes), *(g[value] for value in op.initial)]
    results = _control_node(op, g, "Loop", count, condition, *initial, body=body)
    for size in sizes:
        g.bind(size.symbol, results.pop(0))
    return results


@exports(nn.ForOp)
def for_(op: nn.ForOp, g: GraphWriter) -> list[str]:
    if not op.results and not op.carried_sizes and not nn.has_checks(op):
        return []
    results = _loop(op, g, g.size(op.count.data), g.constant(True))
    if not index.at_most(1, op.count.data):  # With no iterations, a runtime cannot know a row.
        for position in range(len(op.initial), len(results)):
            results[position] = g.reshape(results[position], nn.type_of(op.results[position]).shape)
    return results


@exports(nn.WhileOp)
def while_(op: nn.WhileOp, g: GraphWriter) -> list[str]:
    return _loop(op, g, "", g[op.initial[0]])
