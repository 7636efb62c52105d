"""The values that an integer layer's sums can take, as its weights and its input's type prove."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import I32, I64, Array, DType, highest, lowest
from nnopt.dialects.nn.known_values import constant_value


def sum_range(layer: nn.ConvOp | nn.MatmulOp) -> tuple[Array, Array] | None:
    """Returns each filter's least and greatest sum, with the bias. None if a sum may wrap."""
    weights, dtype = constant_value(layer.weights), nn.type_of(layer.input).dtype
    bias = np.zeros((), I32) if layer.bias is None else constant_value(layer.bias)
    if weights is None or bias is None or not layer.widening.data or layer.type.dtype != I32:
        return None
    is_conv = isinstance(layer, nn.ConvOp)
    if not weights.size or bias.ndim > 1 or not (is_conv or weights.ndim == 2):
        return None
    summed = tuple(range(1, weights.ndim)) if is_conv else (0,)
    low, high = (bias + end for end in product_range(weights, summed, dtype))
    return (low, high) if low.min() >= lowest(I32) and high.max() <= highest(I32) else None


def product_range(weights: Array, summed: tuple[int, ...], dtype: DType) -> tuple[Array, Array]:
    """Returns each filter's least and greatest sum of products, for inputs of an integer type."""
    positive, negative = (pick(weights, 0).sum(summed, I64) for pick in (np.maximum, np.minimum))
    least, most = int(lowest(dtype)), int(highest(dtype))
    return positive * least + negative * most, positive * most + negative * least
