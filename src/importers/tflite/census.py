"""Looking over the operators that a model needs, to refuse all that is unsupported at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from nnopt.errors import UnsupportedError
from nnopt.importers.diagnostics import check_census, check_depth
from nnopt.importers.tflite.model import CUSTOM, Model, Subgraph
from nnopt.importers.tflite.registry import CONVERTERS


def check_operators(model: Model, entry: Subgraph, results: Iterable[int]) -> None:
    missing: dict[str, list[str]] = defaultdict(list)
    sizes: dict[Subgraph, int] = {}

    def count(graph: Subgraph, wanted: Iterable[int], depth: int) -> int:
        check_depth(depth)
        operators, _ = graph.needed_for(wanted)
        total = len(operators)
        for operator in operators:
            if operator.op not in CONVERTERS:
                missing[operator.op].append(operator.name)
            with operator.blamed():
                called = [model.subgraph(number) for number in operator.subgraphs]
            for inner in called:
                if inner not in sizes:
                    sizes[inner] = count(inner, inner.outputs, depth + 1)
                total += sizes[inner]
        return total

    size = count(entry, results, 0)
    try:
        check_census(size, missing)
    except UnsupportedError as error:
        if not any(op.startswith(f"{CUSTOM}Flex") for op in missing):
            raise
        raise UnsupportedError(
            f"{error}. Flex operators call into TensorFlow; give the SavedModel or Keras model "
            "that the file was made from, or convert it with a fixed batch size and no "
            "SELECT_TF_OPS"
        ) from None
