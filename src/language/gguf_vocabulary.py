"""Building a tokenizer from a GGUF file's metadata, which gives the same ids as llama.cpp."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnopt.errors import ModelError, UnsupportedError
from nnopt.language.vocabulary import Vocabulary, tokenizers

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
"""These are kinds of token. Each is matched whole, before the rest of a text is split."""

_END_KEYS = ("eos", "eot", "eom")
_END_TEXTS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "</s>")
"""A file names one end token, though a chat model may end a turn with another."""

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level tokenizer cuts a text into words. A file gives only the name of its way."""

    patterns: tuple[str, ...]
    is_llama3: bool = False
    """Then a word that is a token needs no merges, and a text begins with a start token."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"


def _words_and_digits(most: int) -> tuple[str]:
    endings = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
    signs = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    return (rf"{endings}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{most}}}|{signs}|{_BLANKS}",)


_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "smaug-bpe": _Splitting(_words_and_digits(3)),
    "tekken": _Splitting((_CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS,), True),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), _Splitting(_words_and_digits(3), True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_words_and_digits(1))),
}


def vocabulary_of(metadata: Mapping[str, Any]) -> Vocabulary:
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if not isinstance(texts := settings.get("tokens"), list):
        raise ModelError("the file has no tokenizer, so it takes only token ids")
    try:
        return _vocabulary(settings, texts)
    except UnsupportedError:
        raise
    except Exception as error:  # The package raises plain exceptions for tables that do not fit.
        raise ModelError(f"the file's tokenizer is damaged: {error}") from error


def _vocabulary(settings: Mapping[str, Any], texts: Sequence[str]) -> Vocabulary:
    ids = {text: number for number, text in enumerate(texts)}
    if (kind := settings.get("model")) == "llama":
        tokenizer, starts = _sentence_pieces(settings, ids), True
    elif kind != "gpt2":
        raise UnsupportedError(
            f"the tokenizer model '{kind}' is not supported, only gpt2 and llama"
        )
    elif splitting := _SPLITTINGS.get(name := settings.get("pre", "default")):
        tokenizer, starts = _byte_pairs(settings, ids, len(texts), splitting), splitting.is_llama3
    else:
        known = ", ".join(_SPLITTINGS)
        raise UnsupportedError(f"the pre-tokenizer '{name}' is not supported, only {known}")

    kinds = zip(texts, settings.get("token_type", [0] * len(texts)), strict=True)
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(text, normalized=False, special=kind != _USER_DEFINED)
            for text, kind in kinds
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    roles = {role: settings.get(f"{role}_token_id") for role in ("bos", *_END_KEYS)}
    given = {role: int(number) for role, number in roles.items() if number is not None}
    frame = ["bos"] * bool(settings.get("add_bos_token", starts) and "bos" in given) + ["$A"]
    frame += ["eos"] * bool(settings.get("add_eos_token") and "eos" in given)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=frame, special_tokens=list(given.items())
    )
    ends = {given.get(role) for role in _END_KEYS} | {ids.get(text) for text in _END_TEXTS}
    return Vocabulary(
        tokenizer,
        len(texts),
        frozenset(number for number in ends if number is not None),
        settings.get("tokenizer.chat_template"),
        {f"{role}_token": texts[number] for role, number in given.items()},
    )


def _byte_pairs(
    settings: Mapping[str, Any], ids: dict[str, int], size: int, splitting: _Splitting
) -> tokenizers.Tokenizer:
    cutters = tokenizers.pre_tokenizers
    # A byte with no token still parts its neighbours, so it gets an id past the model's own.
    missing = (byte for byte in sorted(cutters.ByteLevel.alphabet()) if byte not in ids)
    extended = ids | {byte: number for number, byte in enumerate(missing, size)}
    merges = [tuple(merge.split(" ")) for merge in settings["merges"]]
    model = tokenizers.models.BPE(extended, merges, ignore_merges=splitting.is_llama3)
    tokenizer = tokenizers.Tokenizer(model)
    splits = [cutters.Split(tokenizers.Regex(x), "isolated") for x in splitting.patterns]
    as_bytes = cutters.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = cutters.Sequence([*splits, as_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _sentence_pieces(settings: Mapping[str, Any], ids: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the best token, as merges in order do."""
    scores = settings["scores"].tolist()
    ranked = sorted(ids, key=lambda text: -scores[ids[text]])
    merges = [pair for text in ranked for pair in _halves(text, ids)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    changes, decoders = tokenizers.normalizers, tokenizers.decoders
    lead = [changes.Prepend(_SPACE)] * bool(settings.get("add_space_prefix", True))
    tokenizer.normalizer = changes.Sequence([*lead, changes.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def _halves(text: str, ids: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """The longest first half comes first, since among equals SentencePiece joins from the left."""
    pairs = ((text[:cut], text[cut:]) for cut in range(len(text) - 1, 0, -1))
    return (pair for pair in pairs if pair[0] in ids and pair[1] in ids)
