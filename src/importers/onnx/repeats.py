"""Converting repeated arithmetic on shapes once.

An exporter spells out each shape anew in every block of a model, and such nodes are often most of
a graph. Equal ones give the same few numbers, so they share the first one's ops.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from onnx import NodeProto

from nnopt.dialects import nn
from nnopt.dialects.blob import INLINE_LIMIT
from nnopt.dialects.nn.builder import Tensor
from nnopt.importers.onnx.values import Value

_ARITHMETIC = frozenset(
    (
        *("Constant", "ConstantOfShape", "Shape", "Cast", "Add", "Sub", "Mul", "Div", "Equal"),
        *("Where", "Gather", "Slice", "Concat", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
    )
)


class Repeats:
    """Remembers the small results of one graph's nodes that need only constants and sizes."""

    def __init__(self, values: Mapping[str, Value | None]) -> None:
        self._values = values
        self._results: dict[Hashable, Tensor] = {}
        self._kept: set[Tensor] = set()

    def key(self, node: NodeProto) -> Hashable | None:
        """Return what decides a node's result, or None if it is not such a node."""
        if (op := node.op_type) not in _ARITHMETIC or node.domain or len(node.output) != 1:
            return None
        operands: list[Hashable] = []
        for x in map(self._values.get, node.input[:]):
            if type(x) is not Tensor or not (op == "Shape" or self._is_known(x)):
                return None
            operands.append(x.shape if op == "Shape" else x.value)
        return op, node.overload, *operands, *[x.SerializeToString() for x in node.attribute[:]]

    def find(self, key: Hashable | None) -> Tensor | None:
        return self._results.get(key)

    def keep(self, key: Hashable | None, results: Sequence[Value | None]) -> None:
        x = results[0] if key is not None and results else None
        if type(x) is Tensor and isinstance(size := x.size, int) and size <= INLINE_LIMIT:
            self._results[key] = x
            self._kept.add(x)

    def _is_known(self, x: Tensor) -> bool:
        return x in self._kept or ((blob := nn.constant_blob(x.value)) is not None and blob.inline)
