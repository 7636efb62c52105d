"""Transformers exported from PyTorch, as their users export them. Needs the `export` extra."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers


class _Named(torch.nn.Module):
    """Calls a model with one keyword argument, and gives one field of its result."""

    def __init__(self, model: torch.nn.Module, argument: str, field: str, **fixed: Any) -> None:
        super().__init__()
        self.model, self.argument, self.field, self.fixed = model, argument, field, fixed

    def forward(self, x: torch.Tensor) -> Any:
        return getattr(self.model(**{self.argument: x}, **self.fixed), self.field)


class _WithCache(torch.nn.Module):
    """A decoder that takes its keys and values as tensors, and gives them back one step longer."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> tuple[Any, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(input_ids=input_ids, past_key_values=cache, use_cache=True).logits
        return (logits, *(x for layer in cache.layers for x in (layer.keys, layer.values)))


class _Encoder(torch.nn.Module):
    """A text encoder with the inputs and the output that Optimum gives it."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]


def _export(module: _Named, example: torch.Tensor, path: Path, dynamo: bool = True) -> None:
    names = {"input_names": [module.argument], "output_names": [module.field]}
    with warnings.catch_warnings():
        # Users still bring files from the deprecated exporter, and tests make its warning an error.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(module.eval(), (example,), path, dynamo=dynamo, verbose=False, **names)


def write_vit(path: Path) -> None:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    _export(_Named(model, "pixel_values", "logits"), torch.zeros(1, 3, 224, 224), path)


def write_bert(path: Path) -> None:
    model = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    torch.onnx.export(
        _Encoder(model).eval(),
        tuple(torch.ones(2, 16, dtype=torch.int64) for _ in names),
        path,
        input_names=names,
        output_names=["last_hidden_state"],
        dynamic_shapes=[{0: "batch_size", 1: "sequence_length"} for _ in names],
        verbose=False,
    )


def write_whisper_encoder(path: Path) -> None:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    _export(_Named(encoder, "input_features", "last_hidden_state"), torch.zeros(1, 80, 3000), path)


def _distilgpt2() -> Any:
    return transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")


def write_distilgpt2(path: Path, dynamo: bool) -> None:
    tokens = torch.zeros(1, 128, dtype=torch.int64)
    # Without a mask the model looks for packed sequences, with an op that tracing cannot export.
    mask = {} if dynamo else {"attention_mask": torch.ones_like(tokens)}
    _export(
        _Named(_distilgpt2(), "input_ids", "logits", use_cache=False, **mask), tokens, path, dynamo
    )


def write_distilgpt2_with_cache(path: Path) -> None:
    model = _distilgpt2()
    config = model.config
    parts = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    past = [torch.zeros(1, config.n_head, 5, config.n_embd // config.n_head) for _ in parts]
    torch.onnx.export(
        _WithCache(model).eval(),
        (torch.zeros(1, 3, dtype=torch.int64), past),
        path,
        input_names=["input_ids", *(f"past.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({1: "tokens"}, [{2: "past"} for _ in parts]),
        verbose=False,
    )
