"""Counter-based random numbers: an element is a hash of a key and of its own number.

There is no state, so the values do not depend on fusion, scheduling or the number of threads.
The hash is SplitMix64.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

from nnopt.abi import ENTROPY, RUN_NUMBER
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64, I32, I64, U64, DType
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build, constant, exp, iota, log, size_value, sqrt
from nnopt.dialects.nn.decompositions.addressing import checked, running

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _hash(key: Tensor, counter: Tensor) -> Tensor:
    z = key + (counter.cast(U64) + 1) * _GOLDEN_RATIO
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def seed_of(identity: object) -> int:
    """A seed that is the same in every process."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def random_key(seed: int, counters: Sequence[Tensor], repeatable: bool) -> Tensor:
    """A key that differs with the 64-bit seed, with each counter and from run to run.

    If it is `repeatable`, the sequence of keys is the same in every process. Otherwise it is
    unpredictable, and the seed only keeps it apart from the keys of the model's other ops.
    """
    key = constant(seed, U64)
    symbols = (RUN_NUMBER,) if repeatable else (RUN_NUMBER, ENTROPY)
    for counter in (*(size_value(index.symbol(x)) for x in symbols), *counters):
        key = _hash(key, counter.reshape(()))
    return key


def uniform(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Values in [0, 1), as float32 or float64."""
    bits = _hash(key, iota(index.product(shape))).reshape(shape)
    # No more bits than the type holds, or the largest values would round up to 1.
    digits, integer = (53, I64) if dtype == F64 else (24, I32)
    return (bits >> (64 - digits)).cast(integer).cast(dtype) * 2.0**-digits


def normal(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Standard normal values, by the Box-Muller transform."""
    first, second = (uniform(_hash(key, constant(n, I64)), shape, dtype) for n in (0, 1))
    radius = sqrt(-2 * log(1 - first))  # 1 - first is never zero, so this is finite.
    return radius * build(nn.CosOp, second * math.tau)


def categorical(key: Tensor, logits: Tensor, count: Index) -> Tensor:
    """`count` classes for each row of a matrix of log-probabilities, which need no normalising."""
    batch, classes = logits.shape
    bounds = running(exp(logits.cast(F64) - logits.reduce("max", [1]).cast(F64)), axis=1)
    total = bounds.reduce("max", [1])
    drawn = uniform(key, (batch, count), F64) * total
    passed = bounds.unsqueeze([1]) <= drawn.unsqueeze([2])
    return checked(passed.cast(I64).reduce("sum", [2]).squeeze([2]), classes)
