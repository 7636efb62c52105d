"""Modules as `.mlir` text, with their large constants in a file beside it or at its end."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from xdsl.dialects.builtin import (
    DenseResourceAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    TensorType,
    i8,
    i64,
)
from xdsl.ir import Attribute, Operation

from nnopt.dialects import loop, nn
from nnopt.dialects.diagnostics import DiagnosticError
from nnopt.dialects.nn.state import STATE_ATTRIBUTE
from nnopt.dialects.operation import walk
from nnopt.dialects.stages import Stage, new_context
from nnopt.dialects.text import weights
from nnopt.dialects.text.document import Document, write_resource
from nnopt.dialects.text.host_part import unquote_host_part
from nnopt.dialects.text.printer import print_module
from nnopt.dialects.text.weights import stored_blobs as stored_blobs
from nnopt.dialects.verifier import verify as verify
from nnopt.errors import ModelError
from nnopt.support import plugins
from nnopt.support.files import Watch, unwatched
from nnopt.support.weight_files import WeightsFormat, write_with_weights

if TYPE_CHECKING:
    from nnopt.dialects.text.parser import TextParser

FORMAT_VERSION = 2
"""Version 2 adds state, sizes that loops carry and weights in the text, and suits upstream's tools.

Text that needs none of that is written as 1, which older releases read too.
"""

_VERSION, _WEIGHTS, _CHECKSUM = "nn.format", "nn.weights", "nn.weights_crc32"
_RESOURCE_KEY = "safetensors"


def to_text(module: ModuleOp, generic: bool = False) -> str:
    """The text names the weights, but does not hold them."""
    write(module, stream := io.StringIO(), generic, most_bytes=0)
    return stream.getvalue()


def write(
    module: ModuleOp, stream: IO[str], generic: bool = False, most_bytes: int | None = None
) -> None:
    """Write text that ends with the weights, unless they are too large or are only named."""
    blobs = weights.name_blobs(module)
    is_whole = blobs and most_bytes != 0 and all(blob.contents is not None for blob in blobs)
    size, parts = weights.serialized(blobs) if is_whole else (0, iter(()))
    if not 0 < size <= (most_bytes or size):
        _print(module, stream, {}, generic)
        return
    resource = DenseResourceAttr.from_params(_RESOURCE_KEY, TensorType(i8, [size]))
    _print(module, stream, {_WEIGHTS: resource}, generic)
    write_resource(stream, _RESOURCE_KEY, parts)


def save(module: ModuleOp, path: Path, generic: bool = False) -> None:
    arrays = {blob.name: weights.stored_array(blob) for blob in weights.name_blobs(module)}

    def write_text(draft: Path, weights_file: str | None) -> None:
        with draft.open("w", encoding="utf-8") as stream:
            if weights_file is None:  # There are no weights, or the path is a pipe.
                write(module, stream, generic)
                return
            named = {_WEIGHTS: weights_file, _CHECKSUM: weights.checksum(arrays)}
            _print(module, stream, {key: StringAttr(x) for key, x in named.items()}, generic)

    has_weights = arrays and (path.is_file() or not path.exists())
    write_weights = partial(weights.save_file, arrays, FORMAT_VERSION) if has_weights else None
    form = WeightsFormat(".safetensors", weights.is_ours, short_for=".mlir")
    write_with_weights(path, form, write_weights, write_text)


def _print(
    module: ModuleOp, stream: IO[str], header: Mapping[str, Attribute], generic: bool
) -> None:
    is_new = (
        generic
        or STATE_ATTRIBUTE in module.attributes
        or Stage.of(module) == Stage.LLVM
        or isinstance(header.get(_WEIGHTS), DenseResourceAttr)
        or any(map(_carries_sizes, walk(module)))
    )
    print_module(module, stream, {_VERSION: IntegerAttr(1 + is_new, i64), **header}, generic)


def _carries_sizes(op: Operation) -> bool:
    return isinstance(op, loop.AssignOp) or (isinstance(op, nn.LoopOp) and op.sizes is not None)


def parse(text: str, name: str, folder: Path, watch: Watch = unwatched) -> ModuleOp:
    return load(Document(text, name), folder, watch)


def load(
    document: Document, folder: Path, watch: Watch = unwatched, unregistered: bool = False
) -> ModuleOp:
    """Read and verify a module, and attach its weights. A weights file is looked for in `folder`.

    With `unregistered`, the module may hold ops, types and attributes of unknown dialects.
    """
    from nnopt.dialects.text import format1

    name, parser = document.name, _parser(document, unregistered)
    try:
        module = parser.module()
    except DiagnosticError:  # A newer format may well have syntax that does not parse.
        stated = re.search(rf"[{{ ]{re.escape(_VERSION)} = (\d{{1,9}})", document.text)
        _check_version(int(stated[1]) if stated else 1, name)
        raise
    version, source, checksum = (
        module.attributes.pop(key, None) for key in (_VERSION, _WEIGHTS, _CHECKSUM)
    )
    _check_version(version.value.data if isinstance(version, IntegerAttr) else 1, name)
    unquote_host_part(module, lambda text: _parser(Document(text, f"{name}, host part")).module())
    format1.upgrade(module)
    verify(module)
    if isinstance(source, StringAttr):
        if Path(source.data).name != source.data:
            raise ModelError(f"{name} names weights outside its own folder: {source.data}")
        watch(source.data)
        _attach_file(module, folder / source.data, checksum, name)
    elif isinstance(source, DenseResourceAttr) and source.resource_handle.data in parser.resources:
        # Upstream's tools can leave resources out, and then the weights are only named.
        arrays = weights.read_resource(parser.resources.pop(source.resource_handle.data), name)
        weights.attach(module, arrays, "its resource", name)
    return module


def _parser(document: Document, unregistered: bool = False) -> TextParser:
    """Only reading needs the parser, and with it the dialects of every stage."""
    from nnopt.dialects.text import format1
    from nnopt.dialects.text.parser import TextParser

    context = new_context()
    for name in context.registered_dialect_names:
        context.get_dialect(name)
    format1.register_dialects(context)
    for kind in plugins.registry().ops.values():
        context.load_op(kind)
    return TextParser(context, document, unregistered)


def _check_version(version: int, name: str) -> None:
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{name} is in format {version}, and this nnopt reads up to {FORMAT_VERSION}; "
            "upgrade nnopt"
        )


def _attach_file(module: ModuleOp, path: Path, checksum: Attribute | None, name: str) -> None:
    if not path.is_file():
        raise ModelError(f"{name} keeps its weights in {path}, which is missing; copy both files")
    arrays = weights.read_file(path)
    if isinstance(checksum, StringAttr) and checksum.data != weights.checksum(arrays):
        raise ModelError(f"{path} is damaged, or was not written together with {name}")
    weights.attach(module, arrays, str(path), name)
