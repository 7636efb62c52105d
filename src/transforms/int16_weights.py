"""Rounding a layer's weights to int16, so that no outlier in its input costs accuracy.

Scaling by the norm gives each element of a row the same absolute error. That is harmful if a huge
input meets tiny weights, as in the outlier channels of language models. So each input channel is
multiplied by the norm of the weights that it meets, and those weights are divided by it. A row's
squared norm is then the sum of its squared products, which is just what the error of TF32 follows.
Over a row of results, the two errors thus keep one ratio for any input: about sqrt(depth / 900).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dots import I16
from nnopt.dialects.dtypes import F32, F64, I32, Array
from nnopt.dialects.nn.exactness import LEAST_LIVE, has_exact_sums

LARGEST_WEIGHT = 2.0**40
"""Under this, a sum times its column's step is far from overflow."""

LEAST_ENERGY = 2.0**-80
"""A channel with any weight counts at least this much, though its squares may have vanished."""

NEGLIGIBLE = 2.0**-10
MAX_SPARSITY = 0.6
"""A column that ignores most channels would get their errors, and none of their signal."""

_CHUNK = 1 << 16
"""So many weights stay in the cache from one NumPy call to the next."""
_SAMPLED_CHANNELS = 128


def channel_energies(values: Array) -> Array | None:
    """Returns each channel's average share of a column's sum of squares.

    `values` are cells of the window by channels by columns. There is no result for weights that
    should stay float: those that are huge, not finite or sparse, and these two kinds of column.
    One of a single sign, as in a bank of mel filters, sums small inputs beside large ones without
    cancellation. One of small whole numbers gives exact sums, also in TF32.
    """
    low, high = values.min((0, 1)), values.max((0, 1))
    peaks = np.maximum(high, -low)
    is_live = peaks > LEAST_LIVE
    if not peaks.max() <= LARGEST_WEIGHT or not is_live.any():
        return None
    if (is_live & ((low >= 0) | (high <= 0))).any() or has_exact_sums(values.T):
        return None
    energies, divisors = np.zeros(values.shape[1]), np.where(peaks > 0, peaks, 1)
    for columns in _chunks(values):
        squares = np.divide(values[..., columns], divisors[columns], order="C")
        squares *= squares
        energies += np.einsum("tkn,n->k", squares, 1 / np.maximum(np.einsum("tkn->n", squares), 1))
    energies /= values.shape[2]
    for channel in np.flatnonzero(energies < LEAST_ENERGY):
        energies[channel] = LEAST_ENERGY * values[:, channel].any()
    return None if _sparsity(values, energies)[is_live].max() > MAX_SPARSITY else energies


def _sparsity(values: Array, energies: Array) -> Array:
    """Estimates the share of each column's weights that are negligible, among live channels.

    One huge weight makes all others negligible, so the peaks come from more than the sample.
    """
    is_live = energies > NEGLIGIBLE**2 * energies.max()
    inverses = np.where(is_live, np.maximum(energies, LEAST_ENERGY) ** -0.5, 0).astype(F32)[:, None]
    peaks = [np.abs(values[..., columns] * inverses).max((0, 1)) for columns in _chunks(values)]
    live = np.flatnonzero(is_live)
    live = live[:: -(-len(live) // _SAMPLED_CHANNELS) | 1]
    sizes = np.abs(values[:, live]) * inverses[live]
    counts = np.count_nonzero(sizes <= NEGLIGIBLE * np.concatenate(peaks), axis=(0, 1))
    return np.asarray(counts / (len(sizes) * len(live)))


def channel_factors(energies: Sequence[Array]) -> Array:
    """Returns what to multiply the input by, for layers that share it. No factor exceeds 1."""
    total = np.sum(energies, axis=0)
    return np.asarray(np.sqrt(total / total.max()), F32)


def rounded_weights(values: Array, factors: Array, limit: int = nn.ROW_NORM) -> tuple[Array, Array]:
    """Returns i16 weights as cells by pairs by columns by 2, and their steps as cells by columns.

    No weight but zero becomes zero, so that its product with an infinity keeps its sign. Each one
    therefore moves by less than 1, and a column's norm by less than the root of its length.
    """
    cells, depth, count = values.shape
    pairs, steps = np.zeros((cells, -(-depth // 2), count, 2), I16), np.empty((cells, count), F32)
    inverses = (1 / np.where(factors > 0, factors, 1))[:, None]
    # The float32 sum of squares is too small by a factor of at most depth / 2^24.
    norm = nn.COLUMN_NORM * (1 - (depth + 16) * 2.0**-24) - math.sqrt(depth)
    for columns in _chunks(values):
        scaled = np.multiply(values[..., columns], inverses, order="C")
        peaks = np.maximum(scaled.max(1), -scaled.min(1))
        peaks[peaks == 0] = 1
        scaled /= peaks[:, None]
        units = np.sqrt(np.einsum("tkn,tkn->tn", scaled, scaled)).astype(F64) / norm
        exact = np.maximum(units, 1 / (limit - 1)) * peaks
        steps[:, columns] = np.nextafter(exact.astype(F32), F32.type(np.inf))
        scaled *= (peaks.astype(F64) / steps[:, columns]).astype(F32)[:, None]
        rounded = np.rint(scaled).astype(I16)
        vanished = np.flatnonzero(rounded == 0)
        rounded.flat[vanished] = np.sign(scaled.flat[vanished])
        pairs[:, :, columns, 0] = rounded[:, 0::2]
        pairs[:, : depth // 2, columns, 1] = rounded[:, 1::2]
    return pairs, steps


def crossed_weights(pairs: Array) -> list[Array]:
    """Returns the weights, partners and corrections of `crossed_matmul`, for one cell's pairs."""
    runs = pairs.reshape(-1, 4, nn.RUN // 2, *pairs.shape[1:])
    corrections = np.zeros(pairs.shape[1:], I32)
    for block in runs:
        corrections += np.multiply(block[2], block[3], dtype=I32).sum(0, I32)
    return [runs[:, :3].swapaxes(1, 2), runs[:, 3], corrections.sum(1, I32)]


def _chunks(values: Array) -> Iterator[slice]:
    cells, depth, count = values.shape
    width = max(_CHUNK // (cells * depth), 128)
    return (slice(start, start + width) for start in range(0, count, width))
