"""PyTorch models of the benchmark's architectures with seeded weights, which need no network."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.models import MODELS, Arrays


class _Positional(torch.nn.Module):
    """Takes the inputs in order, and gives the first field of the model's result."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(*inputs)[0]


def _resnet(cut_down: bool, **shape: Any) -> torch.nn.Module:
    config = transformers.ResNetConfig(num_labels=1000, **shape)
    if cut_down:
        config = transformers.ResNetConfig(**shape | {"depths": [1, 1], "hidden_sizes": [64, 128]})
    return transformers.ResNetForImageClassification(config)


def _minilm(cut_down: bool) -> torch.nn.Module:
    config = transformers.BertConfig(
        hidden_size=384,
        num_hidden_layers=1 if cut_down else 6,
        num_attention_heads=12,
        intermediate_size=1536,
    )
    return transformers.BertModel(config, add_pooling_layer=False)


_BUILDERS = {
    "resnet18": partial(
        _resnet, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "resnet50": _resnet,
    "minilm": _minilm,
}


def build(name: str, cut_down: bool = False) -> torch.nn.Module:
    """`cut_down` keeps only a few layers, so that a CPU can stand in for the GPU."""
    torch.manual_seed(0)
    return _Positional(_BUILDERS[name](cut_down)).eval()


def inputs(name: str, cut_down: bool = False) -> Arrays:
    model = MODELS[name]
    if cut_down:
        shape = (1, 16) if name == "minilm" else (1, 3, 32, 32)
        model = replace(model, shapes=dict.fromkeys(model.shapes, shape))
    return model.inputs()


def export(name: str, folder: Path, cut_down: bool = False) -> Path:
    """What `build` gives, with the inputs of the benchmark's model of that name."""
    feeds, path = inputs(name, cut_down), folder / f"{name}.onnx"
    examples = tuple(map(torch.from_numpy, feeds.values()))
    options: dict[str, Any] = {"input_names": list(feeds), "output_names": ["output"]}
    if name == "minilm":  # As in the published file, the batch and the length stay open.
        examples = tuple(x[:, :9].repeat(2, 1) for x in examples)
        options["dynamic_shapes"] = (({0: "batch_size", 1: "sequence_length"},) * len(feeds),)
    torch.onnx.export(build(name, cut_down), examples, path, verbose=False, **options)
    return path
