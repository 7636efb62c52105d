"""Modules as `.mlir` text, with their large constants in a safetensors file beside it."""

from __future__ import annotations

import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from xdsl.dialects.builtin import (
    ArrayAttr,
    Float32Type,
    Float64Type,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    i64,
)
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.parser import AttrParser, Parser, ParserState
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError, VerifyException
from xdsl.utils.lexer import Input, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind

from nnopt.dialects import dtypes
from nnopt.dialects.blob import Blob, BlobAttr, read_block
from nnopt.dialects.dtypes import Array, DType
from nnopt.dialects.nn.state import STATE_ATTRIBUTE
from nnopt.dialects.stages import Stage, new_context
from nnopt.errors import ModelError
from nnopt.support import plugins
from nnopt.support.files import Watch, unwatched
from nnopt.support.weight_files import WeightsFormat, write_with_weights

FORMAT_VERSION = 2
"""Version 2 adds state. A module without any is written as 1, which older releases read too."""

_VERSION, _WEIGHTS, _CHECKSUM = "nn.format", "nn.weights", "nn.weights_crc32"
_OURS = "nnopt.format"
_SAFETENSORS_KINDS = {"f": "F", "i": "I", "u": "U"}


def to_text(module: ModuleOp, header: Mapping[str, Attribute] | None = None) -> str:
    _name_blobs(module)
    own = module.attributes
    module.attributes = {
        _VERSION: IntegerAttr(2 if STATE_ATTRIBUTE in own else 1, i64),
        **(header or {}),
        **own,
    }
    try:
        stream = io.StringIO()
        Printer(stream).print_op(module)
    finally:
        module.attributes = own
    return stream.getvalue() + "\n"


def save(module: ModuleOp, path: Path) -> None:
    arrays = {
        blob.name: np.asarray(blob.array, order="C").view(_stored_as(blob))
        for blob in _name_blobs(module)
    }

    def write_text(draft: Path, weights: str | None) -> None:
        named = {_WEIGHTS: weights, _CHECKSUM: _checksum(arrays)} if weights else {}
        header = {key: StringAttr(text) for key, text in named.items()}
        draft.write_text(to_text(module, header), encoding="utf-8")

    has_weights = arrays and (path.is_file() or not path.exists())
    write_weights = partial(_save_weights, arrays) if has_weights else None
    form = WeightsFormat(".safetensors", _is_ours, short_for=".mlir")
    write_with_weights(path, form, write_weights, write_text)


def parse(text: str, name: str, folder: Path, watch: Watch = unwatched) -> ModuleOp:
    """Read and verify a module, and attach the weights file that it names in `folder`."""
    _check_version(text, name)
    try:
        module = _Parser(text, name).parse_module()
        module.attributes.pop(_VERSION, None)
        _check_definitions(module.body.block, set())
        module.verify()
    except ParseError as error:
        place = error.span.get_location()
        is_unknown = error.msg.endswith("is not registered")
        advice = "; if a plugin defines it, load that with --plugin" if is_unknown else ""
        raise ModelError(f"{name}:{place.line}:{place.col + 1}: {error.msg}{advice}") from error
    except (DiagnosticException, ValueError, OverflowError, RecursionError) as error:
        raise ModelError(f"{name} is not valid IR: {str(error).splitlines()[0]}") from error
    if Stage.of(module) == Stage.NN and module.body.block.is_empty:
        raise ModelError(f"{name} is empty: it holds no model")
    weights, checksum = (module.attributes.pop(key, None) for key in (_WEIGHTS, _CHECKSUM))
    if isinstance(weights, StringAttr):
        if Path(weights.data).name != weights.data:
            raise ModelError(f"{name} names weights outside its own folder: {weights.data}")
        watch(weights.data)
        _attach(module, folder / weights.data, checksum, name)
    return module


def verify(module: ModuleOp) -> None:
    try:
        _check_definitions(module.body.block, set())
        module.verify()
    except (DiagnosticException, ValueError) as error:
        raise ModelError(str(error).splitlines()[0]) from error


class _Lexer(MLIRLexer):
    """xDSL takes a string with escaped non-ASCII bytes for binary data. Ours are names."""

    def lex(self) -> MLIRToken:
        token = super().lex()
        if token.kind != MLIRTokenKind.BYTES_LIT:
            return token
        return Token(MLIRTokenKind.STRING_LIT, token.span)


class _Parser(Parser):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(new_context(), "", name)
        for kind in plugins.registry().ops.values():
            self.ctx.load_op(kind)
        self._parser_state = ParserState(_Lexer(Input(text, name)))

    class _TensorLiteralElement(Parser._TensorLiteralElement):
        """xDSL prints an infinity in a vector as its bits, but reads those back as a number."""

        def to_type(self, parser: AttrParser, type: Any) -> Any:
            if isinstance(type, Float32Type | Float64Type) and self.span.text.startswith("0x"):
                bits = self.to_int(parser) % (1 << type.bitwidth)
                return type.unpack(bits.to_bytes(type.size, "little"), 1)[0]
            return super().to_type(parser, type)


def _check_version(text: str, name: str) -> None:
    """Read from the text, as a newer format may well have syntax that does not parse."""
    header = re.search(rf'module attributes {{[^"\n]*?{re.escape(_VERSION)} = (\d{{1,9}})', text)
    if header and int(header[1]) > FORMAT_VERSION:
        raise ModelError(
            f"{name} is in format {header[1]}, and this nnopt reads up to {FORMAT_VERSION}; "
            "upgrade nnopt"
        )


def _check_definitions(block: Block, defined: set[SSAValue]) -> None:
    """xDSL's verifier lets a value be used before it is defined."""
    defined.update(block.args)
    for op in block.ops:
        if not defined.issuperset(op.operands):
            raise VerifyException(f"{op.name} uses a value before it is defined")
        for region in op.regions:
            if len(region.blocks) == 1:
                _check_definitions(region.block, defined)
                defined.difference_update(x for inner in region.ops for x in inner.results)
        defined.update(op.results)


def _stored_as(blob: Blob) -> DType:
    """safetensors lacks most of the narrow types, so all of them are stored as their bits."""
    return dtypes.unsigned_like(blob.dtype) if blob.dtype in dtypes.WIDER else blob.dtype


def stored_blobs(module: ModuleOp) -> Iterator[Blob]:
    holders = (
        x for op in module.walk() for x in (*op.properties.values(), *op.attributes.values())
    )
    for holder in holders:
        for attribute in holder if isinstance(holder, ArrayAttr) else (holder,):
            if isinstance(attribute, BlobAttr) and not attribute.data.inline:
                yield attribute.data


def _name_blobs(module: ModuleOp) -> list[Blob]:
    """Give every stored blob a name of its own."""
    blobs = list(dict.fromkeys(stored_blobs(module)))
    taken = {"__metadata__"}
    copies: dict[str, int] = {}
    for blob in blobs:
        stem = blob.name
        while blob.name in taken and blob.contents is not None:
            copies[stem] = copies.get(stem, 0) + 1
            blob.name = f"{stem}.{copies[stem]}"
        taken.add(blob.name)
    return blobs


def _is_ours(model: Path, path: Path) -> bool:
    """`model.safetensors` is often a checkpoint, which nnopt did not write."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _OURS in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def _save_weights(arrays: dict[str, Array], path: Path) -> None:
    try:
        safetensors.numpy.save_file(arrays, path, {_OURS: str(FORMAT_VERSION)})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def _checksum(arrays: Mapping[str, Array]) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"


def _attach(module: ModuleOp, path: Path, checksum: Attribute | None, name: str) -> None:
    if not path.is_file():
        raise ModelError(f"{name} keeps its weights in {path}, which is missing; copy both files")
    arrays = _read_weights(path)
    if isinstance(checksum, StringAttr) and checksum.data != _checksum(arrays):
        raise ModelError(f"{path} is damaged, or was not written together with {name}")
    for blob in stored_blobs(module):
        array = arrays.get(blob.name)
        if array is None or (array.dtype, array.shape) != (_stored_as(blob), blob.shape):
            raise ModelError(f"{path} has no weights '{blob.name}' of the type that {name} states")
        blob.contents = array.view(blob.dtype)


def _read_weights(path: Path) -> dict[str, Array]:
    """Into memory, so that the module outlasts the file.

    The library checks the file. It reads through a mapping, where a file that shrinks is a crash.
    """
    known = {
        "BOOL"
        if dtype.kind == "b"
        else f"{_SAFETENSORS_KINDS[dtype.kind]}{8 * dtype.itemsize}": dtype
        for dtype in dtypes.NAMES.keys() - dtypes.WIDER.keys()
    }
    arrays = {}
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(length)).items():
                if name != "__metadata__" and entry["dtype"] in known:
                    first, last = entry["data_offsets"]
                    data = read_block(file, 8 + length + first, last - first)
                    arrays[name] = data.view(known[entry["dtype"]]).reshape(entry["shape"])
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path} is damaged: {error}") from error
    return arrays
