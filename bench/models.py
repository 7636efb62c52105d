"""The real models, each fetched or built on first use into a cache outside the repository.

`python -m bench.models NAME` prints a model's path. `NNOPT_MODEL_CACHE` moves the cache.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Model:
    """An ONNX model, and the fixed shapes at which every runtime is given it.

    With no `shapes`, each runtime gets the shapes that the file declares.
    """

    name: str
    shapes: Shapes
    write: Callable[[Path], None]
    draw_inputs: Callable[[Shapes, np.random.Generator], Arrays]
    # The sizes that `shapes` gives to the file's symbolic dimensions; onnxruntime takes only these.
    dimensions: Mapping[str, int] = field(default_factory=dict)
    # Of a narrow model: the name of the float model that it was made from.
    original: str | None = None

    @property
    def is_cached(self) -> bool:
        return (_cache_folder() / f"{self.name}.onnx").exists()

    def path(self) -> Path:
        path = _cache_folder() / f"{self.name}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # An interrupted or concurrent build must not leave half a model under this name.
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch) / path.name
                self.write(draft)
                for companion in set(draft.parent.iterdir()) - {draft}:
                    companion.replace(path.with_name(companion.name))
                draft.replace(path)
        return path

    def inputs(self, seed: int = 0) -> Arrays:
        return self.draw_inputs(self.shapes, np.random.default_rng(seed))

    def with_open_shapes(self) -> "Model":
        """The inputs stay the same, but no runtime is told their shapes in advance."""

        def draw(shapes: Shapes, rng: np.random.Generator) -> Arrays:
            return self.draw_inputs(self.shapes, rng)

        return replace(self, shapes={}, dimensions={}, draw_inputs=draw)


def _cache_folder() -> Path:
    return Path(os.environ.get("NNOPT_MODEL_CACHE") or "~/.cache/nnopt/models").expanduser()


# The writers import what they need when called: the processes that measure memory import this
# module, and onnx or the hub's client would be charged to the runtime under test.


def _download(repository: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def _write_resnet(name: str, path: Path) -> None:
    from safetensors.numpy import load_file

    from bench.resnet import build_resnet

    weights = load_file(_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    path.write_bytes(build_resnet(name, weights).SerializeToString())


def _write_mobilenetv2(path: Path) -> None:
    from bench.mobilenet import build_mobilenetv2

    path.write_bytes(build_mobilenetv2().SerializeToString())


def _write_minilm(path: Path, file: str = "model.onnx") -> None:
    shutil.copyfile(_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), path)


def _write_quantized(name: str, path: Path) -> None:
    from bench.quantized_models import write_quantized

    samples = (MODELS[name].inputs(seed) for seed in range(1, 1 + _CALIBRATION_SAMPLES))
    write_quantized(MODELS[name].path(), samples, path)


def _write_narrow(name: str, form: str, path: Path) -> None:
    from bench import narrow_forms

    getattr(narrow_forms, f"write_{form}")(MODELS[name].path(), path)


def _write_piper(path: Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(_download("rhasspy/piper-voices", voice), path)


def _write_batched(name: str, path: Path) -> None:
    import onnx

    model = onnx.load(MODELS[name].path())
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = _BATCH
    onnx.save(model, path)


def _exported(writer: str, **options: object) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        from bench import torch_exports

        getattr(torch_exports, writer)(path, **options)

    return write


def _draw_image(shapes: Shapes, rng: np.random.Generator) -> Arrays:
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _draw_sentence(shapes: Shapes, rng: np.random.Generator) -> Arrays:
    """Random words in BERT's vocabulary, then padding, so that the mask affects the result."""
    start, separator, first_word, vocabulary = 101, 102, 1000, 30522
    shape = shapes["input_ids"]
    length = shape[1] * 7 // 8
    ids = rng.integers(first_word, vocabulary, shape, np.int64)
    ids[:, 0], ids[:, length - 1], ids[:, length:] = start, separator, 0
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).astype(np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
    }


def _draw_text(shapes: Shapes, rng: np.random.Generator) -> Arrays:
    """Random tokens of GPT-2's vocabulary, and any cached keys and values."""
    return _draw_image(shapes, rng) | {"input_ids": rng.integers(0, 50257, shapes["input_ids"])}


def _draw_phonemes(shapes: Shapes, rng: np.random.Generator) -> Arrays:
    """The scales are those of the noise, the duration and the duration's noise."""
    return {
        "input": rng.integers(1, 130, shapes["input"]),
        "input_lengths": np.array([shapes["input"][1]]),
        "scales": np.array([0, 1, 0], np.float32),
    }


_IMAGE = {"input": (1, 3, 224, 224)}
_SENTENCE = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))
_SENTENCE_DIMENSIONS = {"batch_size": 1, "sequence_length": 128}
_TEXT = {"input_ids": (1, 128)}
_DECODING = {"input_ids": (1, 1)} | {
    f"past.{layer}.{part}": (1, 12, 64, 64) for layer in range(6) for part in ("key", "value")
}
_PHONEMES = {"input": (1, 60), "input_lengths": (1,), "scales": (3,)}

_BATCH = 8
_CALIBRATION_SAMPLES = 8

BENCHMARKED = (
    *("resnet18", "resnet50", "mobilenetv2", "minilm", "vit", "whisper-encoder", "distilgpt2"),
    *("distilgpt2-cache", "resnet18-b8", "mobilenetv2-b8", "minilm-b8"),
    *("resnet50-int8", "mobilenetv2-int8", "minilm-int8"),
)
"""The benchmark's default."""

MODELS: dict[str, Model] = {
    model.name: model
    for model in (
        Model("resnet18", _IMAGE, partial(_write_resnet, "resnet18"), _draw_image),
        Model("resnet50", _IMAGE, partial(_write_resnet, "resnet50"), _draw_image),
        Model("mobilenetv2", _IMAGE, _write_mobilenetv2, _draw_image),
        Model("minilm", _SENTENCE, _write_minilm, _draw_sentence, _SENTENCE_DIMENSIONS),
        Model("bert", _SENTENCE, _exported("write_bert"), _draw_sentence, _SENTENCE_DIMENSIONS),
        Model("vit", {"pixel_values": (1, 3, 224, 224)}, _exported("write_vit"), _draw_image),
        Model(
            "whisper-encoder",
            {"input_features": (1, 80, 3000)},
            _exported("write_whisper_encoder"),
            _draw_image,
        ),
        Model("distilgpt2", _TEXT, _exported("write_distilgpt2", dynamo=True), _draw_text),
        Model("distilgpt2-traced", _TEXT, _exported("write_distilgpt2", dynamo=False), _draw_text),
        Model(
            "distilgpt2-cache",
            _DECODING,
            _exported("write_distilgpt2_with_cache"),
            _draw_text,
            {"tokens": 1, "past": 64},
        ),
        Model("piper", _PHONEMES, _write_piper, _draw_phonemes, {"batch_size": 1, "phonemes": 60}),
    )
}
MODELS |= {
    f"{model.name}-b{_BATCH}": Model(
        f"{model.name}-b{_BATCH}",
        {name: (_BATCH, *shape[1:]) for name, shape in model.shapes.items()},
        partial(_write_batched, model.name),
        model.draw_inputs,
        model.dimensions,
    )
    for model in map(MODELS.__getitem__, ("resnet18", "resnet50", "mobilenetv2", "minilm"))
}
MODELS |= {
    f"{name}-int8": replace(MODELS[name], name=f"{name}-int8", write=write, original=name)
    for name, write in {
        "resnet18": partial(_write_quantized, "resnet18"),
        "resnet50": partial(_write_quantized, "resnet50"),
        "mobilenetv2": partial(_write_quantized, "mobilenetv2"),
        "minilm": partial(_write_minilm, file="model_quantized.onnx"),
    }.items()
}
MODELS |= {
    f"minilm-{form}": replace(
        MODELS["minilm"],
        name=f"minilm-{form}",
        write=partial(_write_narrow, "minilm", form),
        original="minilm",
    )
    for form in ("uint8", "fp16", "q4f16")
}
MODELS |= {
    f"{name}-dynamic": replace(
        MODELS[name],
        name=f"{name}-dynamic",
        write=partial(_write_narrow, name, "dynamic"),
        original=name,
    )
    for name in ("minilm", "bert", "vit")
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.models", description="Fetch or build a model and print its path."
    )
    parser.add_argument("name", choices=MODELS)
    print(MODELS[parser.parse_args().name].path())


if __name__ == "__main__":
    main()
