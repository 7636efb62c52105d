"""A module's large constants in the safetensors format, as a file or as a resource in its text."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from xdsl.dialects.builtin import ArrayAttr, ModuleOp

from nnopt.dialects import dtypes
from nnopt.dialects.blob import Blob, BlobAttr, read_block
from nnopt.dialects.dtypes import Array, DType
from nnopt.dialects.operation import walk
from nnopt.errors import ModelError

Arrays = Mapping[str, Array]

_OURS = "nnopt.format"
_METADATA = "__metadata__"
_KINDS = {"f": "F", "i": "I", "u": "U"}
_TYPE_NAMES = {
    dtype: "BOOL" if dtype.kind == "b" else f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}"
    for dtype in dtypes.NAMES.keys() - dtypes.WIDER.keys()
}


def stored_blobs(module: ModuleOp) -> Iterator[Blob]:
    holders = (x for op in walk(module) for x in (*op.properties.values(), *op.attributes.values()))
    for holder in holders:
        for attribute in holder if isinstance(holder, ArrayAttr) else (holder,):
            if isinstance(attribute, BlobAttr) and not attribute.data.inline:
                yield attribute.data


def name_blobs(module: ModuleOp) -> list[Blob]:
    """Give every stored blob a name of its own."""
    blobs = list(dict.fromkeys(stored_blobs(module)))
    taken = {_METADATA, *(blob.name for blob in blobs if blob.contents is None)}
    copies: dict[str, int] = {}
    for blob in blobs:
        stem = blob.name
        while blob.name in taken and blob.contents is not None:
            copies[stem] = copies.get(stem, 0) + 1
            blob.name = f"{stem}.{copies[stem]}"
        taken.add(blob.name)
    return blobs


def _stored_as(blob: Blob) -> DType:
    """safetensors lacks most of the narrow types, so all of them are stored as their bits."""
    return dtypes.unsigned_like(blob.dtype) if blob.dtype in dtypes.WIDER else blob.dtype


def stored_array(blob: Blob) -> Array:
    return np.asarray(blob.array, order="C").view(_stored_as(blob))


def checksum(arrays: Arrays) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"


def is_ours(model: Path, path: Path) -> bool:
    """`model.safetensors` is often a checkpoint, which nnopt did not write."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _OURS in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def save_file(arrays: Arrays, version: int, path: Path) -> None:
    try:
        safetensors.numpy.save_file(dict(arrays), path, {_OURS: str(version)})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def serialized(blobs: list[Blob]) -> tuple[int, Iterator[memoryview]]:
    """Give a file's size and its parts. The library would make a copy of all the weights."""
    index, end = {}, 0
    for blob in blobs:
        first, end = end, end + blob.array.nbytes
        kind = _TYPE_NAMES[_stored_as(blob)]
        index[blob.name] = {"dtype": kind, "shape": blob.shape, "data_offsets": (first, end)}
    header = json.dumps(index).encode()

    def parts() -> Iterator[memoryview]:
        yield memoryview(len(header).to_bytes(8, "little") + header)
        yield from (stored_array(blob).reshape(-1).view(np.uint8).data for blob in blobs)

    return 8 + len(header) + end, parts()


def read_file(path: Path) -> Arrays:
    """Read into memory, so that the module outlasts the file.

    The library checks the file. It reads through a mapping, where a file that shrinks is a crash.
    """
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            return _arrays(partial(read_block, file))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path} is damaged: {error}") from error


def read_resource(data: memoryview, name: str) -> Arrays:
    """Each array gets memory of its own, which is freed as soon as a pass replaces it."""
    try:
        return _arrays(lambda at, size: np.frombuffer(bytes(data[at : at + size]), np.uint8))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"the weights in {name} are damaged") from error


def _arrays(read: Callable[[int, int], Array]) -> Arrays:
    known = {name: dtype for dtype, name in _TYPE_NAMES.items()}
    length = int.from_bytes(read(0, 8).tobytes(), "little")
    arrays = {}
    for name, entry in json.loads(read(8, length).tobytes()).items():
        if name != _METADATA and entry["dtype"] in known:
            first, last = entry["data_offsets"]
            data = read(8 + length + first, last - first)
            arrays[name] = data.view(known[entry["dtype"]]).reshape(entry["shape"])
    return arrays


def attach(module: ModuleOp, arrays: Arrays, holder: str, name: str) -> None:
    for blob in stored_blobs(module):
        array = arrays.get(blob.name)
        if array is None or (array.dtype, array.shape) != (_stored_as(blob), blob.shape):
            raise ModelError(
                f"{holder} has no weights '{blob.name}' of the type that {name} states"
            )
        blob.contents = array.view(blob.dtype)
