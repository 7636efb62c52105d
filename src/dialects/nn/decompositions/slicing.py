"""Reshaping, repeating and cutting tensors by sizes as models state them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, equal, size_value, where
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.nn.subscripts import Span, span
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError

Ints = Sequence[int]


def reshaped(x: Tensor, sizes: Sequence[Index | Tensor]) -> Tensor:
    """A size may be a scalar tensor, and one may be -1, for what is left over."""
    return x.reshape(_bind_sizes(sizes, x.size))


def reshape_error(x: Tensor, sizes: Sequence[Index | Tensor]) -> ModelError:
    shown = listed("?" if isinstance(size, Tensor) else size for size in sizes)
    return ModelError(f"cannot reshape {listed(x.shape)} to {shown}")


def _bind_sizes(sizes: Sequence[Index | Tensor], total: Index) -> list[Index]:
    """Give a symbol to each entry that is data."""
    if not any(isinstance(size, Tensor) for size in sizes):
        return [size for size in sizes if not isinstance(size, Tensor)]
    tensors = [size if isinstance(size, Tensor) else size_value(size) for size in sizes]
    rest = size_value(total) / abs(functools.reduce(operator.mul, tensors))
    return [
        as_size(where(equal(size, -1), rest, size), "size") if isinstance(size, Tensor) else size
        for size in sizes
    ]


def tiled(x: Tensor, counts: Sequence[Index]) -> Tensor:
    if len(counts) != x.rank:
        raise ModelError(f"a tensor of rank {x.rank} needs {x.rank} repeats, not {len(counts)}")
    pairs = list(zip(counts, x.shape, strict=True))
    copies = x.unsqueeze(range(0, 2 * x.rank, 2)).broadcast(n for pair in pairs for n in pair)
    return copies.reshape(count * size for count, size in pairs)


def split_into(x: Tensor, axis: int, sizes: Sequence[Index], count: int) -> list[Tensor]:
    """The `sizes` must be `count` in number, and fill the axis."""
    length = x.shape[axis]
    message = f"parts of sizes {listed(sizes)} do not split an axis of size {length} {count} ways"
    nn.Requirements().equal(index.total(sizes), length, message)
    nn.Requirements().equal(len(sizes), count, message)
    return [x.narrow(axis, index.total(sizes[:part]), size) for part, size in enumerate(sizes)]


def sliced(
    x: Tensor,
    starts: Sequence[Index],
    ends: Sequence[Index],
    axes: Ints,
    steps: Ints,
    lowest_start: int = 0,
) -> Tensor:
    """Bounds may count from the end, and are brought into range.

    A backward slice starts no lower than `lowest_start`: 0 in ONNX, and -1 in NumPy.
    """
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ModelError("a slice needs a start, an end and a step other than 0 for each axis")
    spans = [Span(0, length) for length in x.shape]
    for start, end, axis, step in zip(starts, ends, map(x.axis, axes), steps, strict=True):
        spans[axis] = span(x.shape[axis], start, end, step, lowest_start)
    return x.slice(spans)
