"""ONNX models whose loops grow tensors or sequences. Each runs for `n` steps, or up to as many."""

import numpy as np
from onnx import TensorProto, helper
from onnx_graph import INT64_MAX, Graph, f32, i64

CASES = {}


def case(build):
    def graph():
        g = Graph(build.__name__)
        build(g, g.input("n", i64(4)))
        return g

    CASES[build.__name__] = graph
    return graph


def loop(g, count, initial, step, stacks=0, condition=np.True_):
    """`step(body, number, *carried)` gives the next values, and first a condition if it has one.

    `initial` pairs each value with its element type, which is None for a sequence of floats.
    """
    name = f"{g.prefix}loop{len(g.nodes)}"
    body = g.inner(name, **{f"{name}.i": (np.int64, []), f"{name}.go": (bool, [])})
    carried = [f"{name}.in{n}" for n in range(len(initial))]
    for inner, (_, dtype) in zip(carried, initial, strict=True):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or np.float32))
        declare = helper.make_tensor_value_info if dtype else helper.make_tensor_sequence_value_info
        body.inputs.append(declare(inner, element, None))
    results = step(body, f"{name}.i", *carried)
    results = [f"{name}.go", *results][-(1 + len(initial) + stacks) :]
    names = " ".join(f"{name}.out{n}" for n in range(len(initial) + stacks))
    starts = [value for value, _ in initial]
    return g.ops(names, "Loop", count, condition, *starts, body=body.giving(*results))


def branch(g, condition, if_true, if_false):
    arms = (g.inner(f"{g.prefix}{kind}{len(g.nodes)}") for kind in ("then", "else"))
    then, otherwise = (x.giving(arm(x)) for x, arm in zip(arms, (if_true, if_false), strict=True))
    return g.op("If", condition, then_branch=then, else_branch=otherwise)


def empty_list(g):
    return g.op("SequenceEmpty"), None


def real(g, number):
    return g.op("Cast", number, to=TensorProto.FLOAT)


def is_odd(g, number):
    return g.op("Equal", g.op("Mod", number, i64(2)), i64(1))


def first_rows(g, x, count, axis=0):
    return g.op("Slice", x, i64([0]), g.op("Reshape", count, i64([1])), i64([axis]))


def last_row(g, x, axis=0):
    return g.op("Slice", x, i64([-1]), i64([INT64_MAX]), i64([axis]))


def appending(g, n, piece):
    """A list of `piece(body, number)` for each step."""

    def step(b, i, items):
        return [b.op("SequenceInsert", items, piece(b, i))]

    return loop(g, n, [empty_list(g)], step)[0]


def autoregression(g, count, width=3):
    def step(b, _, rows):
        return [b.op("Concat", rows, b.op("Cos", last_row(b, rows)), axis=0)]

    (rows,) = loop(g, count, [(g.input("x", g.normal(1, width)), np.float32)], step)
    g.output("y", "Neg", rows)


@case
def tensor_that_reads_its_last_row(g, n):
    autoregression(g, n)


@case
def list_of_scalars(g, n):
    x = g.input("x", g.normal(200), ["samples"])
    items = appending(g, n, lambda b, i: b.op("Tanh", b.op("Gather", x, i)))
    g.output("y", "ConcatFromSequence", items, axis=0, new_axis=1)


@case
def list_until_done(g, n):
    def step(b, _, h, frames):
        h = b.op("Tanh", b.op("Mul", h, f32(0.7)))
        again = b.op("Greater", b.op("ReduceMax", h, keepdims=0), f32(0.05))
        return [again, h, b.op("SequenceInsert", frames, h), b.op("Neg", h)]

    x = g.input("x", g.normal(2, 30), ["batch", 30])
    _, frames, rows = loop(g, n, [(x, np.float32), empty_list(g)], step, stacks=1)
    g.output("joined", "ConcatFromSequence", frames, axis=1)
    g.output("stacked", "ConcatFromSequence", frames, axis=-1, new_axis=1)
    g.output("length", "SequenceLength", frames)
    g.output("rows", "Identity", rows)


@case
def unequal_pieces(g, n):
    x = g.input("x", g.normal(2, 9, 3))
    items = appending(g, n, lambda b, i: first_rows(b, b.op("Add", x, real(b, i)), i, axis=1))
    g.output("joined", "ConcatFromSequence", items, axis=1)
    g.output("last", "SequenceAt", items, i64(-1))
    rotated = g.op("SequenceInsert", g.op("SequenceErase", items), x, i64(0))
    g.output("rotated", "ConcatFromSequence", rotated, axis=-2)


@case
def pieces_that_data_selects(g, n):
    x = g.input("x", g.normal(7, 3), ["rows", 3])

    def piece(b, i):
        column = b.op("Gather", x, b.op("Mod", i, i64(3)), axis=1)
        return b.op("Compress", x, b.op("Greater", column, f32(0)), axis=0)

    g.output("y", "ConcatFromSequence", appending(g, n, piece), axis=0)


@case
def list_that_is_read_and_edited(g, n):
    def step(b, i, items):
        total = b.op("Add", b.op("SequenceAt", items, i64(-1)), b.op("SequenceAt", items, i))
        items = b.op("SequenceInsert", b.op("SequenceInsert", items, b.op("Sin", total)), x, i)
        return [b.op("SequenceErase", items, i64(0))]

    x = g.input("x", g.normal(3))
    (items,) = loop(g, n, [(g.op("SequenceConstruct", x, g.op("Abs", x)), None)], step)
    g.output("y", "ConcatFromSequence", items, axis=0, new_axis=1)


@case
def append_under_a_condition(g, n):
    x = g.input("x", g.normal(2))

    def step(b, i, items):
        def append(arm):
            return arm.op("SequenceInsert", items, arm.op("Mul", x, real(arm, i)))

        return [branch(b, is_odd(b, i), append, lambda _: items)]

    (items,) = loop(g, n, [empty_list(g)], step)
    g.output("y", "ConcatFromSequence", g.op("SequenceInsert", items, x), axis=0)


@case
def nested_loops_share_a_list(g, n):
    x = g.input("x", g.normal(2))

    def outer(b, i, items):
        def inner(c, j, items):
            previous = c.op("SequenceAt", items, i64(-1))
            return [c.op("SequenceInsert", items, c.op("Cos", c.op("Add", previous, real(c, j))))]

        return loop(b, b.op("Mod", i, i64(3)), [(items, None)], inner)

    (items,) = loop(g, n, [(g.op("SequenceConstruct", x), None)], outer)
    g.output("y", "ConcatFromSequence", items, axis=0)


def decoder(g, count, heads=2, size=4, words=11):
    """Greedy decoding of a batch of two, with one layer of attention over a KV cache."""
    table, head = g.normal(words, heads * size), g.normal(heads * size, words)
    weights = [g.normal(heads * size, heads * size) / (heads * size) ** 0.5 for _ in range(3)]

    def step(b, _, tokens, keys, values):
        x = b.op("Gather", table, last_row(b, tokens, axis=1))
        split = (b.op("Reshape", b.op("MatMul", x, w), i64([0, 1, heads, size])) for w in weights)
        q, k, v = (b.op("Transpose", part, perm=[0, 2, 1, 3]) for part in split)
        keys, values = b.op("Concat", keys, k, axis=2), b.op("Concat", values, v, axis=2)
        scores = b.op("MatMul", q, b.op("Transpose", keys, perm=[0, 1, 3, 2]))
        mixed = b.op("Reshape", b.op("MatMul", b.op("Softmax", scores), values), i64([0, 1, -1]))
        word = b.op("ArgMax", b.op("MatMul", b.op("Add", mixed, x), head), axis=2, keepdims=0)
        return [b.op("Concat", tokens, word, axis=1), keys, values]

    prompt = g.input("prompt", i64([[1, 5], [7, 2]]), [2, "length"])
    cache = (f32(np.zeros((2, heads, 0, size))), np.float32)
    tokens, keys, _ = loop(g, count, [(prompt, np.int64), cache, cache], step)
    g.output("tokens", "Identity", tokens)
    g.output("keys", "Identity", keys)


@case
def greedy_decoding(g, n):
    decoder(g, n)


@case
def old_value_is_read_after_an_update(g, n):
    def step(b, i, table, rows, total):
        at = b.op("Reshape", b.op("Mod", i, i64(5)), i64([1, 1]))
        changed = b.op("ScatterND", table, at, b.op("Cos", last_row(b, table)))
        longer, other = (b.op("Concat", rows, x, axis=0) for x in (changed, table))
        shorter = b.op("Slice", longer, i64([0]), i64([-2]))
        replaced = b.op("Concat", shorter, b.op("Neg", last_row(b, longer)), axis=0)
        sums = [b.op("ReduceSum", x, i64([0])) for x in (table, other, longer, rows)]
        # A sine of the sums would magnify the rounding of their order, so they are only added up.
        return [changed, replaced, b.op("Sum", total, *sums)]

    x = g.input("x", g.normal(5, 2))
    results = loop(g, n, [(x, np.float32), (x, np.float32), (g.normal(1, 2), np.float32)], step)
    for number, result in enumerate(results):
        g.output(f"y{number}", "Identity", result)


@case
def tensors_that_swap_shrink_and_double(g, n):
    def step(b, _, first, second, third):
        doubled = b.op("Slice", b.op("Concat", third, third, axis=0), i64([1]), i64([20]))
        return [b.op("Concat", second, x, axis=0), first, doubled]

    x = g.input("x", g.normal(2))
    results = loop(g, n, [(x, np.float32), (g.normal(3), np.float32), (x, np.float32)], step)
    for number, result in enumerate(results):
        g.output(f"y{number}", "Identity", result)


@case
def rows_of_a_split_are_read_by_number(g, n):
    x = g.input("x", g.normal(2, 150), [2, "length"])
    columns = g.op("SplitToSequence", x, axis=1, keepdims=0)
    chunks = g.op("SplitToSequence", x, i64(4), axis=1)
    items = appending(g, n, lambda b, i: b.op("Exp", b.op("SequenceAt", columns, i)))
    g.output("y", "ConcatFromSequence", items, axis=1, new_axis=1)
    g.output("rest", "SequenceAt", chunks, i64(-1))


@case
def first_iteration_finds_the_list_empty(g, n):
    def step(b, i, items):
        def following(arm):
            return arm.op("Cos", arm.op("SequenceAt", items, i64(-1)))

        item = branch(b, b.op("Greater", i, i64(0)), following, lambda _: x)
        return [b.op("SequenceInsert", items, item), b.op("Neg", item)]

    x = g.input("x", g.normal(2))
    items, rows = loop(g, n, [empty_list(g)], step, stacks=1)
    g.output("y", "ConcatFromSequence", items, axis=0)
    g.output("rows", "Identity", rows)


@case
def caches_in_a_list_are_replaced(g, n):
    def step(b, i, caches):
        at = b.op("Mod", i, i64(2))
        cache = b.op("SequenceAt", caches, at)
        longer = b.op("Concat", cache, b.op("Cos", last_row(b, cache, axis=1)), axis=1)
        return [b.op("SequenceInsert", b.op("SequenceErase", caches, at), longer, at)]

    x = g.input("x", g.normal(2, 1, 3))
    (caches,) = loop(g, n, [(g.op("SequenceConstruct", x, g.op("Neg", x)), None)], step)
    g.output("y", "ConcatFromSequence", caches, axis=1)


@case
def placeholder_of_another_rank(g, n):
    def step(b, i, rows):
        def longer(arm):
            return arm.op("Concat", rows, arm.op("Mul", x, real(arm, i)), axis=0)

        return [branch(b, b.op("Equal", i, i64(0)), lambda _: x, longer)]

    x = g.input("x", g.normal(1, 3))
    g.output("y", "Identity", *loop(g, n, [(f32([]), np.float32)], step))
