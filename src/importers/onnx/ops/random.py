"""Operators that draw random numbers.

Each run of a compiled model draws new values. With a seed, the sequence of runs is the same for
every compilation, but is not that of any other ONNX runtime.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnopt.dialects.dtypes import BOOL, F32, I32, I64, DType, widened
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, constant, full, minimum, where
from nnopt.dialects.nn.control_builder import choose
from nnopt.dialects.nn.decompositions.random_numbers import (
    categorical,
    normal,
    random_key,
    seed_of,
    uniform,
)
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.tensors import element_type


def _key(node: OnnxNode, seed: float | None) -> Tensor:
    # Names of nodes may repeat, but those of their outputs do not.
    identity = (node.name, node.outputs) if seed is None else seed
    return random_key(seed_of(identity), node.iterations, repeatable=seed is not None)


def _result_type(
    like: Tensor | None, shape: Sequence[int] | None, code: int | None
) -> tuple[Shape, DType]:
    if like is not None:
        sizes, dtype = like.shape, like.dtype
    elif shape is not None:
        sizes, dtype = tuple(shape), F32
    else:
        raise ModelError("the shape is missing")
    dtype = dtype if code is None else element_type(code)
    if widened(dtype).kind != "f":
        raise ModelError("the result must have a floating-point type")
    return sizes, dtype


@converts("RandomNormal", "RandomNormalLike", takes=Takes.NARROW)
def random_normal(
    node: OnnxNode,
    like: Tensor | None = None,
    *,
    shape: Sequence[int] | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    sizes, result = _result_type(like, shape, dtype)
    return (normal(_key(node, seed), sizes, widened(result)) * scale + mean).cast(result)


@converts("RandomUniform", "RandomUniformLike", takes=Takes.NARROW)
def random_uniform(
    node: OnnxNode,
    like: Tensor | None = None,
    *,
    shape: Sequence[int] | None = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    sizes, result = _result_type(like, shape, dtype)
    values = uniform(_key(node, seed), sizes, widened(result)) * (high - low) + low
    if low < high:  # Rounding must not reach `high` itself.
        with np.errstate(all="ignore"):
            below = np.nextafter(np.asarray(high, result), np.asarray(low, result))
        values = minimum(values, float(below))
    return values.cast(result)


@converts("Bernoulli", takes=Takes.NARROW)
def bernoulli(
    node: OnnxNode, probability: Tensor, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    # The standard's function body compares the wrong way round.
    sizes, given = _result_type(probability, None, None)
    drawn = uniform(_key(node, seed), sizes, widened(given)) < probability.cast(widened(given))
    return drawn.cast(given if dtype is None else element_type(dtype))


@converts("Multinomial")
def multinomial(
    node: OnnxNode,
    logits: Tensor,
    *,
    dtype: int | None = None,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    result = I32 if dtype is None else element_type(dtype)
    if logits.rank != 2 or result not in (I32, I64):
        raise ModelError("the input must be a matrix, and the result int32 or int64")
    return categorical(_key(node, seed), logits, sample_size).cast(result)


@converts("Dropout", takes=Takes.NARROW)
def dropout(
    node: OnnxNode,
    x: Tensor,
    rate: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Tensor]:
    def infer() -> list[Tensor]:
        return [x, full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]

    def train() -> list[Tensor]:
        wide = widened(x.dtype)
        dropped = constant(ratio, wide) if rate is None else rate.reshape(()).cast(wide)
        kept = uniform(_key(node, seed), x.shape, wide) >= dropped
        scale = where(kept, 1 / (1 - dropped), 0)
        return [(x.cast(wide) * scale).declared_as(x.dtype), kept]

    if training_mode is None:
        return infer()
    if (known := node.peek(training_mode)) is not None:
        return train() if known.any() else infer()
    return choose(training_mode, train, infer)
