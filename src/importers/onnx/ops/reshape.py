"""Reshape, in whose shape a 0 copies the input's size on that axis.

A dynamic size may turn out to be 0 too. Its exact value is then `size + old * is_zero(size)`, but
no later op can tell that this equals `size`, and the -1 beside it is no longer a constant. So where
that would cost speed for the sake of an empty tensor, the size is assumed to stay as it is. The
model is compiled again for inputs with which it does not.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from nnopt.dialects import index
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, equal, size_value, where
from nnopt.dialects.nn.decompositions.slicing import reshape_error, reshaped
from nnopt.importers.assumptions import one_if_zero
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts

_MAX_SYMBOLS = 4
"""Each symbol doubles the work of `_zero_implies`, which tries it as zero and as positive."""


@converts("Reshape", takes=Takes.NARROW)
def reshape(node: OnnxNode, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    stated = node.entries(shape, "shape")
    if allowzero:
        return reshaped(x, stated)
    if 0 in stated[x.rank :]:
        raise reshape_error(x, stated)
    exact = [*map(_copying, stated, x.shape), *stated[x.rank :]]
    sizes = list(exact)
    for axis, (size, old) in enumerate(zip(stated, x.shape, strict=False)):
        if isinstance(size, Tensor | int) or size == exact[axis]:
            continue
        others = [*exact[:axis], *exact[axis + 1 :]]
        if not _is_worth_copying(node, x, size, others):
            copies = one_if_zero(size) * (1 - one_if_zero(old)) * _allows_copy(x, size, others)
            stays = node.assume_zero(copies, f"size {axis} of the shape copies nothing")
            sizes[axis] = size if stays else old
    return reshaped(x, sizes)


def _copying(size: Index | Tensor, old: Index) -> Index | Tensor:
    if isinstance(size, Tensor):
        return where(equal(size, 0), size_value(old), size)
    if isinstance(size, int):
        return size or old
    return size if _zero_implies(size, old) else size + old * one_if_zero(size)


def _is_worth_copying(
    node: OnnxNode, x: Tensor, size: Index, others: Sequence[Index | Tensor]
) -> bool:
    if index.symbols(size) <= node.context.image_symbols:
        return False  # A convolution has refused an image without pixels already.
    if not _zero_implies(size, x.size):
        return True
    if node.precedes_layer:
        return False
    return -1 in others or any(isinstance(n, Tensor) or _zero_implies(size, n) for n in others)


def _allows_copy(x: Tensor, size: Index, others: Sequence[Index | Tensor]) -> Index:
    """Return 0 if copying the input's size would make the shape invalid, and else 1."""
    known = [n for n in others if not isinstance(n, Tensor)]
    if -1 in others or len(known) < len(others) or not _zero_implies(size, x.size):
        return 1
    return 1 - index.product(1 - one_if_zero(n) for n in known)


def _zero_implies(size: Index, other: Index) -> bool:
    """Whether `other` is provably 0 whenever `size` is."""
    if size == other or index.at_most(1, size) or other % size == 0:
        return True
    names = sorted(index.symbols(size))
    if len(names) > _MAX_SYMBOLS:
        return False
    for values in itertools.product(*((0, index.symbol(name) + 1) for name in names)):
        a, b = (index.bind_symbols(x, dict(zip(names, values, strict=True))) for x in (size, other))
        if b != 0 and not index.at_most(1, a):
            return False
    return True
