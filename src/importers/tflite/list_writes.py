"""Finding the tensor lists in a loop's body again.

The converter spells `rows[i] = item` as `concat(rows[:i], item, rows[i + 1:])`. Taken literally,
that has sizes which change in every iteration, and each would copy the whole list.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nnopt.importers.tflite.model import ABSENT, Operator, Subgraph

LIST_WRITE = "CONCATENATION into a list"
"""Its inputs are the list, the position and the item, which has a first axis of size 1."""


def with_list_writes(body: Subgraph) -> tuple[Subgraph, set[int]]:
    """The body with such operators, and the positions of the variables that are lists."""
    writes: dict[Operator, Operator] = {}
    lists: set[int] = set()
    for position, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=False)):
        if body.outputs.count(after) == 1 and (inputs := _Matcher(body).write(before, after)):
            joined = body.makers[after]
            writes[joined] = replace(joined, op=LIST_WRITE, inputs=inputs, options={})
            lists.add(position)
    return replace(body, operators=[writes.get(x, x) for x in body.operators]), lists


@dataclass(frozen=True)
class _Matcher:
    graph: Subgraph

    def write(self, before: int, after: int) -> tuple[int, int, int] | None:
        if not (parts := self._inputs(after, "CONCATENATION", 3)):
            return None
        head, tail = (self._inputs(part, "SLICE", 3) for part in parts[::2])
        if not head or not tail or not head[0] == tail[0] == before:
            return None
        tensors = self.graph.tensors
        item, qparams = tensors[parts[1]], {tensors[n].qparams for n in (*parts, before, after)}
        is_row = item.shape[:1] == (1,) and 0 not in item.dynamic_axes
        if not is_row or len(qparams) > 1 or self.graph.makers[after].options["axis"] != 0:
            return None
        position, following = self._leading(head[2], -1), self._leading(tail[1], 0)
        if position is None or following is None:
            return None
        terms = self._inputs(following, "ADD", 2)
        is_next = any(a == position and self._is_all(b, 1) for a, b in _both_orders(terms))
        is_whole = self._is_all(head[1], 0) and self._is_all(tail[2], -1)
        return (before, position, parts[1]) if is_next and is_whole else None

    def _inputs(self, tensor: int, op: str, count: int) -> tuple[int, ...]:
        maker = self.graph.makers.get(tensor)
        if maker is None or maker.op != op or maker.options.get("activation", "NONE") != "NONE":
            return ()
        return maker.inputs if len(maker.inputs) == count and ABSENT not in maker.inputs else ()

    def _leading(self, vector: int, others: int) -> int | None:
        """The scalar that a vector begins with, if its other entries all have that value."""
        if parts := self._inputs(vector, "CONCATENATION", 2):
            if not self._is_all(parts[1], others):
                return None
            vector = parts[0]
        given = self._inputs(vector, "RESHAPE", 2) or self._inputs(vector, "EXPAND_DIMS", 2)
        return given[0] if given and self.graph.tensors[vector].shape == (1,) else None

    def _is_all(self, tensor: int, value: int) -> bool:
        info = self.graph.tensors[tensor]
        is_constant = info.stored.size > 0 or 0 in info.shape
        return is_constant and bool((info.contents() == value).all())


def _both_orders(pair: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [pair, pair[::-1]] if pair else []
