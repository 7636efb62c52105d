"""Branches, loops and calls."""

from __future__ import annotations

from nnopt.dialects.nn.builder import Tensor
from nnopt.importers.nodes import Takes
from nnopt.importers.tensorflow.lists import TensorList
from nnopt.importers.tensorflow.ops.control import branch
from nnopt.importers.tensorflow.ops.lists import set_item
from nnopt.importers.tensorflow.ops.loops import while_loop
from nnopt.importers.tensorflow.values import Value, stacked
from nnopt.importers.tflite.list_writes import LIST_WRITE, with_list_writes
from nnopt.importers.tflite.registry import TFLiteNode, converts


@converts("IF", takes=Takes.NARROW)
def choice(
    node: TFLiteNode, condition: Tensor, *args: Tensor, then_subgraph: int, else_subgraph: int
) -> list[Value]:
    return branch(
        node,
        condition.reshape(()),
        list(args),
        then_branch=node.function(node.model.subgraph(then_subgraph), "then"),
        else_branch=node.function(node.model.subgraph(else_subgraph), "else"),
    )


@converts("WHILE", takes=Takes.NARROW)
def loop(node: TFLiteNode, *args: Tensor, cond_subgraph: int, body_subgraph: int) -> list[Value]:
    cond = node.function(node.model.subgraph(cond_subgraph), "cond")
    body, lists = with_list_writes(node.model.subgraph(body_subgraph))
    initial = [TensorList.of(x) if n in lists else x for n, x in enumerate(args)]
    final = while_loop(node, list(initial), cond=cond, body=node.function(body, "body"))
    return [stacked(x) if n in node.used_outputs else x for n, x in enumerate(final)]


@converts(LIST_WRITE, takes=Takes.ANYTHING)
def write(node: TFLiteNode, rows: Value, position: Value, item: Value) -> Value:
    return set_item(node, rows, position, stacked(item).squeeze([0]))


@converts("STABLEHLO_COMPOSITE", takes=Takes.NARROW)
def composite(node: TFLiteNode, *args: Tensor, decomposition_subgraph: int) -> list[Value]:
    return node.function(node.model.subgraph(decomposition_subgraph), "parts")(
        args, node.used_outputs
    )
