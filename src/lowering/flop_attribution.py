"""FLOP attribution: which ops of the source model each call of a kernel stands for.

A call lists its `nn` ops. Their arithmetic is not counted as it stands, because a pass may have
changed the algorithm. Each op of the source is charged to one of the ops that bear its node's
name: one of the same kind if there is any, and otherwise the one with the most work.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.debug_info.flop_count import (
    count_source_flops,
    edge_key,
    flops_of,
    kind_of,
    ops_in_loops,
)
from nnopt.dialects.debug_info.history import SourceOp, history_of
from nnopt.dialects.index import Index
from nnopt.dialects.nn.exactness import only_weights_products
from nnopt.dialects.nn.known_values import Constness
from nnopt.dialects.nn.winograd_guard import is_fallback
from nnopt.dialects.syntax import ShapedType

_Layer = nn.ConvOp | nn.MatmulOp | nn.PackedMatmulOp | nn.BlockMatmulOp | nn.ScaledProductOp


def numbered_ops(graph: nn.Graph) -> list[nn.TensorOp]:
    """Lists the ops so that the `"value"` in an op's record is its position."""
    return [op for op, _ in ops_in_loops(graph.block)]


class FlopAttribution:
    def __init__(self, graph: nn.Graph) -> None:
        count_source_flops(graph)
        self._graph, self._history = graph, history_of(graph.function)
        self._trips = dict(ops_in_loops(graph.block))
        self._numbers = {op: number for number, op in enumerate(self._trips)}
        self._sizes = _fixed_since(self._history.input_shapes, graph)
        self._charged = self._charge(self._history.ops or ())
        self._noted = {source.node for source in self._history.ops or ()}
        self._untold = {node: vars(layer) for node, layer in self._history.layers.items()}
        self._values: dict[int, dict[str, Any]] = {}

    def records(self, members: Sequence[nn.TensorOp]) -> list[dict[str, Any]]:
        """Describes a call's ops. One with no `"value"` is a layer computed by other ops."""
        replaced, records = [], []
        for op in members:
            sources, charged = provenance.sources(op), self._charged.get(op, [])
            stated = {name: value for name, value in op.parameters.items() if value is not False}
            record = {"op": kind_of(op), "sources": sources, **stated}
            count = flops_of(op) if self._noted.isdisjoint(sources) else 0
            if is_fallback(op):  # It repeats work that the other arm of its branch is charged with.
                count = 0
                record["op"] = "conv_fallback" if isinstance(op, nn.ConvOp) else record["op"]
                record["fallback"] = True
            if isinstance(op, nn.SoftmaxOp) and only_weights_products(op.result):
                record["attention"] = True
            replaced += self._stated_layers(sources) if isinstance(op, _Layer) else []
            for source in charged:
                operations = self._operations(source, op)
                if source.window is not None and source.kind != kind_of(op):
                    layer = {"op": source.kind, "sources": [source.node], **self._window(source)}
                    replaced.append({**layer, "replaced": True, "operations": operations})
                    continue
                count += operations
                if source.window is not None and not any(pad != 0 for pad in record["pads"]):
                    record |= self._pads_moved_out(source)
            records.append({**record, "value": self._numbers[op], "operations": count})
            self._values[self._numbers[op]] = self._describe(op, members)
        return replaced + records

    def plain(self, aliased: Sequence[nn.TensorOp]) -> dict[str, Any]:
        """`aliased` lists the ops that, like reshapes, have become views of their operands."""
        ops = list(self._graph.block.walk())
        views = [op for op in ops if isinstance(op, nn.ReshapeOp)]
        return {
            "values": self._values,
            "views": provenance.sources(*views, *aliased),
            "empty": provenance.sources(*(op for op in self._trips if op.type.size == 0)),
            "control": provenance.sources(
                *(op for op in ops if isinstance(op, nn.ControlOp | nn.BindOp | nn.Check))
            ),
        }

    def _stated_layers(self, nodes: Sequence[str]) -> list[dict[str, Any]]:
        """Lists, once each, the layers that the importer decomposed into other ops."""
        layers = {x: self._with_sizes(self._untold.pop(x)) for x in nodes if x in self._untold}
        marks = {"replaced": True, "operations": 0}
        return [{**layer, "sources": [node], **marks} for node, layer in layers.items()]

    def _charge(self, sources: Sequence[SourceOp]) -> dict[nn.TensorOp, list[SourceOp]]:
        named: dict[Hashable, list[nn.TensorOp]] = defaultdict(list)
        for op in self._trips:
            if isinstance(op, nn.ReshapeOp) and not isinstance(op.parent_op(), nn.FusedOp):
                continue  # It becomes a view, and no call.
            for node in () if is_fallback(op) else provenance.sources(op):
                named[node].append(op)
                named[node, kind_of(op)].append(op)

        @cache
        def busiest(node: str) -> nn.TensorOp:
            layers = [op for op in named[node] if isinstance(op, _Layer)]
            return max(layers or named[node], key=lambda op: index.size_hint(flops_of(op)))

        charged: dict[nn.TensorOp, list[SourceOp]] = defaultdict(list)
        turns: Counter[Hashable] = Counter()
        constants = Constness()
        for source in sources:
            alike = named.get(key := (source.node, source.kind), [])
            if source.is_constant:  # If it was folded, an op that has its name does other work.
                alike = [op for op in alike if op.result in constants]
            if alike:
                charged[alike[turns[key] % len(alike)]].append(source)
                turns[key] += 1
            elif source.node in named and not source.is_constant and source.operations != 0:
                charged[busiest(source.node)].append(source)
        return charged

    def _operations(self, source: SourceOp, op: nn.TensorOp) -> Index:
        """An op that was moved out of a loop does the work of all the iterations."""
        left_behind = source.trips[len(self._trips[op]) :]
        return self._bound(source.operations * index.product(left_behind))

    def _bound(self, size: Index) -> Index:
        return index.bind_symbols(size, self._sizes) if self._sizes else size

    def _window(self, source: SourceOp) -> dict[str, Any]:
        window = {key: x for key, x in (source.window or {}).items() if not isinstance(x, bool)}
        return self._with_sizes(window)

    def _with_sizes(self, window: Mapping[str, Any]) -> dict[str, Any]:
        return {**window, "pads": tuple(map(self._bound, window["pads"]))}

    def _pads_moved_out(self, source: SourceOp) -> dict[str, Any]:
        pads = self._window(source)["pads"]
        return {"pads": pads, "padded_earlier": True} if any(pad != 0 for pad in pads) else {}

    def _describe(self, op: nn.TensorOp, members: Sequence[nn.TensorOp]) -> dict[str, Any]:
        operands = [self._operand(value, members) for value in op.operands]
        encoding = {"encoding": op.encoding()} if isinstance(op, nn.QuantizedOp) else {}
        return {**plain_type(op.type), "operands": operands, **encoding}

    def _operand(self, value: SSAValue, members: Sequence[nn.TensorOp]) -> dict[str, Any]:
        plain, nearest = plain_type(nn.type_of(value)), _last_op(value)
        maker = nearest
        while isinstance(maker, nn.ReshapeOp) and maker not in members:
            maker = _last_op(maker.input)
        if isinstance(maker, nn.ConstantOp):
            return plain | {"constant": maker.value.data.name}
        if not isinstance(maker, nn.TensorOp) or not isinstance(nearest, nn.TensorOp):
            return plain
        plain["value"] = self._numbers[maker]
        if maker not in members and self._history.obstacles is not None:
            obstacle = self._history.obstacles.get(edge_key(nearest, members[-1]))
            plain["obstacle"] = obstacle or "a pass after fuse made it"
            plain["through_view"] = nearest is not maker
        return plain


def plain_type(tensor: ShapedType) -> dict[str, Any]:
    return {"dtype": tensor.dtype.name, "shape": tensor.shape}


def _last_op(value: SSAValue) -> Operation | None:
    return nn.last_member(value.owner) if isinstance(value.owner, Operation) else None


def _fixed_since(shapes: Mapping[str, Sequence[Index]], graph: nn.Graph) -> dict[str, int]:
    """Maps each symbol of the inputs' earlier `shapes` to the size that has replaced it."""
    sizes = {}
    for name, value in graph.inputs.items():
        for then, now in zip(shapes.get(name, ()), nn.type_of(value).shape, strict=False):
            if isinstance(now, int) and (symbol := index.as_atom(then)) is not None:
                sizes[symbol.name] = now
    return sizes
