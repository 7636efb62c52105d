"""Choosing which ops run in integer arithmetic.

Contractions do, since they hold the time and the weights. Another op does if its operands can be
quantized, and a contraction or an output wants its result quantized. So all the ops between two
convolutions do, while a transformer's residual stream stays in float.

A dynamic layer finds its scales at run time. It takes and gives floats, so to its neighbours it is
a float op.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import NAMES
from nnopt.dialects.nn.known_values import constant_value
from nnopt.quantization.dynamic import dynamic_obstacle
from nnopt.quantization.settings import Settings
from nnopt.transforms.integer.matching import (
    Clamp,
    Layer,
    UnaryFunction,
    is_bytes,
    is_move,
    is_real,
)
from nnopt.transforms.integer.products import SPAN
from nnopt.transforms.integer.survey import layer_names
from nnopt.transforms.matching import producer

LONGEST_SUM = (1 << 31) // (SPAN * 127) - 256
"""A sum of this many products cannot overflow, and has room for the bias."""

MINOR_SHARE = 0.02

_FLOAT_READERS = "only float layers use its result"
_FLOAT_INPUT = "its input comes from a float layer or a float input"
KNOCK_ON_REASONS = (_FLOAT_READERS, _FLOAT_INPUT)
_TWO_ACTIVATIONS = "neither factor is a constant, so rounding both would cost much accuracy"

_ARITHMETIC = (nn.AddOp, nn.SubOp, nn.MulOp, nn.DivOp)


@dataclass(frozen=True)
class Form:
    """A value is computed from quantized `inputs` by `ops`, the last of which produces it."""

    ops: tuple[nn.TensorOp, ...]
    inputs: tuple[SSAValue, ...]
    function: UnaryFunction | None = None
    """It is set if the ops become a lookup table."""


@dataclass
class QuantPlan:
    products: dict[Layer, None] = field(default_factory=dict)
    embeddings: dict[nn.GatherOp, None] = field(default_factory=dict)
    """These gathers read tables that are stored quantized."""
    dynamic: dict[nn.TensorOp, None] = field(default_factory=dict)
    """These contractions and embeddings are dynamic layers, and are in none of the sets above."""
    integer_ops: set[Operation] = field(default_factory=set)
    """These ops become integer arithmetic: the contractions, the embeddings and the rest."""
    arithmetic: list[Form] = field(default_factory=list)
    """These integer layers are neither contractions nor data movement. The last comes first."""
    paired: dict[SSAValue, None] = field(default_factory=dict)
    """These float values get a quantize and a dequantize."""
    ends: dict[nn.TensorOp, SSAValue] = field(default_factory=dict)
    """This maps the main op of each integer or dynamic layer to the layer's result."""
    reasons: dict[Operation, str] = field(default_factory=dict)
    """This says why each op that computes in float does so."""
    _same_qparams: dict[SSAValue, SSAValue] = field(default_factory=dict)

    def qparams_source(self, value: SSAValue) -> SSAValue:
        """Return the value whose range decides the scale and zero point of `value`."""
        while value in self._same_qparams:
            value = self._same_qparams[value]
        return value

    def reads_quantized(self, reader: Operation, value: SSAValue) -> bool:
        """A float op that reads another's result is spared the rounding."""
        return value in self.paired and not self.integer_ops.isdisjoint((reader, value.owner))


def make_plan(graph: nn.Graph, settings: Settings, kept: Mapping[Operation, str]) -> QuantPlan:
    """Plan the quantization. `kept` maps the ops that must stay in float to the reasons."""
    return _OpChooser(graph, settings, kept).plan


def has_own_weights(layer: Layer) -> bool:
    return constant_value(layer.weights) is not None


def touches_floats(op: nn.TensorOp) -> bool:
    return any("float" in nn.type_of(x).dtype.name for x in (op.result, *op.operands))


def name_of(value: SSAValue, graph: nn.Graph) -> str:
    """A tensor is called after the input or output that it is, or the node that gives it."""
    for name, known in (*graph.inputs.items(), *graph.outputs.items()):
        if known is value:
            return name
    op = value.owner
    assert isinstance(op, Operation)
    return op.value.data.name if isinstance(op, nn.ConstantOp) else layer_names(op)[-1]


class _OpChooser:
    def __init__(self, graph: nn.Graph, settings: Settings, kept: Mapping[Operation, str]) -> None:
        self.graph, self.settings, self.kept, self.plan = graph, settings, kept, QuantPlan()
        self.ops = [op for op in graph.block.ops if isinstance(op, nn.TensorOp)]
        self.forms: dict[SSAValue, Form] = {}
        self.wanted: set[SSAValue] = set()
        self.is_sealed = settings.integer_only or settings.io == "int8"
        self.is_dynamic = settings.activations == "dynamic"
        # One scale for a whole tensor is too coarse for a transformer's outliers.
        self.has_blocks = not settings.is_static and (
            self.is_dynamic or settings.weights == "int4" or _is_transformer(graph)
        )
        self.choose_dynamic()
        self.choose_products()
        self.choose_embeddings()
        if settings.integer_only:
            self.choose_pixels()
        self.find_forms()
        for value in filter(is_real, graph.outputs.values()):
            self.pair(value) if self.is_sealed else self.expose(value)
        if settings.integer_only:
            self.choose_comparisons()
        for op in reversed(self.ops):
            if op.result in self.wanted and op.result in self.forms:
                self.realize(self.forms[op.result])
        self.explain()

    def choose_dynamic(self) -> None:
        """These need no observed range, so they may also be inside loops and branches."""
        for op in self.graph.ops() if self.has_blocks else ():
            if not isinstance(op, Layer) or not is_real(op.result) or op in self.kept:
                continue
            if isinstance(op, nn.ConvOp) and not self.is_dynamic:
                continue
            is_conv = isinstance(op, nn.ConvOp)
            obstacle = dynamic_obstacle(op) or (_overflow(op) if is_conv else None)
            if obstacle is None:
                self.plan.dynamic[op] = None
            elif self.is_dynamic:
                self.plan.reasons[op] = _TWO_ACTIVATIONS if _has_no_constant(op) else obstacle

    def choose_products(self) -> None:
        for op in () if self.is_dynamic else self.ops:
            if not isinstance(op, Layer) or not is_real(op.result) or op in self.plan.dynamic:
                continue
            if (obstacle := self.kept.get(op) or self.obstacle(op)) is not None:
                self.plan.reasons[op] = obstacle
                continue
            self.plan.products[op] = None
            self.plan.integer_ops.add(op)
            self.plan.ends[op] = op.result
            for operand in op.operands[: 1 if has_own_weights(op) else 2]:
                self.pair(operand)
        if self.is_sealed:
            for value in filter(is_real, self.graph.inputs.values()):
                self.pair(value)

    def choose_embeddings(self) -> None:
        """Choose the tables that lead to a contraction. Others may hold anything, such as boxes."""
        leading: set[SSAValue] = set()
        minor = _minor_tables(self.graph) if self.has_blocks else ()
        for op in reversed(self.graph.ops() if self.has_blocks else self.ops):
            if isinstance(op, Layer) or op.result in leading:
                leading.update(op.operands)
            if not isinstance(op, nn.GatherOp) or op.result not in leading or op in self.kept:
                continue
            table = constant_value(op.input) if is_real(op.result) else None
            if table is None or table.ndim != 2 or op.axis.data != 0:
                continue
            if not table.size or not np.isfinite([table.min(), table.max()]).all():
                continue
            if op.input in minor:
                self.plan.reasons[op] = "its table is too small to be worth the error"
            elif self.has_blocks:
                self.plan.dynamic[op] = None
            else:
                self.plan.embeddings[op] = None
                self.plan.integer_ops.add(op)
                self.plan.ends[op] = op.result

    def choose_pixels(self) -> None:
        """Treat bytes that the model casts to floats as quantized already, with a scale of 1."""
        for op in self.ops:
            if isinstance(op, nn.CastOp) and is_bytes(op.input) and is_real(op.result):
                self.plan.integer_ops.add(op)
                self.pair(op.result)

    def obstacle(self, layer: Layer) -> str | None:
        constants = [x for x in map(constant_value, layer.operands) if x is not None]
        if _has_no_constant(layer) and not self.settings.integer_only:
            return _TWO_ACTIVATIONS
        if layer.bias is not None and constant_value(layer.bias) is None:
            return "its bias is not a constant"
        if not all(array.size and np.isfinite(array).all() for array in constants):
            return "its weights are empty, or not all finite"
        return _overflow(layer)

    def find_forms(self) -> None:
        for op in self.ops:
            is_free = op not in self.kept and op not in self.plan.dynamic
            form = self.form(op) if is_real(op.result) and is_free else None
            if form is not None and form.inputs and all(map(self.is_available, form.inputs)):
                self.forms[op.result] = form

    def choose_comparisons(self) -> None:
        """Choose the comparisons of an argmax, whose extreme has the scale of its input."""
        for op in self.ops:
            if not isinstance(op, nn.EqualOp) or not all(map(self.is_available, op.operands)):
                continue
            extreme = producer(op.rhs, nn.ReduceOp)
            if op.lhs is op.rhs or (extreme and is_move(extreme) and extreme.input is op.lhs):
                self.plan.integer_ops.add(op)
                for value in op.operands:
                    self.pair(value)

    def is_available(self, value: SSAValue) -> bool:
        return self.is_computed_quantized(value) or value in self.plan.paired

    def is_computed_quantized(self, value: SSAValue) -> bool:
        plan = self.plan
        return value in self.forms or value.owner in plan.products or value.owner in plan.embeddings

    def form(self, op: nn.TensorOp) -> Form | None:
        """This mirrors what the pass `integer-layers` can convert."""
        if clamp := Clamp.of(op.result):
            return Form((op,), (clamp.input,))
        is_sum = isinstance(op, nn.ReduceOp) and op.kind.data in ("sum", "mean")
        is_softmax = isinstance(op, nn.SoftmaxOp) and self.settings.integer_only
        if is_move(op) or is_sum or is_softmax or isinstance(op, nn.PadOp | nn.AveragePoolOp):
            return Form((op,), (op.operands[0],))
        if isinstance(op, nn.ConcatOp):
            return Form((op,), _variables(op))
        function = UnaryFunction.giving(
            op.result,
            lambda x: x.owner in self.kept or (x in self.plan.paired and x is not op.result),
        )
        if function is not None:
            return Form(function.ops, (function.argument,), function)
        if isinstance(op, nn.MaxOp | nn.MinOp) and len(_variables(op)) == 2:
            return Form((op,), _variables(op))
        if not _is_affine(op) and not isinstance(op, nn.MulOp):
            return None
        ops, inputs = [op], _variables(op)
        # A batch norm is a subtraction, a product and a sum, and needs only one rounding.
        while len(ops) < 3 and len(inputs) == 1 and _is_affine(op) and inputs[0].has_one_use():
            inner = inputs[0].owner
            if not isinstance(inner, nn.TensorOp) or inner in self.kept or not _is_affine(inner):
                break
            ops, inputs = [inner, *ops], _variables(inner)
        return Form(tuple(ops), inputs)

    def pair(self, value: SSAValue) -> None:
        self.plan.paired[value] = None
        self.wanted.add(value)

    def expose(self, output: SSAValue) -> None:
        """A float output needs no rounding after a product, or after ops that only pick."""
        form = self.forms.get(output)
        if form is not None and _only_picks(form.ops[-1]):
            for value in form.inputs:
                self.expose(value)
        elif form is not None:
            self.pair(output)

    def realize(self, form: Form) -> None:
        op, plan = form.ops[-1], self.plan
        plan.integer_ops.update(form.ops)
        if not _only_picks(op):
            plan.arithmetic.append(form)
            plan.ends[form.ops[0]] = self.past_clamps(op.result)
            for value in form.inputs:
                self.pair(value)
            return
        if not Clamp.of(op.result) and isinstance(op, nn.MaxPoolOp | nn.ConcatOp):
            plan.ends[op] = self.past_clamps(op.result)
        for value in form.inputs:
            is_private = value.has_one_use() and self.is_computed_quantized(value)
            if is_private and Clamp.of(op.result):
                self.wanted.add(value)  # The clamp becomes the limits of its layer's rounding.
                continue
            self.pair(value)
            if is_move(op) and not self.is_made_for_moves(value):
                if op.result in plan.paired:
                    plan._same_qparams.setdefault(op.result, value)
            elif is_private:
                plan._same_qparams[value] = self.past_clamps(op.result)

    def past_clamps(self, value: SSAValue) -> SSAValue:
        """Return a layer's result after the clamps that follow it."""
        while value not in self.plan.paired and value.has_one_use():
            reader = next(iter(value.uses)).operation
            if reader not in self.plan.integer_ops or not Clamp.of(reader.results[0]):
                break
            value = reader.results[0]
        return value

    def is_made_for_moves(self, value: SSAValue) -> bool:
        """Tell whether a result reaches only one op, so its range can omit what that op drops."""
        while value.has_one_use() and value in self.forms and is_move(value.owner):
            (value,) = self.forms[value].inputs
        return value.has_one_use() and self.is_computed_quantized(value)

    def explain(self) -> None:
        plan = self.plan
        plan.ends |= {op: self.past_clamps(op.result) for op in (*plan.products, *plan.embeddings)}
        plan.ends |= {op: op.result for op in plan.dynamic}
        plan.ends = {op: plan.ends[op] for op in self.graph.ops() if op in plan.ends}
        floats = (x for x in self.graph.ops() if x not in plan.integer_ops and x not in plan.ends)
        plan.reasons = {
            op: plan.reasons.get(op) or self.kept.get(op) or self.reason(op)
            for op in floats
            if self.computes_floats(op)
        }

    def computes_floats(self, op: nn.TensorOp) -> bool:
        if not touches_floats(op) or isinstance(op, nn.ConstantOp):
            return False
        if self.settings.integer_only or _is_embedding(op) or op in self.kept:
            return True
        if self.is_dynamic:  # Only weights are at stake, so the other ops are not worth listing.
            return isinstance(op, Layer)
        if _only_picks(op) and op.result in self.forms:
            return False
        return isinstance(op, nn.MaxPoolOp | nn.ReduceOp) or not is_move(op)

    def reason(self, op: nn.TensorOp) -> str:
        if op.parent is not self.graph.block and not self.is_dynamic:
            return "it is inside a loop or a branch"
        if op.type.dtype.kind == "f" and not is_real(op.result):
            return f"it computes in {NAMES[op.type.dtype]}"
        if _is_embedding(op):
            return "its table is not a matrix of finite features for a product"
        if op.result in self.forms:
            return _FLOAT_READERS
        if isinstance(op, nn.SoftmaxOp) and not self.settings.integer_only:
            return "8 bits are too few for probabilities"
        if is_real(op.result) and self.form(op) is not None:
            return _FLOAT_INPUT
        return "it has no integer form"


def _is_transformer(graph: nn.Graph) -> bool:
    """Tell whether the model normalizes rows, or has a product of activations, as in attention."""
    return any(
        isinstance(op, nn.LayerNormOp | nn.RmsNormOp)
        or (isinstance(op, nn.MatmulOp) and is_real(op.result) and _has_no_constant(op))
        for op in graph.ops()
    )


def _minor_tables(graph: nn.Graph) -> set[SSAValue]:
    """Find the smallest tables, such as that of positions, which together weigh next to nothing.

    Their rows have outliers, and their error reaches every token: it cost BERT 3 dB.
    """
    constants = graph.ops(nn.ConstantOp)
    sizes: dict[SSAValue, int] = {op.result: math.prod(op.value.data.shape) for op in constants}
    tables = dict.fromkeys(op.input for op in graph.ops(nn.GatherOp) if op.input in sizes)
    ordered, most = sorted(tables, key=sizes.__getitem__), MINOR_SHARE * sum(sizes.values())
    totals = itertools.accumulate(map(sizes.__getitem__, ordered))
    return {table for table, total in zip(ordered, totals, strict=True) if total <= most}


def _has_no_constant(layer: Layer) -> bool:
    return all(constant_value(x) is None for x in layer.operands)


def _overflow(layer: Layer) -> str | None:
    shape = nn.type_of(layer.weights).shape
    terms = index.product(shape[1:]) if isinstance(layer, nn.ConvOp) else shape[-2]
    is_long = index.at_most(LONGEST_SUM, terms)
    return f"a sum of {terms} products could overflow 32 bits" if is_long else None


def _variables(op: Operation) -> tuple[SSAValue, ...]:
    return tuple(x for x in op.operands if constant_value(x) is None)


def _is_affine(op: Operation) -> bool:
    if isinstance(op, nn.DivOp):
        return constant_value(op.rhs) is not None
    return isinstance(op, _ARITHMETIC) and (not isinstance(op, nn.MulOp) or len(_variables(op)) < 2)


def _only_picks(op: nn.TensorOp) -> bool:
    return is_move(op) or isinstance(op, nn.PadOp | nn.ConcatOp) or Clamp.of(op.result) is not None


def _is_embedding(op: Operation) -> bool:
    return isinstance(op, nn.GatherOp) and constant_value(op.input) is not None
