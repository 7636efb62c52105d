"""Quantization parameters: the scale and zero point that give integers their real values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from nnopt.support.serialization import OPTIONAL, stored_as

_INT8 = np.dtype(np.int8)

LITERT, TFLITE_MICRO = ROUNDINGS = ("litert", "tflite-micro")
"""A `.tflite` model gives the integer results of one of these runtimes."""


@dataclass(frozen=True)
class QuantParams:
    """A quantized value `q` of type `dtype` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: np.dtype[Any] = field(default=_INT8, metadata=stored_as(None))
    layout: str | None = field(default=None, metadata=OPTIONAL)
    """A model's input or output that is an image has the layout "NCHW" or "NHWC"."""

    def __str__(self) -> str:
        layout = f", layout {self.layout}" if self.layout else ""
        return f"scale {np.float32(self.scale)!s}, zero point {self.zero_point}{layout}"

    @property
    def limits(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return info.min, info.max

    def encode(self, values: npt.ArrayLike) -> npt.NDArray[Any]:
        """Quantize an array as `nn.quantize` does."""
        low, high = self.limits
        with np.errstate(all="ignore"):
            steps = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        return np.asarray(np.minimum(np.fmax(steps + self.zero_point, low), high), self.dtype)

    def decode(self, quantized: npt.ArrayLike) -> npt.NDArray[np.float32]:
        """Dequantize an array as `nn.dequantize` does."""
        steps = (np.asarray(quantized, np.int64) - self.zero_point).astype(np.float32)
        return np.asarray(steps * np.float32(self.scale))
