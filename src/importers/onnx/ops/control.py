"""If, Loop and Scan.

They become `nn.if`, `nn.for` and `nn.while`. Where that cannot be, because a value changes its
shape or is a sequence, the branch is picked, or the loop unrolled, while importing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant, maximum
from nnopt.dialects.nn.control_builder import (
    ShapeChangeError,
    as_size,
    choose,
    repeat,
    repeat_while,
)
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.onnx.registry import Node, Takes, converts
from nnopt.importers.onnx.scope import Subgraph
from nnopt.importers.onnx.values import Value, VariesInLoopError

MAX_UNROLLED = 4096


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise ShapeChangeError("a sequence or an optional cannot pass through a loop or a branch")
    return tensors


@converts("If", takes=Takes.NARROW)
def branch(
    node: Node, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Value]:
    condition = condition.reshape(())
    if (known := node.peek(condition)) is None:
        try:
            return _run_time_branch(condition, then_branch, else_branch)
        except UndeterminedError:
            raise
        except ModelError as obstacle:
            # A branch may make no sense for the inputs with which it is never taken.
            try:
                known = node.value(condition, "condition")
            except UndeterminedError:
                raise
            except UnsupportedError:
                raise obstacle from None
    return then_branch() if known else else_branch()


def _run_time_branch(condition: Tensor, *arms: Subgraph) -> list[Tensor]:
    traced: list[list[Tensor]] = []

    def through(finish: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
        def run(arm: Subgraph) -> list[Tensor]:
            traced.append(_tensors(arm()))
            return finish(traced[-1])

        return choose(condition, lambda: run(arms[0]), lambda: run(arms[1]))

    try:
        return through(list)
    except ShapeChangeError:
        if len(traced) < 2 or len({tuple((x.dtype, x.rank) for x in arm) for arm in traced}) > 1:
            raise
    # The sizes differ. A first branch, of which little is left once unused ops go, finds them.
    pairs = list(zip(*traced, strict=True))
    found = through(lambda results: [builder.size_value(n) for x in results for n in x.shape])
    sizes = iter(found)

    def common(a: Index, b: Index) -> Index:
        size = next(sizes)
        return a if a == b else as_size(size, "size")

    shapes = [tuple(map(common, a.shape, b.shape)) for a, b in pairs]
    return through(lambda results: list(map(Tensor.reshape, results, shapes)))


class _MayStopEarlyError(Exception):
    pass


@converts("Loop", takes=Takes.ANYTHING)
def loop(
    node: Node,
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: Subgraph,
) -> Sequence[Value]:
    if trips is None and condition is None:
        raise ModelError("with no trip count and no condition, the loop would never end")
    if not all(x is None or isinstance(x, Tensor) for x in (trips, condition)):
        raise ModelError("the trip count and the condition must be tensors")
    if len(body.graph.output) < 1 + len(initial):
        raise ModelError("its graph must give a condition and each of the carried values")
    trips = None if trips is None else trips.reshape(())
    condition = None if condition is None else condition.reshape(())
    try:
        return _run_time_loop(node, trips, condition, _tensors(initial), body)
    except (ShapeChangeError, VariesInLoopError):
        return _unrolled_loop(node, trips, condition, initial, body)


def _run_time_loop(
    node: Node,
    trips: Tensor | None,
    condition: Tensor | None,
    initial: list[Tensor],
    body: Subgraph,
) -> list[Tensor]:
    def step(number: Tensor, *carried: Tensor) -> list[Tensor]:
        return _tensors(body(number, constant(True), *carried, iteration=number))

    def always_true(flag: Tensor) -> bool:
        return (known := node.peek(flag)) is not None and bool(known.all())

    def counted_step(number: Tensor, *carried: Tensor) -> list[Tensor]:
        again, *results = step(number, *carried)
        if condition is not None and not always_true(again):
            raise _MayStopEarlyError
        return results

    if trips is not None and (condition is None or always_true(condition)):
        try:
            return repeat(node.sizes(maximum(trips, 0), "trip count")[0], initial, counted_step)
        except _MayStopEarlyError:
            pass

    def goes_on(flag: Tensor, number: Tensor) -> Tensor:
        return flag.reshape(()) if trips is None else flag.reshape(()) & (number < trips)

    def while_step(_: Tensor, number: Tensor, *carried: Tensor) -> list[Tensor]:
        again, *results = step(number, *carried)
        return [goes_on(again, number + 1), number + 1, *results[: len(initial)]]

    assert condition is not None
    zero = constant(0, I64)
    _, count, *final = repeat_while([goes_on(condition, zero), zero, *initial], while_step)
    if len(node.outputs) <= len(initial):
        return final
    # Stacked results need their length first, so the loop runs again now that it is known.
    again = repeat(as_size(count, "trips"), initial, lambda *args: step(*args)[1:])
    return final + again[len(initial) :]


def _unrolled_loop(
    node: Node,
    trips: Tensor | None,
    condition: Tensor | None,
    initial: Sequence[Value],
    body: Subgraph,
) -> list[Value]:
    role = "number of iterations of a loop that changes a shape or a sequence"
    limit = MAX_UNROLLED + 1 if trips is None else int(node.value(trips, role))
    carried, rows = list(initial), list[list[Tensor]]()
    while len(rows) < limit and (condition is None or node.value(condition, role).all()):
        if len(rows) == MAX_UNROLLED:
            raise UnsupportedError(f"the {role} may be at most {MAX_UNROLLED}")
        number = constant(len(rows), I64)
        again, *results = body(number, constant(True), *carried, iteration=number)
        condition = None if condition is None else _tensors([again])[0]
        carried = results[: len(initial)]
        rows.append(_tensors(results[len(initial) :]))
    return [*carried, *(builder.stack(column) for column in zip(*rows, strict=True))]


@converts("Scan", since=9, takes=Takes.NARROW)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs cannot be {num_scan_inputs} with {len(inputs)} inputs")
    initial = inputs[:-num_scan_inputs]
    scanned = [
        _directed(x.move_axis(_setting(scan_input_axes, n), 0), _setting(scan_input_directions, n))
        for n, x in enumerate(inputs[-num_scan_inputs:])
    ]
    count = scanned[0].shape[0]
    scanned = [x.reshape([count, *x.shape[1:]]) for x in scanned]  # Their lengths must agree.

    def step(number: Tensor, *carried: Tensor) -> list[Tensor]:
        return _tensors(body(*carried, *(x.take(number) for x in scanned), iteration=number))

    results = repeat(count, initial, step)
    return results[: len(initial)] + [
        _directed(stack, _setting(scan_output_directions, n)).move_axis(
            0, _setting(scan_output_axes, n)
        )
        for n, stack in enumerate(results[len(initial) :])
    ]


@converts("Scan", takes=Takes.NARROW)
def scan_with_batch_axis(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    if lengths is not None or not inputs:
        raise UnsupportedError("sequence lengths are not supported; export with opset 9 or later")

    def one_example(number: Tensor) -> list[Tensor]:
        examples = (x.take(number) for x in inputs)
        return scan(
            *examples, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )

    return repeat(inputs[0].shape[inputs[0].axis(0)], [], one_example)


def _setting(values: Sequence[int], position: int) -> int:
    return values[position] if position < len(values) else 0


def _directed(x: Tensor, backwards: int) -> Tensor:
    return x.flip(0) if backwards else x
