"""Making a model check the conditions on sizes that PyTorch assumed while it traced.

ONNX has no place for them, and a graph gives wrong results outside them. A condition may come from
a file, so it is translated and never evaluated.
"""

from __future__ import annotations

import ast
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index

Shapes = Mapping[str, Sequence[Index]]

_ARITHMETIC: dict[type, Callable[[Any, Any], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_SLACKS: dict[type, Callable[[Index], Index]] = {
    ast.GtE: lambda difference: difference,
    ast.Gt: lambda difference: difference - 1,
    ast.LtE: lambda difference: -difference,
    ast.Lt: lambda difference: -difference - 1,
    ast.Eq: lambda difference: index.minimum(difference, -difference),
    ast.NotEq: lambda difference: index.maximum(difference, -difference) - 1,
}


def add_conditions(module: ModuleOp, conditions: Sequence[str]) -> None:
    graph = nn.Graph.of(module)
    shapes = {name: nn.type_of(value).shape for name, value in graph.inputs.items()}
    first = graph.block.first_op
    assert first is not None
    for condition in conditions:
        try:
            shortfall = index.minimum(_slack(ast.parse(condition, mode="eval").body, shapes), 0)
        except (SyntaxError, ValueError, LookupError, ArithmeticError, RecursionError):
            warnings.warn(f"nnopt cannot check that {condition}, as tracing assumed", stacklevel=1)
            continue
        if shortfall != 0:
            message = f"the model was exported only for inputs where {condition}"
            graph.block.insert_op_before(nn.RequireOp.of(shortfall, message), first)


def _slack(node: ast.expr, shapes: Shapes) -> Index:
    """Give a number that is negative exactly when the condition is false."""
    match node:
        case ast.Compare(left, ops, others):
            sizes = [_size(x, shapes) for x in (left, *others)]
            slacks = (_SLACKS[type(op)](sizes[n] - sizes[n + 1]) for n, op in enumerate(ops))
            return reduce(index.minimum, slacks)
        case ast.BoolOp(op, values):
            combine = index.minimum if isinstance(op, ast.And) else index.maximum
            return reduce(combine, (_slack(x, shapes) for x in values))
        case ast.UnaryOp(ast.Not(), operand):
            return -_slack(operand, shapes) - 1
    raise ValueError(node)


def _size(node: ast.expr, shapes: Shapes) -> Index:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(ast.Name(name), "size")), ast.Constant(int(n))):
            return shapes[name][n]
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand, shapes)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if 0 <= power <= 8:
            return index.product([_size(base, shapes)] * power)
        case ast.BinOp(left, op, right):
            return _ARITHMETIC[type(op)](_size(left, shapes), _size(right, shapes))
        case ast.Call(ast.Name("min" | "max" as kind), [_, *_] as args):
            combine = index.minimum if kind == "min" else index.maximum
            return reduce(combine, (_size(x, shapes) for x in args))
    raise ValueError(node)
