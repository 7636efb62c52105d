"""Loop, as `nn.for` or `nn.while`, also if it grows tensors or sequences.

If that fails, its first iteration is peeled off. It is unrolled only if a rank keeps changing, or
if its body needs a constant that varies with the iteration. The model is then compiled for each
value of the inputs that decide the loop's length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.dialects.nn.control_builder import ShapeChangeError
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.context import VariesInLoopError
from nnopt.importers.diagnostics import LimitError
from nnopt.importers.loops import MAX_UNROLLED, Header, rolled_or_unrolled, run_time_loop
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.scope import GraphAttribute
from nnopt.importers.onnx.values import Value, only_tensors

_Step = Callable[..., tuple[Tensor, list[Value], list[Tensor]]]


@converts("Loop", takes=Takes.ANYTHING)
def loop(
    node: OnnxNode,
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: GraphAttribute,
) -> Sequence[Value]:
    is_bare = trips is None and condition is None
    if condition is None:  # As in onnxruntime, the body can still end it. ONNX Script needs that.
        condition = constant(True)
    if len(body.graph.output) < 1 + max(len(initial), node.output_count):
        raise ModelError("its graph must give a condition and each of the loop's outputs")
    header = Header(node, _scalar(trips, "trip count", "iu"), _scalar(condition, "condition", "b"))
    stacks = node.output_count > len(initial)

    def step(number: Tensor, *carried: Value) -> tuple[Tensor, list[Value], list[Tensor]]:
        again, values, rows = _iteration(body, number, carried)
        if is_bare and header.always_true(again):
            raise ModelError("with no trip count and no condition, the loop would never end")
        return again, values, rows if stacks else []

    def rolled() -> Sequence[Value]:
        try:
            return run_time_loop(header, initial, step, grows=True)
        except (UnsupportedError, LimitError):
            raise
        except ModelError:
            if (runs := _has_an_iteration(header)) is None:
                raise
        if runs:
            return _peeled_loop(header, initial, step)
        return _unrolled_loop(replace(header, trips=constant(0, I64)), initial, body, stacks)

    if node.context.unrolls:  # A loop that keeps its shapes stays rolled even then.
        with suppress(ShapeChangeError, VariesInLoopError):
            return run_time_loop(header, initial, step, grows=False)
    return rolled_or_unrolled(
        node.context, rolled, lambda: _unrolled_loop(header, initial, body, stacks)
    )


def _has_an_iteration(header: Header) -> bool | None:
    """Tell whether the loop runs at all. If that is unknown, it is assumed, except in a loop."""
    node, runs = header.node, header.goes_on(header.condition or constant(True), constant(0, I64))
    if (known := node.peek(runs)) is not None:
        return bool(known)
    return (
        None
        if node.iterations
        else node.assume_true(runs, "the loop has an iteration", True, is_guess=True)
    )


def _peeled_loop(header: Header, initial: Sequence[Value], step: _Step) -> list[Value]:
    """Convert the first iteration apart, as it often replaces a placeholder with a real value."""
    again, values, rows = step(constant(0, I64), *initial)
    rest = Header(header.node, header.trips and header.trips - 1, again.reshape(()))
    results = run_time_loop(rest, values, lambda n, *args: step(n + 1, *args), grows=True)
    stacks = zip(rows, only_tensors(results[len(values) :]), strict=True)
    return [*results[: len(values)], *(builder.concat([x.unsqueeze([0]), y], 0) for x, y in stacks)]


def _iteration(
    body: GraphAttribute, number: Tensor, carried: Sequence[Value]
) -> tuple[Tensor, list[Value], list[Tensor]]:
    """Give the condition, the next carried values and the rows to stack.

    The body gets its counter and its condition as vectors if it declares them so.
    """
    declared = (len(x.type.tensor_type.shape.dim) for x in body.graph.input)
    scalars = (number, constant(True))
    header = (x.reshape([1]) if next(declared, 0) else x for x in scalars)
    again, *results = body(*header, *carried, iteration=number)
    condition, *rows = only_tensors([again, *results[len(carried) :]])
    return condition, results[: len(carried)], rows


def _scalar(value: Value | None, role: str, kinds: str) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor) or value.dtype.kind not in kinds:
        raise ModelError(f"the {role} has the wrong type")
    return value.reshape(()).cast(BOOL if kinds == "b" else I64)


def _unrolled_loop(
    header: Header, initial: Sequence[Value], body: GraphAttribute, stacks: bool
) -> list[Value]:
    role = "number of iterations of a loop that must be unrolled"
    node, condition = header.node, header.condition
    limit = MAX_UNROLLED + 1 if header.trips is None else int(node.value(header.trips, role))
    carried, rows = list(initial), list[list[Tensor]]()

    def step() -> tuple[Tensor, list[Value], list[Tensor]]:
        number = constant(len(rows), I64)
        return _iteration(body, number, carried)

    while len(rows) < limit and (condition is None or node.value(condition, role).all()):
        if len(rows) == MAX_UNROLLED:
            raise UnsupportedError(f"the {role} may be at most {MAX_UNROLLED}")
        condition, carried, row = step()
        rows.append(row)
    if stacks and not rows:  # The body is needed only for the types of its rows.
        return [*carried, *(builder.full([0, *x.shape], 0, x.dtype) for x in step()[2])]
    return [*carried, *(builder.stack(column) for column in zip(*rows, strict=True))]
