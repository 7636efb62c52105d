"""Turning text into tokens and back, with the `tokenizers` package, and writing out a chat."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from nnopt.errors import InputError, ModelError, UsageError

try:
    import tokenizers as tokenizers
    from jinja2.sandbox import ImmutableSandboxedEnvironment
except ImportError as error:
    raise UsageError(f"text needs the {error.name} package: pip install 'nnopt[llm]'") from error

_BROKEN = "\N{REPLACEMENT CHARACTER}"
"""A tokenizer writes this for bytes that are not, or not yet, a whole character."""


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: tokenizers.Tokenizer
    size: int
    """A token from here on stands for a byte that the model has no token for, and is left out."""
    ends: frozenset[int]
    """Each of these tokens ends a text."""
    template: str | None
    named_tokens: Mapping[str, str]
    """A chat template may use these, such as `bos_token`."""

    def encode(self, text: str, frames: bool = True) -> list[int]:
        """With `frames`, the tokens that the model expects around every text are added."""
        if not isinstance(text, str):
            raise UsageError(f"a text is a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at position {error.start}") from None
        tokens = self.tokenizer.encode(text, add_special_tokens=frames).ids
        return [token for token in tokens if token < self.size]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens))

    def pieces(self, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """Yields text as soon as it is whole. One character may take several tokens.

        Each piece is decoded after some whole text, without which it could lose a leading space.
        """
        lead = next(([x] for x in reversed(before) if _is_whole(self.decode([x]))), list[int]())
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            known, text = self.decode(lead), self.decode(lead + waiting)
            # One stray byte spoils a whole run of byte tokens, which may reach back into the lead.
            piece = text[len(known) :] if text.startswith(known) else self.decode(waiting)
            if _is_whole(piece):
                yield piece
                lead, waiting = waiting, []

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The template comes with the model, so it runs in a sandbox."""
        if self.template is None:
            raise UsageError("the model has no chat template; use generate, without --chat")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        try:
            template = environment.from_string(self.template)
            names = {**self.named_tokens, "messages": messages, "add_generation_prompt": True}
            return str(template.render(names))
        except InputError:
            raise
        except Exception as error:  # A template can fail in any way that Python can.
            raise ModelError(f"the model's chat template fails: {error}") from error


def _is_whole(text: str) -> bool:
    return bool(text) and not text.endswith(_BROKEN)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")
