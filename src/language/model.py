"""`nnopt.LanguageModel`: a compiled decoder, and the one text that it is working on."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from nnopt.errors import InputError, UnsupportedError, UsageError
from nnopt.language.decoder import Decoder
from nnopt.language.sampling import Sampler, checked_count
from nnopt.options import Options
from nnopt.sources.sniff import Format, sniff
from nnopt.support.api_calls import api_call

if TYPE_CHECKING:
    from nnopt.language.vocabulary import Vocabulary

Logits = npt.NDArray[np.float32]

CHUNK = 512
"""A prompt is read this many tokens at a time, which bounds the memory for its activations."""

TEMPERATURE, TOP_K, TOP_P = 0.8, 40, 0.95


class LanguageModel:
    """Generates text from a GGUF file, or from a folder with an ONNX decoder and its tokenizer.

    It holds one text of up to `context` tokens, or of fewer if the model was made for fewer.
    """

    @api_call()
    def __init__(
        self,
        source: str | os.PathLike[str],
        threads: int | None = None,
        context: int = 4096,
        target: str = "cpu",
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise UsageError(f"a language model is given by its path, not {type(source).__name__}")
        if not checked_count("context", context):
            raise UsageError(f"context is a number of tokens from 1 up, not {context!r}")
        self._decoder = _open(Path(source), Options.from_keywords(target=target, threads=threads))
        self.model = self._decoder.model
        self.context = min(int(context), self._decoder.longest or context)
        self.reset()

    @property
    def tokens(self) -> list[int]:
        """The tokens that the model has read since the last reset."""
        return list(self._tokens)

    def reset(self) -> None:
        """Forget the text so far."""
        self._stream, self._tokens = self.model.stream(), list[int]()
        self._generation: object = None

    def eval(self, tokens: Sequence[int]) -> Logits:
        """Append token ids, and give the logits of the token after them.

        A call that fails appends nothing.
        """
        logits = self._append(self._checked(tokens, len(self._tokens)))
        self._generation = None
        return logits

    def tokenize(self, text: str) -> list[int]:
        """Give the ids that `generate` would read for this text, with any start token."""
        return self._vocabulary.encode(text)

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Give the text of token ids, without the control tokens."""
        return self._vocabulary.decode(self._ids(tokens).tolist())

    def generate(
        self,
        prompt: str,
        max_tokens: int | None = None,
        temperature: float = TEMPERATURE,
        top_k: int | None = TOP_K,
        top_p: float = TOP_P,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Start a new text, and yield its continuation piece by piece, until the model ends it."""
        sampler, tokens = Sampler(temperature, top_k, top_p, seed), self.tokenize(prompt)
        following = self._continuation(tokens, max_tokens, sampler, resumes=False)
        return self._vocabulary.pieces(following, tokens)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        temperature: float = TEMPERATURE,
        top_k: int | None = TOP_K,
        top_p: float = TOP_P,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yield the answer to a whole conversation, whose messages have a role and a content."""
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not is_list or not all(isinstance(x, Mapping) and "role" in x for x in messages):
            raise UsageError("messages is a list such as [{'role': 'user', 'content': 'Hello'}]")
        sampler, vocabulary = Sampler(temperature, top_k, top_p, seed), self._vocabulary
        tokens = vocabulary.encode(vocabulary.chat_prompt(messages), frames=False)
        return vocabulary.pieces(self._continuation(tokens, max_tokens, sampler, resumes=True), ())

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._decoder.vocabulary()

    def _continuation(
        self, prompt: list[int], most: int | None, sampler: Sampler, resumes: bool
    ) -> Iterator[int]:
        """This checks its arguments at once, and computes only as its tokens are asked for."""
        ids, ends = self._checked(prompt, 0), self._vocabulary.ends

        def tokens() -> Iterator[int]:
            # The next turn of a chat begins with all that has been read, so that need not be again.
            held = len(self._tokens)
            if not (resumes and held < len(prompt) and prompt[:held] == self._tokens):
                self.reset()
            self._generation = own = object()
            logits = self._append(ids[len(self._tokens) :])
            while (token := sampler.pick(logits)) not in ends:
                yield token
                if self._generation is not own:
                    raise UsageError("the model has gone on to another text since this one began")
                logits = self._append(self._checked([token], len(self._tokens)))

        return itertools.islice(tokens(), checked_count("max_tokens", most))

    def _ids(self, tokens: Sequence[int]) -> npt.NDArray[np.int64]:
        try:
            ids = np.asarray(tokens)
        except ValueError:
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError("tokens are a flat list of whole numbers, as `tokenize` gives")
        size = self.model.outputs[0].shape[-1]
        for token in ids[(ids < 0) | (ids >= (size if isinstance(size, int) else 1 << 31))][:1]:
            raise InputError(f"there is no token {token}; the model has {size}")
        return ids.astype(np.int64)

    def _checked(self, tokens: Sequence[int], held: int) -> npt.NDArray[np.int64]:
        if not len(ids := self._ids(tokens)):
            raise InputError("there is no token to read; the prompt must not be empty")
        if held + len(ids) > self.context:
            is_limit = self.context == self._decoder.longest
            advice = "the model was made for no more" if is_limit else "give a larger context"
            raise InputError(
                f"the context is full: it holds {self.context} tokens, and the text would have "
                f"{held + len(ids)}; shorten the text or start a new one, or else {advice}"
            )
        return ids

    def _append(self, ids: npt.NDArray[np.int64]) -> Logits:
        # A copy costs nothing, and keeps the state from before the first of several chunks.
        stream = copy.copy(self._stream) if len(ids) > CHUNK else self._stream
        for start in range(0, len(ids), CHUNK):
            inputs = self._inputs(ids[start : start + CHUNK], len(self._tokens) + start)
            logits, *_ = stream.run(inputs).values()
        self._stream = stream
        self._tokens += ids.tolist()
        return np.asarray(logits[0, -1], np.float32)

    def _inputs(self, ids: npt.NDArray[np.int64], held: int) -> dict[str, object]:
        inputs: dict[str, object] = {}
        for spec in self.model.inputs:
            match spec.name:
                case "input_ids":
                    inputs[spec.name] = ids[None].astype(spec.dtype)
                case "attention_mask":
                    inputs[spec.name] = np.ones((1, held + len(ids)), spec.dtype)
                case "position_ids":
                    inputs[spec.name] = np.arange(held, held + len(ids), dtype=spec.dtype)[None]
                case "use_cache_branch":
                    inputs[spec.name] = np.array([held > 0])
                case _:
                    raise UnsupportedError(f"nnopt cannot tell what to give as '{spec.name}'")
        return inputs


def _open(path: Path, options: Options) -> Decoder:
    kind = Format.ONNX if path.is_dir() else sniff(path)
    if kind == Format.GGUF:
        from nnopt.language.gguf_decoder import open_gguf

        return open_gguf(path, options)
    if kind == Format.ONNX:
        from nnopt.language.onnx_decoder import open_onnx

        return open_onnx(path, options)
    raise UsageError(f"{path} is no language model; give a .gguf file, or an ONNX decoder's folder")
