"""Reading protobuf files, and cutting TensorFlow's long error messages down to their cause."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from nnopt.errors import ModelError
from nnopt.sources import text_encoding

_CAUSE_WIDTH = 160


def read_message(path: Path, kind: Any) -> Any:
    return parse_message(path.read_bytes(), kind, str(path))


def parse_message(data: bytes, kind: Any, name: str) -> Any:
    """A message of the class `kind`, from its binary form or its text."""
    try:
        head = data[:4096].decode(text_encoding(data), "replace")
        if re.search(r"[\x00-\x08\x0e-\x1f]", head):  # Tags, which text never holds.
            return kind.FromString(data)
        return text_format.Parse(data.decode(text_encoding(data)), kind())
    except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        place = f" (line {error.GetLine()})" if isinstance(error, text_format.ParseError) else ""
        raise ModelError(
            f"{name} is truncated or damaged{place}, or is not a TensorFlow {kind.__name__}; "
            "copy or export it again"
        ) from error


def cause_of(error: BaseException) -> str:
    """The first sentence of the innermost message. Keras wraps it once for each layer."""
    while inner := error.__cause__ or (not error.__suppress_context__ and error.__context__):
        error = inner
    text = re.sub(r"\x1b\[\d+m|\{\{.*?\}\}|Exception encountered when .*", "", str(error)).strip()
    sentence = re.split(r"\.\s|\n", text)[0].removesuffix(".")
    return textwrap.shorten(sentence, _CAUSE_WIDTH, placeholder=" ...") or type(error).__name__
