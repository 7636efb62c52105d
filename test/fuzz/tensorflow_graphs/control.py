"""Steps that add calls, conditionals and loops. Each keeps the shape of what it is given."""

from draft import BOOL, F32, is_fixed

from tensorflow_graphs import arithmetic

MAX_DEPTH = 2


def _chain(g, x):
    steps = [arithmetic.unary, arithmetic.binary, arithmetic.select]
    steps += [conditional, loop, call] * (g.depth < MAX_DEPTH)
    for _ in range(g.choose.integer(0, 3)):
        x = g.choose.one_of(steps)(g, x)
    return x


def _flag(g, x):
    if g.choose.one_in(2):
        return g.operand((), BOOL)
    total = g.op("Sum", input=x, axis=g.constant(list(range(x.rank)), "int32"))
    return g.op("Less", x=total, y=g.operand(()))


def call(g, x=None):
    x = x or g.pick(dtypes=[F32])
    if g.uses_frames:  # A function cannot reach into a frame for what it reads.
        return g.exact("StopGradient", input=x)
    return g.exact("call", body=g.block(_chain, x.arrays), x=x)


def conditional(g, x=None):
    x = x or g.pick(dtypes=[F32])
    first, second = (g.block(lambda inner: _chain(inner, x)) for _ in range(2))
    return g.exact("cond", pred=_flag(g, x), true_fn=first, false_fn=second)


def loop(g, x=None):
    x = x or g.pick(dtypes=[F32])
    body = g.block(lambda inner, state: inner.op("Tanh", x=_chain(inner, state)), x.arrays)
    return g.exact("while", body=body, state=x, goes_on=g.block(_flag, x.arrays))


def scan(g):
    rows = g.pick(range(1, 4), [F32], filled=True)
    first = [array[0] for array in rows.arrays]

    def step(inner, row, state):
        if row.rank == 2 and is_fixed(width := row.shape[1]):
            row = inner.op("MatMul", a=row, b=inner.weights((width, width), width))
        # Halving keeps rounding errors from growing with the number of rows.
        state = inner.op("Mul", x=state, y=inner.constant(0.5, F32))
        return inner.op("Tanh", x=inner.op("AddV2", x=_chain(inner, row), y=state))

    return g.exact(
        "scan",
        body=g.block(step, first, first),
        rows=rows,
        state=g.operand(rows.shape[1:]),
        in_reverse=g.choose.one_in(3),
        gives_all=g.choose.one_in(2),
    )


STEPS = {call: 1, conditional: 4, loop: 3, scan: 4}
