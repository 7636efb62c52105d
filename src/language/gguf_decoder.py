"""A decoder from a GGUF file, which holds its tokenizer too."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnopt.compilation import compile_model
from nnopt.language.decoder import Decoder
from nnopt.options import Options
from nnopt.sources.gguf_file import read_gguf
from nnopt.sources.resolved import resolve

if TYPE_CHECKING:
    from nnopt.language.vocabulary import Vocabulary


def open_gguf(path: Path, options: Options) -> Decoder:
    metadata = read_gguf(path).metadata
    longest = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    model = compile_model(resolve(path, options.threads), options)
    return Decoder(model, longest if isinstance(longest, int) else None, lambda: _read(metadata))


def _read(metadata: Mapping[str, Any]) -> Vocabulary:
    from nnopt.language.gguf_vocabulary import vocabulary_of

    return vocabulary_of(metadata)
