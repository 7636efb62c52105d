"""Branches, loops and calls."""

from __future__ import annotations

from dataclasses import replace

from nnopt.dialects.nn.builder import Tensor
from nnopt.importers.tensorflow.lists import TensorList
from nnopt.importers.tensorflow.ops.control import branch
from nnopt.importers.tensorflow.ops.lists import set_item
from nnopt.importers.tensorflow.ops.loops import while_loop
from nnopt.importers.tensorflow.values import Value
from nnopt.importers.tflite.list_writes import LIST_WRITE, with_list_writes
from nnopt.importers.tflite.registry import Node, Sees, converts
from nnopt.importers.tflite.scope import stacked


@converts("IF", sees=Sees.CODES)
def choice(
    node: Node, condition: Tensor, *args: Tensor, then_subgraph: int, else_subgraph: int
) -> list[Value]:
    return branch(
        node,
        condition.reshape(()),
        list(args),
        then_branch=node.scope.function(then_subgraph, "then"),
        else_branch=node.scope.function(else_subgraph, "else"),
    )


@converts("WHILE", sees=Sees.CODES)
def loop(node: Node, *args: Tensor, cond_subgraph: int, body_subgraph: int) -> list[Value]:
    cond = replace(node.scope.function(cond_subgraph, "cond"), is_condition=True)
    body = node.scope.function(body_subgraph, "body")
    graph, lists = with_list_writes(body.graph)
    initial = [TensorList.of(x) if n in lists else x for n, x in enumerate(args)]
    final = while_loop(node, list(initial), cond=cond, body=replace(body, graph=graph))
    return [stacked(x) if n in node.used_outputs else x for n, x in enumerate(final)]


@converts(LIST_WRITE, sees=Sees.VALUES)
def write(node: Node, rows: Value, position: Value, item: Value) -> Value:
    return set_item(node, rows, position, stacked(item).squeeze([0]))


@converts("STABLEHLO_COMPOSITE", sees=Sees.CODES)
def composite(node: Node, *args: Tensor, decomposition_subgraph: int) -> list[Value]:
    return node.scope.function(decomposition_subgraph, "parts")(args, node.used_outputs)
