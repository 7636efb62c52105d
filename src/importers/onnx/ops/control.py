"""If and Scan, which become `nn.if` and `nn.for`.

Where the branches differ in rank, one of them is picked while importing.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects.dtypes import BOOL
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import (
    repeat,
)
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.branches import branch_with_lists, decide
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.scope import GraphAttribute
from nnopt.importers.onnx.values import Value, only_tensors


@converts("If", takes=Takes.NARROW)
def branch(
    node: OnnxNode, condition: Tensor, *, then_branch: GraphAttribute, else_branch: GraphAttribute
) -> Sequence[Value]:
    if len(then_branch.graph.output) != len(else_branch.graph.output):
        raise ModelError("its branches must give the same number of outputs")
    if condition.dtype != BOOL:
        raise ModelError("the condition must be a boolean")
    condition = condition.reshape(())

    def at_run_time() -> Sequence[Value]:
        return branch_with_lists(node, condition, then_branch, else_branch)

    return decide(node, condition, lambda holds: (else_branch, then_branch)[holds](), at_run_time)


@converts("Scan", since=9, takes=Takes.NARROW)
def scan(
    *inputs: Tensor,
    body: GraphAttribute,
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
    body: GraphAttribute,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    if not inputs:
        raise ModelError("it has nothing to scan")
    if lengths is not None:
        raise UnsupportedError("sequence lengths are not supported; write it as a Loop")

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
