"""Ops that draw random numbers.

The stateless ones give TensorFlow's values. The others draw new values in each run of a compiled
model. With a seed, the sequence is the same for every compilation, but is not TensorFlow's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64, I32, I64, U64, DType, unsigned_like, widened
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    concat,
    constant,
    full,
    log,
    maximum,
    sqrt,
    where,
)
from nnopt.dialects.nn.control_builder import repeat_while
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.philox import philox, philox_stream
from nnopt.dialects.nn.decompositions.random_numbers import (
    categorical,
    normal,
    random_key,
    seed_of,
    uniform,
)
from nnopt.dialects.nn.decompositions.top_k import extremes_of_rows
from nnopt.errors import UnsupportedError
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.arguments import one_int, one_size, require_rank
from nnopt.importers.tensorflow.registry import converts

_SCRAMBLING_KEY = 0x02461E29_3EC8F720
"""With this key, TensorFlow turns a seed into a key and a counter."""

_PHILOX, _AUTOMATIC = 1, 3
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


def _key(node: Node, seed: int, seed2: int, *counters: Tensor) -> Tensor:
    is_seeded = bool(seed or seed2)
    identity = (seed, seed2) if is_seeded else node.name
    return random_key(seed_of(identity), [*node.iterations, *counters], is_seeded)


def _shape(node: Node, shape: Tensor) -> Shape:
    return tuple(node.sizes(shape, "shape"))


@converts("RandomUniform")
def random_uniform(node: Node, shape: Tensor, *, seed: int, seed2: int, dtype: DType) -> Tensor:
    values = uniform(_key(node, seed, seed2), _shape(node, shape), widened(dtype))
    if dtype == widened(dtype):
        return values
    steps = 2.0 ** _MANTISSA_BITS[dtype.name]  # Rounding to the nearest could reach 1.
    return build(nn.FloorOp, values * steps) / steps


@converts("RandomUniformInt")
def random_integers(
    node: Node, shape: Tensor, minval: Tensor, maxval: Tensor, *, seed: int, seed2: int
) -> Tensor:
    fractions = uniform(_key(node, seed, seed2), _shape(node, shape), F64)
    return _in_range((fractions * 2.0**53).cast(U64), minval, maxval)


def _in_range(bits: Tensor, minval: Tensor, maxval: Tensor) -> Tensor:
    low, high = minval.reshape(()), maxval.reshape(())
    width = (high - low).bitcast(unsigned_like(low.dtype))
    return low + (bits % width.cast(bits.dtype)).cast(low.dtype)


@converts("RandomStandardNormal")
def random_normal(node: Node, shape: Tensor, *, seed: int, seed2: int, dtype: DType) -> Tensor:
    return normal(_key(node, seed, seed2), _shape(node, shape), widened(dtype))


@converts("TruncatedNormal")
def truncated_normal(node: Node, shape: Tensor, *, seed: int, seed2: int, dtype: DType) -> Tensor:
    """A sample that is two or more standard deviations from the mean is drawn again."""
    lengths, wide = _shape(node, shape), widened(dtype)

    def redraw(_: Tensor, turn: Tensor, values: Tensor) -> list[Tensor]:
        drawn = normal(_key(node, seed, seed2, turn), lengths, wide)
        values = where(abs(values) < 2, values, drawn)
        return [(abs(values) >= 2).reduce("max", range(values.rank)).reshape(()), turn + 1, values]

    return repeat_while([constant(True), constant(0, I64), full(lengths, 2, wide)], redraw)[2]


@converts("Multinomial")
def multinomial(
    node: Node, logits: Tensor, num_samples: Tensor, *, seed: int, seed2: int
) -> Tensor:
    require_rank(logits, 2, "logits")
    count = one_size(node, num_samples, "number of samples")
    return categorical(_key(node, seed, seed2), logits, count)


@converts("RandomShuffle", takes=Takes.NARROW)
def shuffle(node: Node, value: Tensor, *, seed: int, seed2: int) -> Tensor:
    if value.rank == 0:
        return value
    lots = uniform(_key(node, seed, seed2), value.shape[:1], F64)
    return value.take(extremes_of_rows(lots, lots.size, largest=False)[1])


def _pair(x: Tensor, role: str) -> list[Tensor]:
    both = with_shape(x, [2], role).cast(U64)
    return [both.narrow(0, position, 1) for position in (0, 1)]


@converts("StatelessRandomGetKeyCounter")
def key_and_counter(seed: Tensor) -> list[Tensor]:
    words = philox(constant(_SCRAMBLING_KEY, U64), *_pair(seed, "seed"))
    return [words[0] | words[1] << 32, pad_axis(words[2] | words[3] << 32, 0, 1, 0)]


@converts("StatelessRandomGetAlg")
def algorithm() -> Tensor:
    return constant(_PHILOX, I32)


@converts("StatelessRandomGetKeyCounterAlg")
def key_counter_and_algorithm(seed: Tensor) -> list[Tensor]:
    return [*key_and_counter(seed), algorithm()]


def _bits(node: Node, count: Index, state: Sequence[Tensor], dtype: DType) -> Tensor:
    """Unsigned integers of at least 32 bits, one for each value of the type."""
    key, counter, alg = state
    if one_int(node, alg, "algorithm") not in (_PHILOX, _AUTOMATIC):
        raise UnsupportedError("the only random generator that is supported is Philox")
    key, (low, high) = key.reshape(()), _pair(counter, "counter")
    if dtype.itemsize < 8:
        return philox_stream(key, low, high, count)
    pairs = philox_stream(key, low, high, 2 * count).reshape([count, 2]).cast(U64)
    shifts = constant([0, 32] if dtype.kind in "iu" else [32, 0], U64)
    return (pairs << shifts).reduce("sum", [1]).squeeze([1])


def _fractions(bits: Tensor, dtype: DType) -> Tensor:
    digits = _MANTISSA_BITS[dtype.name]
    return (bits & ((1 << digits) - 1)).cast(widened(dtype)) * 2.0**-digits


@converts("StatelessRandomUniformV2")
def stateless_uniform(node: Node, shape: Tensor, *state: Tensor, dtype: DType) -> Tensor:
    lengths = _shape(node, shape)
    return _fractions(_bits(node, index.product(lengths), state, dtype), dtype).reshape(lengths)


@converts("StatelessRandomUniformIntV2")
def stateless_integers(
    node: Node,
    shape: Tensor,
    key: Tensor,
    counter: Tensor,
    alg: Tensor,
    minval: Tensor,
    maxval: Tensor,
) -> Tensor:
    lengths = _shape(node, shape)
    bits = _bits(node, index.product(lengths), [key, counter, alg], minval.dtype)
    return _in_range(bits, minval, maxval).reshape(lengths)


@converts("StatelessRandomNormalV2")
def stateless_normal(node: Node, shape: Tensor, *state: Tensor, dtype: DType) -> Tensor:
    """The Box-Muller transform makes two values of each two fractions."""
    lengths, wide = _shape(node, shape), widened(dtype)
    count = index.product(lengths)
    pairs = index.ceil_div(count, 2)
    fractions = _fractions(_bits(node, 2 * pairs, state, wide), wide).reshape([pairs, 2])
    radius = sqrt(-2 * log(maximum(fractions.narrow(1, 0, 1), 1e-7)))
    angle = fractions.narrow(1, 1, 1) * math.tau
    values = concat([build(nn.SinOp, angle), build(nn.CosOp, angle)], 1) * radius
    return values.reshape([2 * pairs]).narrow(0, 0, count).reshape(lengths)


@converts("StatelessRandomUniform", "StatelessRandomNormal")
def stateless_from_seed(node: Node, shape: Tensor, seed: Tensor, *, dtype: DType) -> Tensor:
    draw = stateless_uniform if node.op_type == "StatelessRandomUniform" else stateless_normal
    return draw(node, shape, *key_counter_and_algorithm(seed), dtype=dtype)
