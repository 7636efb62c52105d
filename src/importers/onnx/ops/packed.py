"""Tensors that are stored as blocks of packed bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import TensorProto

from nnopt.dialects.dtypes import NAMES, U8, widened
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.gguf_blocks import FORMATS, TensorBlocks
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.registry import converts
from nnopt.importers.onnx.tensors import element_type

_FORMATS = {f"gguf:{name}": layout for name, layout in FORMATS.items()}


@converts("DequantizePacked")
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = TensorProto.FLOAT
) -> Tensor:
    if format not in _FORMATS:
        raise UnsupportedError(f"the format '{format}' is not supported")
    layout, target = _FORMATS[format], element_type(output_dtype)
    if x.dtype != U8 or widened(target).kind != "f":
        raise ModelError(f"it makes floats from ui8, not {NAMES[target]} from {NAMES[x.dtype]}")
    if not shape or min(shape) < 0 or shape[-1] % layout.elements:
        raise ModelError(f"rows of {listed(shape)} are not whole blocks of {layout.elements}")
    count = math.prod(shape) // layout.elements
    rows = with_shape(x, [count * layout.bytes], "input").reshape([count, layout.bytes])
    return layout.decode(TensorBlocks(rows)).reshape(shape).declared_as(target)
