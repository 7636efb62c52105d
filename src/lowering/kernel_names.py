"""Naming a kernel after what it computes, as in `conv3x3_add_relu`.

A name is the kernel's main op and its epilogue. Kernels that would have the same name end in `_v2`,
`_v3` and so on. No name ends in a bare number such as `_0`. Every name in earlier releases did, so
a schedule or a tuning that was stored under one can never reach another kernel.

Names depend on the ops alone, and not on their history, so stored IR gives the same names again.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Container, Iterable, Sequence
from itertools import count

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import loop, nn
from nnopt.dialects.debug_info.flop_count import kind_of
from nnopt.dialects.nn.winograd_guard import is_fallback

MAX_EPILOGUE = 2
MAX_MERGED_LENGTH = 32
"""A longer name of merged kernels leaves out the epilogues between them."""

_PLUMBING = (
    *("concat", "pad", "slice", "iota", "sizes", "check_index"),
    *("cast", "bitcast", "transpose", "broadcast", "reshape"),
)
"""These name only a kernel that does nothing else, and then the first in this list does."""
_ARITHMETIC = ("add", "sub", "mul", "div")
_EPILOGUE = (*_ARITHMETIC, "relu", "clip", "gelu", "sigmoid", "tanh", "requantize")
_WORDS = {
    "average_pool": "avg_pool",
    "crossed_matmul": "matmul_int16",
    "scaled_matmul": "matmul_int16",
    "block_energy": "winograd_guard_energy",
    "block_floor": "winograd_guard_floor",
    "range_check": "winograd_guard_check",
    "rescale": "requantize",
}


def group_stem(members: Sequence[nn.TensorOp]) -> str:
    """Returns the name, less any `_v2`, for a fused group."""
    named = [op for op in members if kind_of(op) not in _PLUMBING]
    main = [op for op in named if not isinstance(op, nn.ElementwiseOp)]
    if main:
        lead = next((op for op in main if not isinstance(op, nn.GatherOp | nn.LookupOp)), main[0])
        # What follows an integer pool is only its rounding.
        after = [] if isinstance(lead, nn.PoolOp) else named[named.index(lead) + 1 :]
        rest = map(_word, filter(_is_epilogue, after))
        words = [_winograd_step(lead) or _word(lead), *list(dict.fromkeys(rest))[:MAX_EPILOGUE]]
    else:
        words = list(dict.fromkeys(map(_word, named)))[: 1 + MAX_EPILOGUE]
        words = words or [min(map(kind_of, members), key=_PLUMBING.index)]
    return "_".join(words + ["fallback"] * is_fallback(members[-1]))


def merged_stem(calls: Sequence[loop.CallOp]) -> str:
    """Returns the name, less any `_v2`, for a kernel that does the work of all these calls."""
    stems = [_stem_of(call.callee.data) for call in calls]
    if re.search(r"matmul.* softmax.* matmul", " ".join(stems)):
        return "attention" + "_int16" * any("_int16" in stem for stem in stems)
    if len("_".join(stems)) > MAX_MERGED_LENGTH:
        stems[:-1] = (re.sub(f"(_({'|'.join(_EPILOGUE)}))+$", "", stem) for stem in stems[:-1])
    steps = re.sub(r"_(input|filter|matmul)_conv[3x]+_winograd(?=_)", r"_\1", "_".join(stems))
    return steps.replace("input_matmul_output", "fused")


def unique_name(stem: str, taken: Container[str]) -> str:
    """The result is an identifier in C, and differs from the program's name."""
    stem = re.sub(r"[^a-z0-9]+", "_", _stem_of(stem).lower()).strip("_")
    stem = re.sub(r"_(?=\d+$)|^(?![a-z])", "n", stem)
    if stem not in taken and stem != "main":
        return stem

    def is_free(number: int) -> bool:
        return f"{stem}_v{number}" not in taken

    # Versions are taken in order, and a model may have thousands.
    limit = next(2**power for power in count(1) if is_free(2**power))
    return f"{stem}_v{bisect_left(range(limit), True, lo=2, key=is_free)}"


def _stem_of(name: str) -> str:
    return re.sub(r"_v?\d+$", "", name)


def _word(op: nn.TensorOp) -> str:
    match op:
        case nn.ConvOp():
            _, channels, *window = nn.type_of(op.weights).shape
            is_depthwise = channels == 1 and op.groups.data > 1
            return ("depthwise" if is_depthwise else "conv") + _sizes(window)
        case nn.ScaledConvOp():
            return f"conv{_sizes(nn.type_of(op.weights).shape[:-3])}_int16"
        case nn.ReduceOp():
            return f"reduce_{op.kind.data}"
        case nn.FixedPointOp():
            return op.function.data
        case nn.MaxOp() | nn.MinOp() if _has_constant(op):
            return "clip"
    return _WORDS.get(kind := kind_of(op), kind.rpartition(".")[2])


def _is_epilogue(op: nn.TensorOp) -> bool:
    """A residual or a plugin's op is worth a word. A bias or a constant scale is not."""
    if kind_of(op) in _ARITHMETIC:
        return not _has_constant(op)
    return _word(op) in _EPILOGUE or not op.name.startswith("nn.")


def _winograd_step(op: nn.TensorOp) -> str | None:
    transform: Operation | None = op
    if isinstance(op, nn.MatmulOp):
        transform = _producer(op.input)
        if not isinstance(transform, nn.WinogradInputOp):
            return None
    match transform:
        case nn.WinogradInputOp():
            rank = len(nn.type_of(transform.operands[0]).shape) - 2
        case nn.WinogradOutputOp():
            rank = len(transform.type.shape) - 2
        case nn.WinogradFilterOp():
            rank = 2
        case _:
            return None
    return f"conv{_sizes([3] * rank)}_winograd_{kind_of(op).removeprefix('winograd_')}"


def _sizes(window: Iterable[object]) -> str:
    return "x".join(str(size) if isinstance(size, int) else "n" for size in window)


def _has_constant(op: nn.TensorOp) -> bool:
    return any(isinstance(_producer(value), nn.ConstantOp) for value in op.operands)


def _producer(value: SSAValue) -> Operation | None:
    """Returns the op that computes a value's elements, looking through groups and plumbing."""
    op = nn.last_member(value.owner) if isinstance(value.owner, Operation) else None
    if isinstance(op, nn.ReshapeOp | nn.TransposeOp | nn.BroadcastOp | nn.CastOp):
        return _producer(op.operands[0])
    return op
