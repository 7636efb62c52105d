"""Preparing features: scaling, imputing, selecting and joining them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64
from nnopt.dialects.nn.builder import Tensor, build, concat, equal, sqrt, where
from nnopt.errors import ModelError
from nnopt.importers.onnx.ops.ml.scores import one_of, row_constant
from nnopt.importers.onnx.registry import converts


@converts("ai.onnx.ml.Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.dtype == F64 else x.cast(F32)
    return ((x - row_constant(offset, x, "offset")) * row_constant(scale, x, "scale")).cast(F32)


@converts("ai.onnx.ml.Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.cast(F32)
    if one_of(norm, ("MAX", "L1", "L2"), "norm") == "MAX":
        size = x.reduce("max", -1)
    else:
        size = abs(x).reduce("sum", -1) if norm == "L1" else sqrt((x * x).reduce("sum", -1))
    return x / where(equal(size, 0), 1, size)


@converts("ai.onnx.ml.Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if x.dtype.kind != "f":
        imputed = row_constant(imputed_value_int64s, x, "imputed_value_int64s")
        return where(equal(x, replaced_value_int64), imputed, x)
    is_missing = (
        ~equal(x, x) if math.isnan(replaced_value_float) else equal(x, replaced_value_float)
    )
    return where(is_missing, row_constant(imputed_value_floats, x, "imputed_value_floats"), x)


@converts("ai.onnx.ml.Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ((x if x.dtype.kind == "f" else x.cast(F64)) > threshold).cast(x.dtype)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, positions: Tensor) -> Tensor:
    rows = x.unsqueeze([0]) if x.rank == 1 else x
    return rows.take(positions.reshape([positions.size]), axis=-1)


@converts("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    if len(inputs) != len(inputdimensions):
        raise ModelError(f"it has {len(inputs)} inputs and {len(inputdimensions)} inputdimensions")

    def fitted(x: Tensor, width: int) -> Tensor:
        """Cut each row to the width, or fill it up with zeros."""
        rows, *others = x.shape if x.rank > 1 else (1, x.size)
        kept = index.minimum(index.product(others), width)
        x = x.cast(F32).reshape([rows, index.product(others)])[:, :kept]
        if kept != width:
            x = build(nn.PadOp, x, pads=[0, 0, 0, width - kept])
        return x.reshape([rows, width])

    return concat([*map(fitted, inputs, inputdimensions)], axis=1)
