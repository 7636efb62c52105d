"""If and Scan, which become `nn.if` and `nn.for`.

Where the branches differ in rank, or give sequences, one of them is picked while importing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnopt.dialects.dtypes import BOOL
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import (
    ShapeChangeError,
    as_size,
    choose,
    repeat,
)
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.onnx.registry import Node, Takes, converts
from nnopt.importers.onnx.scope import Subgraph
from nnopt.importers.onnx.values import Value, only_tensors
from nnopt.importers.refusals import LimitError


@converts("If", takes=Takes.NARROW)
def branch(
    node: Node, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Value]:
    if len(then_branch.graph.output) != len(else_branch.graph.output):
        raise ModelError("its branches must give the same number of outputs")
    if condition.dtype != BOOL:
        raise ModelError("the condition must be a boolean")
    condition = condition.reshape(())
    if (known := node.peek(condition)) is None:
        try:
            return _run_time_branch(condition, then_branch, else_branch)
        except (UndeterminedError, LimitError):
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
            traced.append(only_tensors(arm()))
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
    if len(body.graph.output) < len(initial):
        raise ModelError("its graph must give each of the carried values")
    scanned = [
        _directed(x.move_axis(_setting(scan_input_axes, n), 0), _setting(scan_input_directions, n))
        for n, x in enumerate(inputs[-num_scan_inputs:])
    ]
    count = scanned[0].shape[0]
    scanned = [x.reshape([count, *x.shape[1:]]) for x in scanned]  # Their lengths must agree.

    def step(number: Tensor, *carried: Tensor) -> list[Tensor]:
        return only_tensors(body(*carried, *(x.take(number) for x in scanned), iteration=number))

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
