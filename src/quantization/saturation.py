"""Narrowing a tensor's range to the values that affect its only consumer.

GELU makes zero of everything below -4, and a ReLU after a sum does the same to a term that the
other term cannot make up for. Steps spent on such values are wasted, often more than half of them.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32
from nnopt.quantization.plan import Form, QuantPlan
from nnopt.quantization.ranges import qparams_spanning
from nnopt.transforms.integer.matching import UnaryFunction

Bounds: TypeAlias = tuple[float, float]
"""A value beyond one of them has the same effect as the bound itself."""

_POINTS = 1 << 12

_MARGIN = 2 / 255
"""Rounding the zero point moves a range's ends by half a step, so this fraction is added."""


def narrow_ranges(
    plan: QuantPlan, qparams_of: dict[SSAValue, QuantParams]
) -> dict[SSAValue, Bounds]:
    """Narrow the entries of `qparams_of` in place, and return the bounds of the narrowed ones."""
    cut = {}
    for form in plan.arithmetic:
        result = qparams_of.get(plan.qparams_source(plan.ends[form.ops[0]]))
        for value in form.inputs:
            is_private = all(use.operation in form.ops for use in value.uses)
            if result is None or not is_private or value not in qparams_of:
                continue
            if value.owner not in plan.integer_ops:  # An input keeps its whole range.
                continue
            low, high = _ends(qparams_of[value])
            floor, ceiling = _bounds(form, value, result, plan, qparams_of)
            floor, ceiling = min(floor, 0), max(ceiling, 0)
            margin = _MARGIN * (min(high, ceiling) - max(low, floor))
            first, last = max(low, floor - margin), min(high, ceiling + margin)
            if first < last and (first, last) != (low, high):
                qparams_of[value] = qparams_spanning(first, last)
                cut[value] = first if first > low else -math.inf, last if last < high else math.inf
    return cut


def _bounds(
    form: Form,
    value: SSAValue,
    result: QuantParams,
    plan: QuantPlan,
    qparams_of: dict[SSAValue, QuantParams],
) -> Bounds:
    if form.function is not None:
        return _of_function(form.function, qparams_of[value], result)
    others = [x for x in form.inputs if x is not value]
    if len(form.ops) == 1 and isinstance(form.ops[0], nn.AddOp) and len(others) == 1:
        low, high = _ends(result)
        least, most = _ends(qparams_of[plan.qparams_source(others[0])])
        return low - most, high - least
    return -math.inf, math.inf


def _of_function(function: UnaryFunction, argument: QuantParams, result: QuantParams) -> Bounds:
    points = np.linspace(*_ends(argument), _POINTS, dtype=F32)
    changes = np.flatnonzero(np.diff(result.encode(function.apply(points))))
    if not changes.size:
        return -math.inf, math.inf
    return float(points[changes[0]]), float(points[changes[-1] + 1])


def _ends(qparams: QuantParams) -> Bounds:
    low, high = qparams.decode(qparams.limits).tolist()
    return low, high
