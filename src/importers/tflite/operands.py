"""A tensor together with what the file says that its integers stand for."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.dots import I16
from nnopt.dialects.dtypes import F32, Array, widened
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.decompositions import requantization
from nnopt.dialects.nn.decompositions.quantization import dequantize, encode
from nnopt.dialects.nn.decompositions.requantization import PerAxisQuantParams
from nnopt.errors import UnsupportedError
from nnopt.importers.tflite.tensors import TensorInfo


@dataclass(frozen=True)
class Operand:
    tensor: Tensor
    quantization: PerAxisQuantParams | None
    qparams: QuantParams | None
    """It is set only if the tensor is quantized with a single scale."""

    @staticmethod
    def of(tensor: Tensor, info: TensorInfo) -> Operand:
        return Operand(tensor, info.quantization, info.qparams)

    @property
    def is_bytes(self) -> bool:
        return self.quantization is not None and self.tensor.dtype.itemsize == 1

    @property
    def is_symmetric_int16(self) -> bool:
        return self.qparams is not None and (self.qparams.dtype, self.qparams.zero_point) == (
            I16,
            0,
        )

    def real(self) -> Tensor:
        """Dequantize the tensor, or widen it if it is not quantized."""
        x, found = self.tensor, self.quantization
        if found is None:
            return x.cast(widened(x.dtype))
        if self.qparams is not None:
            return requantization.dequantize(x, self.qparams)
        scale, zero_point = parameters(found, x.rank)
        return dequantize(x, scale, zero_point if found.zero_point.any() else None)

    def transposed(self, *order: int) -> Operand:
        """Transpose it. Constants fold at once, so that their sums can go into the bias."""
        x, found = self.tensor, self.quantization
        if found is not None and found.scale.size > 1:
            found = replace(found, axis=order.index(found.axis))
        if isinstance(x.value.owner, nn.ConstantOp) and self.is_bytes:
            blob = x.value.owner.value.data
            x = constant(blob.array.transpose(order).copy(), name=blob.name)
            return Operand(x, found, self.qparams)
        return Operand(x.transpose(order), found, self.qparams)


def quantized(x: Tensor, info: TensorInfo) -> Tensor:
    """Quantize real numbers with the parameters that the file gives a tensor."""
    if info.quantization is None:
        raise UnsupportedError(f"the tensor '{info.name}' must be quantized")
    scale, zero_point = parameters(info.quantization, x.rank)
    if info.is_quantized:
        return build(nn.QuantizeOp, x.cast(F32), scale, zero_point)
    return encode(x.cast(F32) / scale, zero_point, info.dtype)


def parameters(found: PerAxisQuantParams, rank: int) -> tuple[Tensor, Tensor]:
    """The scale and the zero point, shaped to broadcast against a tensor of that rank."""

    def shaped(vector: Array) -> Array:
        trailing = [1] * (rank - found.axis - 1)
        return np.reshape(vector, [-1, *trailing] if vector.size > 1 else [])

    return constant(shaped(found.scale), name="scale"), constant(shaped(found.zero_point))
