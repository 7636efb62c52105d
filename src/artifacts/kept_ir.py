"""Keeping a model's IR beside its program, without a second copy of the weights.

A program's weights are the IR's constants, some of them rearranged by a `Packing`. So the IR
only says where each of its constants went, and undoing the packing gives it back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser

from nnopt.artifacts.artifact import Artifact, KeptIr
from nnopt.dialects import storage, syntax
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import Array, DType
from nnopt.lowering.schedules.primitives.packing import PackedBlob, Packing
from nnopt.runtime.memory import Weights


class Snapshot:
    """A module as it was before lowering changed it."""

    def __init__(self, module: ModuleOp) -> None:
        self._text = storage.to_text(module).encode()
        self._constants = {blob: blob.name for blob in storage.stored_blobs(module)}

    def kept_beside(self, weights: Sequence[Blob]) -> KeptIr:
        """Locate the constants in the program's weights. This releases them, so call it once."""
        places: dict[str, Any] = {}
        for position, weight in enumerate(weights):
            if weight in self._constants:
                places[self._constants.pop(weight)] = {"weight": position}
        for position, weight in enumerate(weights):
            if not isinstance(weight, PackedBlob):
                continue
            original = weight.original()
            if original is None or original not in self._constants:
                continue
            packing = weight.packing
            if packing.covers(math.prod(original.shape)):
                how = {"offset": str(packing.offset), "axes": packing.axes, "shape": packing.shape}
                places[self._constants.pop(original)] = {"weight": position, "packing": how}
        places |= {name: {"spare": n} for n, name in enumerate(self._constants.values())}
        spare = [blob.array for blob in self._constants]
        self._constants.clear()
        return KeptIr(self._text, places, Weights.place(spare))


def restore(artifact: Artifact, name: str) -> ModuleOp:
    module = storage.parse(artifact.ir.text.decode(), name, Path())
    for blob in storage.stored_blobs(module):
        place = artifact.ir.places[blob.name]
        if "spare" in place:
            array = _array(artifact.ir.spare_weights, place["spare"], blob.dtype, blob.shape)
        elif how := place.get("packing"):
            offset = syntax.parse_index(Parser(Context(), how["offset"]))
            packing = Packing(offset, tuple(how["axes"]), tuple(how["shape"]))
            packed = _array(artifact.program.weights, place["weight"], blob.dtype, packing.shape)
            array = packing.undo(packed, blob.shape)
        else:
            array = _array(artifact.program.weights, place["weight"], blob.dtype, blob.shape)
        blob.contents = Blob.of(array).array
    return module


def _array(weights: Weights, position: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    start = weights.offsets[position]
    data = weights.block[start : start + math.prod(shape) * dtype.itemsize]
    return data.view(dtype).reshape(shape)
