"""A GGUF file's tensors as constants, which stay about as narrow as they are in the file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from io import BufferedIOBase

import numpy as np

from nnopt.dialects.blob import read_block
from nnopt.dialects.dtypes import BY_NAME, F32, U8, Array
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.dialects.nn.decompositions.gguf_blocks import AFFINE_FORMATS, Affine, ArrayBlocks
from nnopt.dialects.nn.decompositions.packed_products import packed_matmul
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.sources.gguf_file import GgufFile, StoredTensor

_FLOATS = {"F32": F32, "F16": BY_NAME["f16"], "BF16": BY_NAME["bf16"]}
_BLOCKS = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")

_CHUNK_BYTES = 1 << 17
"""This much is unpacked at a time, so that the intermediate arrays stay in cache."""


class Matrix(ABC):
    """Weights with a row for each output feature, or for each token."""

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """Multiply the last axis of `x` by each row."""

    @abstractmethod
    def rows(self, positions: Tensor) -> Tensor:
        """Look rows up, as float32."""


@dataclass(frozen=True)
class FloatMatrix(Matrix):
    columns: Tensor
    """The matrix is held transposed, as a product takes it."""

    def apply(self, x: Tensor) -> Tensor:
        return x @ self.columns.cast(F32)

    def rows(self, positions: Tensor) -> Tensor:
        return self.columns.take(positions, axis=1).move_axis(0, -1).cast(F32)


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """Holds the operands of `nn.packed_matmul`."""

    packed: Tensor
    scales: Tensor
    zero_points: Tensor | int
    bits: int

    def apply(self, x: Tensor) -> Tensor:
        parameters = self.scales, self.zero_points, self.bits
        return packed_matmul(x, self.packed, *parameters, rounds_input=True)

    def rows(self, positions: Tensor) -> Tensor:
        fields, scales = self.packed.take(positions), self.scales.take(positions)
        if self.bits < 8:
            shifts = constant(np.arange(0, 8, self.bits), U8)
            fields = (fields.unsqueeze([-1]) >> shifts) & (2**self.bits - 1)
            fields = fields.reshape([*scales.shape, fields.shape[-2] * fields.shape[-1]])
        zeros = self.zero_points
        zeros = zeros.take(positions).unsqueeze([-1]) if isinstance(zeros, Tensor) else zeros
        values = (fields.cast(F32) - zeros) * scales.unsqueeze([-1])
        return values.reshape([*positions.shape, values.shape[-2] * values.shape[-1]])


class Weights:
    """Reads tensors by name, checks their shapes, and knows which have not been asked for."""

    def __init__(self, model: GgufFile, file: BufferedIOBase) -> None:
        self._tensors, self._file = model.tensors, file
        self.unread = dict.fromkeys(model.tensors)
        for tensor in model.tensors.values():
            if tensor.format not in (*_FLOATS, *_BLOCKS):
                raise UnsupportedError(
                    f"the tensor '{tensor.name}' has the format {tensor.format}; "
                    f"nnopt reads {', '.join((*_FLOATS, *_BLOCKS))}"
                )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def floats(self, name: str, length: int) -> Array:
        """Read a vector, as float32."""
        tensor = self.check(name, (length,))
        if tensor.format not in _FLOATS:
            raise UnsupportedError(f"the vector '{name}' is in {tensor.format}, and not in floats")
        return self._bytes(tensor).view(_FLOATS[tensor.format]).astype(F32)

    def matrix(self, name: str, rows: int, columns: int, order: Array | None = None) -> Matrix:
        """`order` lists the stored rows in the order in which they are wanted."""
        tensor = self.check(name, (rows, columns))
        stored = self._bytes(tensor).reshape(rows, -1)
        stored = stored if order is None else stored[order]
        if tensor.format in _FLOATS:
            return FloatMatrix(constant(stored.view(_FLOATS[tensor.format]).T, name=name))
        return _packed_matrix(tensor, stored)

    def check(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Find a tensor that must have this shape."""
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"the tensor '{name}' is missing")
        if tensor.shape != shape:
            raise ModelError(
                f"the tensor '{name}' has the shape {listed(tensor.shape)}, "
                f"but the settings call for {listed(shape)}"
            )
        self.unread.pop(name, None)
        return tensor

    def _bytes(self, tensor: StoredTensor) -> Array:
        stored = read_block(self._file, tensor.offset, tensor.size)
        if stored.size != tensor.size:
            raise ModelError("the file was cut short while it was being read")
        return stored


def _packed_matrix(tensor: StoredTensor, stored: Array) -> PackedMatrix:
    """Repack rows of blocks. Values of 3, 5 or 6 bits widen to 4 or 8, and scales to float32.

    `transforms/block_storage.py` makes them narrow again.
    """
    format, rows = AFFINE_FORMATS[tensor.format.lower()], len(stored)
    blocks = stored.reshape(-1, format.bytes)
    first: Affine[Array] = format.unpack(ArrayBlocks(blocks[:0]))
    bits = next(width for width in (2, 4, 8) if width >= first.bits)
    packed = np.empty((len(blocks), format.elements * bits // 8), U8)
    scales = np.empty((len(blocks), first.scales.shape[1]), F32)
    zero_points = None if first.offsets is None else np.empty_like(scales)
    for start in range(0, len(blocks), step := _CHUNK_BYTES // format.bytes):
        chunk = slice(start, start + step)
        with np.errstate(all="ignore"):  # A scale that is not finite shows in the results.
            part: Affine[Array] = format.unpack(ArrayBlocks(blocks[chunk]))
            if zero_points is not None:
                zero_points[chunk] = _absorb_offsets(part)
        packed[chunk], scales[chunk] = _pack(part.quantized, bits), part.scales

    def by_block(parameter: Array, role: str) -> Tensor:
        return constant(parameter.reshape(rows, -1), name=f"{tensor.name}.{role}")

    return PackedMatrix(
        constant(packed.reshape(rows, scales.size // rows, -1), name=tensor.name),
        by_block(scales, "scales"),
        first.zero_point if zero_points is None else by_block(zero_points, "zeros"),
        bits,
    )


def _absorb_offsets(x: Affine[Array]) -> Array:
    """Give the zero points that stand for the offsets.

    A block whose scale is zero is all its offset. In place, it gets values of 0 and the largest
    scale beside it, or else 1.
    """
    assert x.offsets is not None
    is_flat = x.scales == 0
    x.quantized.reshape(*x.scales.shape, -1)[is_flat] = 0
    largest = np.abs(x.scales).max(-1, keepdims=True)
    np.copyto(x.scales, np.where(largest > 0, largest, 1), where=is_flat)
    return np.asarray(x.zero_point - x.offsets / x.scales)


def _pack(values: Array, bits: int) -> Array:
    """Put neighbouring values into one byte, the first in the lowest bits."""
    while bits < 8:
        pairs = values.view("<u2")
        values, bits = (pairs | pairs >> 8 - bits).astype(U8), 2 * bits
    return values
