"""A decoder from an ONNX export, as Optimum and the builder of onnxruntime-genai write one."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnopt.cache.entries import ModelCache
from nnopt.compilation import compile_model
from nnopt.errors import ModelError, UnsupportedError
from nnopt.language.decoder import Decoder
from nnopt.options import Fixed, Options
from nnopt.sources.resolved import ResolvedSource, resolve

if TYPE_CHECKING:
    from nnopt.language.vocabulary import Vocabulary

_MODEL_FILES = ("model.onnx", "decoder_model_merged.onnx")
_TYPICAL_LENGTH = 256
_LAST_POSITION = "last-position{output=logits}"


def open_onnx(path: Path, options: Options) -> Decoder:
    """`path` is a folder, or one of its models. That may lie in a subfolder named `onnx`."""
    home = path if path.is_dir() else path.parent
    folder = _Folder(home.parent if home.name == "onnx" and not _has_tokenizer(home) else home)
    source = resolve(folder.model_file() if path.is_dir() else path, options.threads)
    plan = ModelCache(source, options).remember("decoder", lambda: _plan(source, options))
    heads = dict.fromkeys(plan["head_sizes"], folder.head_size) if plan["head_sizes"] else {}
    fixed = Fixed.checked(
        dims=plan["ones"] | heads,
        outputs=["logits"],
        state="auto",
        typical=plan["typical"],
    )
    model = compile_model(source, replace(options, passes=plan["passes"], fixed=fixed))
    longest = folder.setting("context_length", "max_position_embeddings", "n_positions")
    return Decoder(model, longest if isinstance(longest, int) else None, folder.vocabulary)


def _plan(source: ResolvedSource, options: Options) -> dict[str, Any]:
    """Finds which dimensions one text fixes. This loads the compiler, so its result is cached."""
    from nnopt.compilation import readers
    from nnopt.passes.registry import level_passes

    header = readers.read_header(source)
    shapes = {name: shape for name, shape, _ in header.get("inputs", ())}
    caches = [shape for name, shape in shapes.items() if name.startswith("past")]
    if "encoder_hidden_states" in shapes:
        raise UnsupportedError(f"{source.path} needs an encoder; run both with nnopt.compile")
    if "input_ids" not in shapes or not caches or all(x[0] != "logits" for x in header["outputs"]):
        raise ModelError(
            f"{source.path} is not a decoder with a KV cache, which takes 'input_ids' and inputs "
            "named 'past...' and gives 'logits'; export it for text-generation-with-past"
        )

    def named(*sizes: object) -> list[str]:
        return sorted({size for size in sizes if isinstance(size, str)})

    assert isinstance(options.passes, int)
    return {
        "ones": dict.fromkeys(named(*shapes["input_ids"][:1]), 1),
        "head_sizes": named(*(shape[3] for shape in caches if len(shape) == 4)),
        "typical": dict.fromkeys(named(*shapes["input_ids"][1:]), _TYPICAL_LENGTH),
        "passes": ",".join([_LAST_POSITION, *level_passes(options.target, options.passes)]),
    }


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists()


@dataclass(frozen=True)
class _Folder:
    path: Path

    def model_file(self) -> Path:
        stated = self.setting("filename")
        names = [stated] if isinstance(stated, str) else _MODEL_FILES
        places = [self.path / inner / name for inner in ("", "onnx") for name in names]
        if found := next(filter(Path.is_file, places), None):
            return found
        match sorted([*self.path.glob("*.onnx"), *self.path.glob("onnx/*.onnx")]):
            case [only]:
                return only
            case []:
                raise ModelError(f"{self.path} holds no ONNX decoder; give a .gguf or .onnx file")
            case several:
                listed = ", ".join(file.name for file in several)
                raise ModelError(f"{self.path} holds several models; give one of {listed}")

    def setting(self, *keys: str) -> Any:
        values = (x.get(key) for x in self._settings for key in keys)
        return next((value for value in values if value is not None), None)

    @property
    def head_size(self) -> int:
        width, heads = self.setting("hidden_size"), self.setting("num_attention_heads")
        if size := self.setting("head_size", "head_dim") or (heads and (width or 0) // heads):
            return int(size)
        raise ModelError(
            f"the model leaves the size of its heads open, and {self.path} has no config.json or "
            "genai_config.json that gives it; copy that file from the export"
        )

    def vocabulary(self) -> Vocabulary:
        from nnopt.language.vocabulary import Vocabulary, tokenizers

        if not _has_tokenizer(self.path):
            raise ModelError(
                f"{self.path} has no tokenizer.json, so the model takes only token ids"
            )
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._text("tokenizer.json"))
        except Exception as error:  # The package raises plain exceptions.
            raise ModelError(f"{self.path / 'tokenizer.json'} is damaged: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        config = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        spelled = {k: x.get("content") if isinstance(x, dict) else x for k, x in config.items()}
        named = {k: x for k, x in spelled.items() if k.endswith("_token") and isinstance(x, str)}
        stated = self.setting("eos_token_id")
        ends = [*(stated if isinstance(stated, list) else [stated])]
        ends.append(tokenizer.token_to_id(named.get("eos_token", "")))
        template = self._text("chat_template.jinja") or config.get("chat_template")
        if isinstance(template, list):
            template = next((x["template"] for x in template if x["name"] == "default"), None)
        known_ends = frozenset(number for number in ends if number is not None)
        return Vocabulary(tokenizer, tokenizer.get_vocab_size(), known_ends, template, named)

    @cached_property
    def _settings(self) -> list[dict[str, Any]]:
        """The files that say most about generating come first."""
        genai = self._json("genai_config.json").get("model", {})
        others = map(self._json, ("generation_config.json", "config.json"))
        return [genai.get("decoder", {}), genai, *others]

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._text(name) or "{}"))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.path / name} is damaged: {error}") from error

    def _text(self, name: str) -> str:
        try:
            return (self.path / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return ""
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {self.path / name}: {error}") from error
