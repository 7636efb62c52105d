"""What `LanguageModel` needs of a file, whatever its format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnopt.runtime.callable import Model

if TYPE_CHECKING:
    from nnopt.language.vocabulary import Vocabulary


@dataclass(frozen=True)
class Decoder:
    model: Model
    """It keeps its KV cache as state, and its first output ends in the last token's logits."""
    longest: int | None
    """The model was made for texts of up to this many tokens, if the file says."""
    vocabulary: Callable[[], Vocabulary]
    """Reads the tokenizer, which a caller who brings token ids never needs."""
