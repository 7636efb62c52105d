"""Counting the n-grams of rows of integers.

The pool becomes a trie. All the n-grams of the input walk it together, a token at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.dtypes import F32, I64, DType
from nnopt.dialects.nn.builder import (
    Tensor,
    constant,
    equal,
    full,
    iota,
    minimum,
    size_value,
    where,
)
from nnopt.dialects.nn.control_builder import repeat
from nnopt.dialects.nn.decompositions.addressing import scatter
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.registry import converts

Gram = Sequence[int]

_ABSENT, _ROOT = 0, 1


class _Trie:
    """States and tokens are numbered from 1. An edge's key is made of its state and its token."""

    def __init__(self, grams: Sequence[Gram]) -> None:
        vocabulary = sorted({token for gram in grams for token in gram})
        self.tokens = {token: number for number, token in enumerate(vocabulary, 1)}
        self.radix = len(vocabulary) + 1
        self.edges: dict[int, int] = {}
        self.ends = [self._insert(gram) for gram in grams]

    def _insert(self, gram: Gram) -> int:
        state = _ROOT
        for token in gram:
            key = state * self.radix + self.tokens[token]
            state = self.edges.setdefault(key, _ROOT + 1 + len(self.edges))
        return state

    def by_state(self, values: Sequence[float], default: float, dtype: DType) -> Tensor:
        """A table that has each n-gram's value at the state where it ends."""
        table = np.full(_ROOT + 1 + len(self.edges), default, dtype)
        table[self.ends] = values
        return constant(table)

    def walk(self, rows: Tensor, gaps: Tensor, depth: int) -> Tensor:
        """The states reached, as [tokens read, row, gap, start]."""
        count, length = rows.shape
        tokens = _look_up(self.tokens, rows)

        def advance(step: Tensor, states: Tensor) -> list[Tensor]:
            at = iota(length) + gaps.unsqueeze([1]) * step
            following = tokens.take(minimum(at, size_value(length - 1)), axis=1)
            following = where(at < size_value(length), following, _ABSENT)
            return [_look_up(self.edges, states * self.radix + following)] * 2

        return repeat(depth, [full([count, gaps.size, length], _ROOT, I64)], advance)[1]


def _look_up(table: Mapping[int, int], wanted: Tensor) -> Tensor:
    """Find, by binary search, the last key that is not above the wanted one."""
    keys, values = (constant(column, I64) for column in zip(*sorted(table.items()), strict=True))
    rounds = len(table).bit_length()

    def narrow(step: Tensor, found: Tensor) -> list[Tensor]:
        probe = minimum(found + (constant(1 << (rounds - 1), I64) >> step), len(table) - 1)
        return [where(keys.take(probe) <= wanted, probe, found)]

    (found,) = repeat(rounds, [full(wanted.shape, 0, I64)], narrow)
    return where(equal(keys.take(found), wanted), values.take(found), _ABSENT)


def _grams_of(pool: Sequence[int], starts: Sequence[int]) -> Iterator[Gram]:
    for size, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % size:
            raise ModelError(f"ngram_counts does not mark out whole {size}-grams in the pool")
        yield from (pool[first : first + size] for first in range(start, end, size))


@converts("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    if pool_strings:
        raise UnsupportedError("strings are not supported")
    if x.rank not in (1, 2) or x.dtype.kind != "i":
        raise ModelError("the input must be a vector or a matrix of integers")
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"mode must be 'TF', 'IDF' or 'TFIDF', not '{mode}'")
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ModelError("the range of n-gram lengths is empty, or max_skip_count is negative")
    grams = list(_grams_of(pool_int64s, ngram_counts))
    if len(grams) != len(ngram_indexes) or min(ngram_indexes, default=-1) < 0:
        raise ModelError(f"ngram_indexes must give a position to each of {len(grams)} n-grams")
    if weights and len(weights) != len(grams):
        raise ModelError(f"{len(grams)} n-grams cannot have {len(weights)} weights")

    width, length = max(ngram_indexes) + 1, x.shape[-1]
    if mode == "TF" or not weights:
        weights = [1.0] * len(grams)
    chosen = [n for n, gram in enumerate(grams) if min_gram_length <= len(gram) <= max_gram_length]
    totals = full([*x.shape[:-1], width], 0, F32)
    if not chosen or length == 0:
        return totals

    trie, depth = _Trie([grams[n] for n in chosen]), len(grams[chosen[-1]])
    rows = x.reshape([index.product(x.shape[:-1]), length]).cast(I64)
    gaps = iota(index.minimum(max_skip_count, length) + 1) + 1
    states = trie.walk(rows, gaps, depth)
    # A single token is the same at every gap, and counts once.
    states = where((iota(depth).along(0, 4) > 0) | equal(gaps, 1).along(2, 4), states, _ABSENT)

    # An n-gram that matches nothing goes to a spare column at the end.
    columns = trie.by_state([ngram_indexes[n] for n in chosen], width, I64).take(states)
    amounts = trie.by_state([weights[n] for n in chosen], 0, F32).take(states)
    count = rows.shape[0]
    cells = iota(count).along(1, 4) * (width + 1) + columns
    empty = full([count * (width + 1)], 0, F32)
    table = scatter(empty, cells, amounts, "replace" if mode == "IDF" else "add")
    return table.reshape([count, width + 1]).narrow(1, 0, width).reshape(totals.shape)
