"""Steps that move elements and compute nothing."""

import itertools
import math

import numpy as np
from draft import I64, is_fixed, least, sizes_of

from onnx_graphs.elementwise import NUMBERS, WIDE_INTEGERS, cast_to

WITH_AXES = range(1, 6)
FAR = 2**63 - 1


def transpose(g):
    x = g.pick(range(2, 6))
    return g.op("Transpose", x, perm=g.choose.shuffled(range(x.rank)))


def reshape(g):
    """Keeps some leading axes, and cuts the others up anew."""
    x = g.pick(filled=True)
    kept = g.choose.integer(0, min(x.rank, 2))
    left = math.prod(size for size in x.shape[kept:] if is_fixed(size))
    sizes = [-1]
    for _ in range(g.choose.integer(0, 2)):
        sizes.append(g.choose.one_of([n for n in range(1, min(left, 64) + 1) if left % n == 0]))
        left //= sizes[-1]
    return g.op("Reshape", x, g.ints([0] * kept + g.choose.shuffled(sizes)))


def reshape_by_shape(g):
    """To the reverse of its own shape, which is computed in the graph."""
    x = g.pick(WITH_AXES)
    shape = g.op("Gather", g.op("Shape", x), g.ints(range(x.rank)[::-1]), axis=0)
    return g.op("Reshape", x, shape, allowzero=1)


def scale_by_size(g):
    x = g.pick(WITH_AXES, NUMBERS)
    size = g.op("Gather", g.op("Shape", x), g.ints(g.axis(x)), axis=0)
    return g.op("Mul", x, cast_to(g, size, x.dtype))


def change_unit_axis(g):
    x = g.pick(range(5))
    units = [axis for axis, size in enumerate(x.shape) if size == 1]
    if units and g.choose.one_in(2):
        return g.op("Squeeze", x, g.ints([g.choose.one_of(units)]))
    return g.op("Unsqueeze", x, g.ints([g.choose.integer(0, x.rank)]))


def repeat(g):
    x = g.pick(range(1, 5))
    if g.choose.one_in(2):
        return g.op("Tile", x, g.ints([g.choose.integer(1, 2) for _ in x.shape]))
    sizes = [g.fixed_size(5) if size == 1 else 1 for size in x.shape]
    return g.op("Expand", x, g.ints([g.choose.integer(1, 3), *sizes]))


def slice_(g):
    x = g.pick(WITH_AXES)
    axes = g.choose.some_of(range(x.rank), least=1)
    starts, ends, steps = zip(*(_slice_bounds(g, x.shape[axis]) for axis in axes), strict=True)
    return g.op("Slice", x, *map(g.ints, (starts, ends, axes, steps)))


def _slice_bounds(g, dimension):
    size = least(dimension)
    step = g.choose.one_of((1, 1, 2, 3, -1, -2))
    start = g.choose.integer(0, max(size - 1, 0))
    length = g.choose.integer(0 if g.allows_empty else 1, size + 1)
    end = start + length if step > 0 else start - length
    if end < 0 or g.choose.one_in(3):
        end = FAR if step > 0 else -FAR
    return start - size * g.choose.one_in(3), end, step


def pad(g):
    x = g.pick(WITH_AXES, NUMBERS)
    modes = ("constant", "constant", "edge", "reflect", "wrap")
    mode = "constant" if x.is_ever_empty else g.choose.one_of(modes)

    def amount(size):
        if not g.choose.one_in(2):
            return 0
        if mode == "constant" and size > 2 and g.choose.one_in(4):
            return -1
        return g.choose.integer(0, min(size - 1, 3) if mode in ("reflect", "wrap") else 3)

    pads = g.ints([amount(least(size)) for size in x.shape * 2])
    fill = [g.operand((), x.dtype)] if mode == "constant" and g.choose.one_in(2) else []
    return g.op("Pad", x, pads, *fill, mode=mode)


def concat(g):
    x = g.pick(WITH_AXES)
    axis, parts = g.axis(x), [x]
    for _ in range(g.choose.integer(1, 3)):
        shape = list(x.shape)
        if g.choose.one_in(2):
            shape[axis] = g.dimension(17)
        parts.append(g.operand(shape, x.dtype))
    return g.op("Concat", *g.choose.shuffled(parts), axis=axis)


def split(g):
    x = g.pick(WITH_AXES, filled=True)
    axis = g.axis(x)
    if not is_fixed(size := x.shape[axis]) or size < 2:
        return g.op("Identity", x)
    cuts = sorted({g.choose.integer(1, size - 1) for _ in range(2)})
    lengths = [end - start for start, end in itertools.pairwise([0, *cuts, size])]
    *others, last = g.ops(len(lengths), "Split", x, g.ints(lengths), axis=axis)
    for other in others:
        g.offer(other)
    return last


def gather(g):
    x = g.pick(range(1, 5), filled=True)
    axis, dtype = g.axis(x), g.choose.one_of(WIDE_INTEGERS)
    kind = "GatherElements" if g.choose.one_in(3) else "Gather"
    if kind == "Gather":
        shape = g.shape(g.choose.integer(0, 2), elements=20)
    else:
        shape = list(x.shape)
        shape[axis] = g.dimension(17)
    size = least(x.shape[axis])
    arrays = [np.asarray(g.rng.integers(-size, size, s), dtype) for s in g.shapes_by_run(shape)]
    if is_fixed(*shape) and g.choose.one_in(2):
        return g.op(kind, x, g.constant(arrays[0]), axis=axis)
    indices = g.input(arrays)
    result = g.op(kind, x, indices, axis=axis)
    if g.depth == 0 and arrays[0].size and g.choose.one_in(2):
        g.expect_index_error(result, indices, _spoiled(g, arrays[0], sizes_of(x.shape[axis])[0]))
    return result


def scatter(g):
    """Indices may repeat, so updates are combined in a way that does not depend on their order."""
    x = g.pick(range(1, 5), NUMBERS, filled=True)
    size, count = least(x.shape[0]), g.fixed_size(9)
    rows = np.asarray(g.rng.integers(-size, size, (count, 1)), I64)
    indices = g.input([rows] * g.run_count)
    updates = g.operand((count, *x.shape[1:]), x.dtype)
    result = g.op("ScatterND", x, indices, updates, reduction=g.choose.one_of(("add", "max")))
    if g.depth == 0 and count and g.choose.one_in(2):
        g.expect_index_error(result, indices, _spoiled(g, rows, sizes_of(x.shape[0])[0]))
    return result


def compress(g):
    """The size of the result comes from data. Later steps take it for an ordinary one."""
    x = g.pick(WITH_AXES, filled=True)
    axis = g.axis(x)
    masks = [g.rng.random(shape) < 0.7 for shape in g.shapes_by_run([x.shape[axis]])]
    return g.op("Compress", x, g.input(masks), axis=axis)


def _spoiled(g, indices, size):
    limits, bad = np.iinfo(indices.dtype), indices.copy()
    wrapping = 2**32 if indices.dtype == I64 else 2**30
    values = (size, -size - 1, size + 1000, wrapping, limits.max, limits.min)
    bad.flat[g.rng.integers(bad.size)] = g.choose.one_of(values)
    return bad


def triangle(g):
    x = g.pick(range(2, 6), NUMBERS, filled=True)
    return g.op("Trilu", x, g.ints(g.choose.integer(-2, 2)), upper=g.choose.integer(0, 1))


STEPS = {
    transpose: 6,
    reshape: 6,
    reshape_by_shape: 1,
    scale_by_size: 1,
    change_unit_axis: 2,
    repeat: 2,
    slice_: 5,
    pad: 4,
    concat: 4,
    split: 2,
    gather: 5,
    scatter: 1,
    compress: 2,
    triangle: 1,
}
