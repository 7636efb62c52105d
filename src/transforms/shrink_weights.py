"""Storing float32 weights in 16 bits, where that changes no value and the product waits for memory.

Many models are trained in bfloat16 or float16 and exported as float32. With many rows a product
is bound by arithmetic, to which a conversion can add, so those keep their float32.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import index, nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import BY_NAME, F32, U32, Array
from nnopt.dialects.nn.builder import Tensor, add, rebuild
from nnopt.dialects.nn.state import states_of
from nnopt.machine import GpuMachine, Machine
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.narrow_weights import decodes_in_registers
from nnopt.transforms.rewriting import Rewrite, apply_rewrites

FEW_ROWS = 8
LARGE = 1 << 16
"""Fewer weights than this stay in the cache."""

SAMPLE = 256
"""Most float32 weights show within their first so many that they need all their bits."""


@dataclass(frozen=True)
class ShrinkWeightsPass(GraphPass):
    """Hold the weights of products with few rows in 16 bits, if they all fit exactly."""

    name = "shrink-weights"
    suits_export = False  # Other runtimes would only widen them again.

    f16: bool = True
    """Whether float16 may serve, and not only bfloat16."""

    def for_machine(self, machine: Machine | GpuMachine) -> Self:
        is_slow = isinstance(machine, Machine) and not machine.converts_f16
        return type(self)(f16=False) if is_slow else self

    def transform(self, graph: nn.Graph) -> None:
        module = graph.function.parent_op()
        # A stream mostly takes one token at a time, whatever its first call brings.
        streams = isinstance(module, ModuleOp) and bool(states_of(module))
        narrowed, shapes = cache(lambda blob: _narrowed(blob, self.f16)), set[tuple[int, ...]]()

        def shrink_matrix(op: nn.MatmulOp) -> Tensor | None:
            rows = index.product(op.type.shape[:-1])
            is_few = index.size_hint(rows) <= FEW_ROWS or (streams and index.symbols(rows))
            blob = nn.constant_blob(op.weights) if is_few and decodes_in_registers(op) else None
            if blob is None or op.widening.data or (narrow := narrowed(blob)) is None:
                return None
            shapes.add(blob.shape)
            (weights,) = add(nn.ConstantOp.holding(narrow))
            return rebuild(op, Tensor(op.input), weights.cast(F32), *map(Tensor, op.operands[2:]))

        def shrink_table(op: nn.GatherOp) -> Tensor | None:
            """A table that may be tied to a matrix must keep that matrix's type."""
            blob = nn.constant_blob(op.input)
            if blob is None or blob.shape[::-1] not in shapes or not (narrow := narrowed(blob)):
                return None
            (table,) = add(nn.ConstantOp.holding(narrow))
            return rebuild(op, table, Tensor(op.positions)).cast(F32)

        apply_rewrites(graph, [Rewrite(shrink_matrix, (nn.MatmulOp,))], repeat=False)
        if shapes:
            apply_rewrites(graph, [Rewrite(shrink_table, (nn.GatherOp,))], repeat=False)


def _narrowed(blob: Blob, f16: bool) -> Blob | None:
    if blob.dtype != F32 or blob.array.size < LARGE:
        return None
    for convert in (_exactly_bf16, exactly_f16)[: 1 + f16]:
        if convert(blob.array.flat[:SAMPLE]) is not None:
            narrow = convert(blob.array)
            if narrow is not None:
                return Blob.of(narrow, blob.name)
    return None


def _exactly_bf16(values: Array) -> Array | None:
    """A bfloat16 is the upper half of a float32."""
    bits = values.view(U32)
    if np.bitwise_or.reduce(bits, None) & 0xFFFF:
        return None
    upper = np.empty_like(bits, np.uint16)
    return np.right_shift(bits, 16, out=upper, casting="unsafe").view(BY_NAME["bf16"])


def exactly_f16(values: Array) -> Array | None:
    with np.errstate(over="ignore"):
        half = values.astype(np.float16)
    return half if np.array_equal(half, values) else None
