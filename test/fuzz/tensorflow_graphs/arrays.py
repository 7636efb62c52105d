"""Steps that add ops which move elements about."""

from draft import F32, I64, is_fixed, least

from tensorflow_graphs.arithmetic import I32, NUMBERS


def transpose(g):
    x = g.pick(range(1, 6))
    return g.exact("Transpose", x=x, perm=g.choose.shuffled(range(x.rank)))


def reshape(g):
    """The leading sizes come from Shape, as in graphs with an open batch."""
    x = g.pick(range(1, 6), filled=True)
    shape = g.exact("Shape", input=x)
    kept = g.exact("Slice", input=shape, begin=[0], size=[g.choose.integer(0, x.rank - 1)])
    sizes = g.exact("ConcatV2", values=[kept, g.constant([-1], I32)], axis=0)
    return g.exact("Reshape", tensor=x, shape=sizes)


def expand(g):
    x = g.pick(range(5))
    return g.exact("ExpandDims", input=x, axis=g.choose.integer(-x.rank - 1, x.rank))


def strided_slice(g):
    x, choose = g.pick(range(1, 5), filled=True), g.choose
    kinds = [choose.one_of(["range", "range", "shrink_axis"]) for _ in x.shape]
    entries = list(zip(kinds, map(least, x.shape), strict=True))
    start, end = sorted([choose.integer(0, x.rank), choose.integer(0, x.rank)])
    entries[start:] = [("ellipsis", 1), *entries[end:]] if choose.one_in(3) else entries[start:end]
    if not entries or choose.one_in(3):
        entries.insert(choose.integer(0, len(entries)), ("new_axis", 1))

    def position(kind, size):
        return choose.integer(-size, size - 1) if kind != "range" else choose.integer(-9, 9)

    def mask(holds):
        return sum(holds(kind) << place for place, (kind, _) in enumerate(entries))

    return g.exact(
        "StridedSlice",
        input=x,
        begin=[position(*entry) for entry in entries],
        end=[position(*entry) for entry in entries],
        strides=[choose.one_of([1, 2, -1, -3]) if kind == "range" else 1 for kind, _ in entries],
        **{
            f"{x}_mask": mask(lambda kind: kind == "range" and not choose.one_in(3))
            for x in ("begin", "end")
        },
        **{f"{x}_mask": mask(x.__eq__) for x in ("ellipsis", "new_axis", "shrink_axis")},
    )


def concat(g):
    x = g.pick(range(1, 5))
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = g.dimension(8)
    return g.exact("ConcatV2", values=g.choose.shuffled([x, g.operand(shape, x.dtype)]), axis=axis)


def pack(g):
    x = g.pick(range(4))
    axis = g.choose.integer(-x.rank - 1, x.rank)
    return g.exact("Pack", values=[x, g.operand(x.shape, x.dtype)], axis=axis)


def split(g):
    x = g.pick(range(1, 5), filled=True)
    axis = g.axis(x)
    if is_fixed(count := x.shape[axis]) and count < 8 and g.choose.one_in(2):
        return g.exact(
            "Unpack", value=x, num=count, axis=axis, output=g.choose.integer(0, count - 1)
        )
    parts = g.choose.shuffled([g.choose.integer(0, least(x.shape[axis])), -1])
    output = g.choose.integer(0, 1)
    return g.exact("SplitV", value=x, size_splits=parts, axis=axis, num_split=2, output=output)


def pad(g):
    x = g.pick(range(1, 5), NUMBERS, filled=True)
    mode = g.choose.one_of([None, "REFLECT", "SYMMETRIC"])
    limits = [min(2, least(size) - (mode == "REFLECT")) for size in x.shape]
    pads = [[g.choose.integer(0, limit) for _ in range(2)] for limit in limits]
    if mode:
        return g.exact("MirrorPad", input=x, paddings=pads, mode=mode)
    return g.exact("PadV2", input=x, paddings=pads, constant_values=g.operand((), x.dtype))


def tile(g):
    x = g.pick(range(1, 4))
    return g.exact("Tile", input=x, multiples=[g.choose.integer(1, 2) for _ in x.shape])


def reverse(g):
    x = g.pick(range(1, 5))
    return g.exact("ReverseV2", tensor=x, axis=g.choose.some_of(range(x.rank), 1))


def gather(g):
    x = g.pick(range(1, 4), filled=True)
    axis, shapes = g.axis(x), g.shapes_by_run(g.shape(g.choose.integer(0, 2), 12))
    pairs = zip(x.arrays, shapes, strict=True)
    dtype = g.choose.one_of([I32, I64])
    indices = g.input([g.rng.integers(0, a.shape[axis], shape, dtype) for a, shape in pairs])
    return g.exact("GatherV2", params=x, indices=indices, axis=axis)


def fill(g):
    return g.exact("Fill", dims=g.exact("Shape", input=g.pick()), value=g.operand((), F32))


STEPS = {transpose: 2, reshape: 2, expand: 1, strided_slice: 4, concat: 2, pack: 1, split: 1}
STEPS |= {pad: 2, tile: 1, reverse: 1, gather: 2, fill: 1}
