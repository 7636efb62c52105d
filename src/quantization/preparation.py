"""Bringing the float model into the form that the plan expects."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, HALVES
from nnopt.dialects.nn.builder import Tensor, build, constant, located, minimum, rebuild, sqrt
from nnopt.dialects.nn.known_values import constant_name, constant_value
from nnopt.dialects.stages import new_context
from nnopt.quantization.settings import Settings
from nnopt.transforms.canonicalize import CanonicalizePass
from nnopt.transforms.equalize import EqualizePass
from nnopt.transforms.fold import FoldPass
from nnopt.transforms.matching import either_order, producer
from nnopt.transforms.recognize import RecognizePass
from nnopt.transforms.rewriting import apply_rewrites, rewrite


def prepare(module: ModuleOp, settings: Settings) -> None:
    """Give each contraction its final weights, and each activation its canonical form."""
    steps = FoldPass(widen=True), CanonicalizePass(), RecognizePass(), FoldPass(widen=True)
    for step in (*steps, *[EqualizePass()] * settings.equalize):
        step.apply(new_context(), module)
    apply_rewrites(nn.Graph.of(module), [widen_table])
    if settings.integer_only:
        apply_rewrites(nn.Graph.of(module), [split_prelu, spell_out_rms_norm])


@rewrite
def widen_table(op: nn.CastOp) -> Tensor | None:
    """cast(gather(table))  ->  gather(cast(table)), so a 16-bit embedding is quantized too."""
    rows = producer(op.input, nn.GatherOp)
    table = constant_value(rows.input) if rows else None
    if rows is None or table is None or table.dtype not in HALVES or op.type.dtype != F32:
        return None
    with located(rows.location):
        return rebuild(rows, constant(table, F32, constant_name(rows.input)), rows.positions)


@rewrite
def spell_out_rms_norm(op: nn.RmsNormOp) -> Tensor:
    """The op has no integer form, but its steps have: two products, a mean and a table."""
    x = Tensor(op.input)
    return x * (1 / sqrt((x * x).reduce("mean", [-1]) + op.epsilon.data))


@rewrite
def split_prelu(op: nn.SelectOp) -> Tensor | None:
    """x * slopes if x < 0 else x  ->  relu(x) + min(x, 0) * slopes. One slope makes a table."""
    condition, if_negative, x = op.operands
    test, product = producer(condition, nn.LessOp), producer(if_negative, nn.MulOp)
    if test is None or product is None or test.lhs is not x:
        return None
    zero = constant_value(test.rhs)
    for factor, other in either_order(product) if zero is not None and not zero.any() else ():
        if factor is x and (slopes := constant_value(other)) is not None and slopes.size > 1:
            return build(nn.ReluOp, Tensor(x)) + minimum(Tensor(x), 0) * Tensor(other)
    return None
