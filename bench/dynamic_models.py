"""Models that nnopt was not tuned for, with the dynamic shapes that their files leave open."""

import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from bench.models import Arrays, Model, Shapes

MODEL_TOLERANCE = 1e-3
"""The relative L2 error against onnxruntime that a whole model with random weights may have."""


@dataclass(frozen=True)
class Architecture(Model):
    """A model whose writer also saves its inputs."""

    def inputs(self, seed: int = 0) -> Arrays:
        return dict(np.load(self.path().with_suffix(".npz")))


@dataclass(frozen=True)
class ModelFile(Architecture):
    """A model that lies outside the cache, with its inputs in an `.npz` file beside it."""

    file: Path = field(kw_only=True)

    @staticmethod
    def at(file: Path) -> "ModelFile":
        return ModelFile(file.stem, {}, partial(shutil.copy, file), _draw_nothing, file=file)

    def path(self) -> Path:
        return self.file


def _draw_nothing(shapes: Shapes, rng: np.random.Generator) -> Arrays:
    return {}


def _export(name: str, path: Path) -> None:
    from bench import architectures

    architectures.export(name, path)


def write_wavenet(path: Path, blocks: int = 30) -> None:
    """Residual blocks of unpadded, dilated convolutions, each added to its cropped input."""
    from onnx import TensorProto, helper, numpy_helper, save

    rng, nodes = np.random.default_rng(0), []
    constants = {"end": np.array([2**63 - 1]), "axis": np.array([2])}
    for n in range(blocks):
        dilation = 2 ** (n % 8)
        constants[f"w{n}"] = rng.standard_normal((16, 16, 2), np.float32) / 9
        constants[f"d{n}"] = np.array([dilation])
        nodes += [
            helper.make_node("Conv", [f"x{n}", f"w{n}"], [f"c{n}"], dilations=[dilation]),
            helper.make_node("Slice", [f"x{n}", f"d{n}", "end", "axis"], [f"s{n}"]),
            helper.make_node("Add", [f"c{n}", f"s{n}"], [f"x{n + 1}"]),
        ]
    graph = helper.make_graph(
        nodes,
        "wavenet",
        [helper.make_tensor_value_info("x0", TensorProto.FLOAT, [1, 16, "time"])],
        [helper.make_tensor_value_info(f"x{blocks}", TensorProto.FLOAT, [1, 16, None])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)
    np.savez(path.with_suffix(".npz"), x0=rng.standard_normal((1, 16, 3000), np.float32))


_NAMES = (
    *("t5-encoder", "detr", "smollm2", "yolo", "convnext", "segformer", "superres"),
    *("conformer", "deberta", "llama-decode", "llama-prefill", "swin", "unet"),
)
_WRITERS = {name: partial(_export, name) for name in _NAMES} | {"wavenet": write_wavenet}

DYNAMIC_MODELS: dict[str, Model] = {
    name: Architecture(name, {}, write, _draw_nothing) for name, write in _WRITERS.items()
}
