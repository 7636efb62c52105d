"""Loop. It takes the first of three forms that fits:

1. `nn.for` or `nn.while`, if the carried values are tensors that keep their shapes.
2. Unrolled, if the number of iterations is a constant.
3. `nn.while` on buffers with room to spare, if the carried tensors keep at least their ranks.

Failing all three, it is unrolled for each value of the inputs that decide its length.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.dialects.nn.control_builder import ShapeChangeError
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.context import VariesInLoopError
from nnopt.importers.diagnostics import LimitError
from nnopt.importers.loops import MAX_UNROLLED, Header, growing_loop, run_time_loop
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.scope import GraphAttribute
from nnopt.importers.onnx.values import Value, only_tensors


@converts("Loop", takes=Takes.ANYTHING)
def loop(
    node: OnnxNode,
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: GraphAttribute,
) -> Sequence[Value]:
    is_bare = trips is None and condition is None
    if is_bare:  # Then only the body's condition can end it, as in onnxruntime.
        condition = constant(True)
    if len(body.graph.output) < 1 + max(len(initial), node.output_count):
        raise ModelError("its graph must give a condition and each of the loop's outputs")
    header = Header(node, _scalar(trips, "trip count", "iu"), _scalar(condition, "condition", "b"))
    stacks = node.output_count > len(initial)

    def step(number: Tensor, *carried: Tensor) -> list[Tensor]:
        results = only_tensors(_iteration(body, number, carried))
        if is_bare and header.always_true(results[0]):
            raise ModelError("with no trip count and no condition, the loop would never end")
        return results

    try:
        return run_time_loop(header, only_tensors(initial), step, stacks)
    except (ShapeChangeError, VariesInLoopError):
        pass
    try:
        return _unrolled_loop(header, initial, body, stacks)
    except LimitError:
        raise
    except UnsupportedError as obstacle:
        try:
            return growing_loop(header, only_tensors(initial), step, stacks)
        except (ShapeChangeError, VariesInLoopError, UndeterminedError):
            raise obstacle from None


def _iteration(body: GraphAttribute, number: Tensor, carried: Sequence[Value]) -> list[Value]:
    """The body gets its counter and its condition as vectors if it declares them so."""
    declared = (len(x.type.tensor_type.shape.dim) for x in body.graph.input)
    scalars = (number, constant(True))
    header = (x.reshape([1]) if next(declared, 0) else x for x in scalars)
    return body(*header, *carried, iteration=number)


def _scalar(value: Value | None, role: str, kinds: str) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor) or value.dtype.kind not in kinds:
        raise ModelError(f"the {role} has the wrong type")
    return value.reshape(()).cast(BOOL if kinds == "b" else I64)


def _unrolled_loop(
    header: Header, initial: Sequence[Value], body: GraphAttribute, stacks: bool
) -> list[Value]:
    role = "number of iterations of a loop that changes a shape or a sequence"
    node, condition = header.node, header.condition
    limit = MAX_UNROLLED + 1 if header.trips is None else int(node.value(header.trips, role))
    carried, rows = list(initial), list[list[Tensor]]()

    def step() -> tuple[Value, list[Value], list[Tensor]]:
        number = constant(len(rows), I64)
        again, *results = _iteration(body, number, carried)
        return again, results[: len(initial)], only_tensors(results[len(initial) :])

    while len(rows) < limit and (condition is None or node.value(condition, role).all()):
        if len(rows) == MAX_UNROLLED:
            raise UnsupportedError(f"the {role} may be at most {MAX_UNROLLED}")
        again, carried, row = step()
        condition = None if condition is None else only_tensors([again])[0]
        rows.append(row)
    if stacks and not rows:  # The body is needed only for the types of its rows.
        return [*carried, *(builder.full([0, *x.shape], 0, x.dtype) for x in step()[2])]
    return [*carried, *(builder.stack(column) for column in zip(*rows, strict=True))]
