"""Synthetic inputs, on which a model that came with no samples has its noise measured."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from nnopt.abi import TensorSpec
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import U8, Array, highest
from nnopt.dialects.nn.typical_sizes import complete_typical_sizes
from nnopt.runtime.inputs import is_float
from nnopt.transforms.integer.matching import is_move

COUNT = 8
MOST_ELEMENTS = 1 << 14
"""No more samples are drawn once those so far hold this many elements, or tokens' features."""

_FEATURES = 128
"""An index counts as so many elements, since it stands for a row of a table."""


def synthetic_samples(module: ModuleOp, specs: Sequence[TensorSpec]) -> Iterator[dict[str, Array]]:
    """Draw inputs of the model's typical sizes, the same ones each time.

    Floats are standard normal, bytes are uniform, and an index may pick any row of its table. Other
    integers are 1, which suits a mask, a length and a flag.
    """
    random, inputs = np.random.default_rng(0), nn.Graph.of(module).inputs
    with index.using_hints(complete_typical_sizes(module.clone())):
        shapes = {x.name: [*map(index.size_hint, nn.type_of(inputs[x.name]).shape)] for x in specs}
    rows = {spec.name: _rows_picked_by(inputs[spec.name]) for spec in specs}

    def draw(spec: TensorSpec) -> Array:
        shape = shapes[spec.name]
        if is_float(spec.dtype):
            return np.asarray(random.standard_normal(shape), spec.dtype)
        if spec.dtype.kind in "iu" and (count := rows[spec.name] or 256 * (spec.dtype == U8)):
            count = min(count, int(highest(spec.dtype)) + 1)
            return np.asarray(random.integers(count, size=shape), spec.dtype)
        return np.ones(shape, spec.dtype)

    elements = 0
    for _ in range(COUNT):
        yield (sample := {spec.name: draw(spec) for spec in specs})
        elements += sum(x.size * (_FEATURES if rows[name] else 1) for name, x in sample.items())
        if elements >= MOST_ELEMENTS:
            return


def _rows_picked_by(value: SSAValue) -> int:
    """Return the length of the shortest table that `value` indexes, or 0 if it indexes none."""
    lengths = []
    for use in value.uses:
        op = use.operation
        if isinstance(op, nn.GatherOp) and op.positions is value:
            length = nn.type_of(op.input).shape[op.axis.data]
            lengths.append(length if isinstance(length, int) else 0)
        elif isinstance(op, nn.CastOp | nn.CheckIndexOp) or is_move(op):
            lengths.append(_rows_picked_by(op.results[0]))
    return min(filter(None, lengths), default=0)
