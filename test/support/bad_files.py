"""The broken model files that people bring by accident.

Loading one must fail with a short message that, in lower case, holds one of its `mentions`.
"""

from __future__ import annotations

import hashlib
import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Builder = Callable[[Path], bytes]


@dataclass(frozen=True)
class Case:
    build: Builder
    model: str
    mentions: tuple[str, ...]

    def write(self, folder: Path) -> Path:
        path = folder / self.model
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.build(folder))
        return path


BAD_FILES: dict[str, Case] = {}


def case(*mentions: str, model: str = "model.onnx") -> Callable[[Builder], Builder]:
    """Register a builder, which is given the case's folder and returns the model's bytes."""

    def register(build: Builder) -> Builder:
        BAD_FILES[build.__name__] = Case(build, model, mentions)
        return build

    return register


def sound_model() -> onnx.ModelProto:
    """A valid Conv and Relu model for the cases to damage."""
    weights = np.random.default_rng(0).standard_normal((8, 3, 3, 3)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["x", "w"], ["features"], name="stem"),
            helper.make_node("Relu", ["features"], ["y"], name="act"),
        ],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 6, 6])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 8, 4, 4])],
        [numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return model


def serialized(model: onnx.ModelProto) -> bytes:
    return bytes(model.SerializeToString())


def with_weights_at(location: str) -> tuple[bytes, bytes]:
    """The sound model pointing at a separate weights file, and that file's contents."""
    model = sound_model()
    tensor = model.graph.initializer[0]
    weights = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", "0"), ("length", str(len(weights)))):
        tensor.external_data.add(key=key, value=value)
    return serialized(model), weights


@case("lfs")
def cloned_without_large_files(folder: Path) -> bytes:
    """The file is the Git LFS pointer to a model, not the model."""
    data = serialized(sound_model())
    lines = [
        "version https://git-lfs.github.com/spec/v1",
        f"oid sha256:{hashlib.sha256(data).hexdigest()}",
        f"size {len(data)}",
    ]
    return "".join(f"{line}\n" for line in lines).encode()


@case("truncated", "incomplete", "corrupt", "damaged", "cut short")
def download_stopped_halfway(folder: Path) -> bytes:
    """The file ends in the middle of its weights."""
    data = serialized(sound_model())
    return data[: len(data) // 2]


@case("html", "web page")
def server_error_saved(folder: Path) -> bytes:
    """A web server's error page was saved under the model's name."""
    return (
        b"<!DOCTYPE html>\n<html><head><title>404 Not Found</title></head>\n"
        b"<body><h1>Not Found</h1><p>There is nothing at this address.</p></body></html>\n"
    )


@case("empty", "0 bytes", "zero bytes")
def nothing_written(folder: Path) -> bytes:
    """The file has no bytes, which protobuf accepts as a model with no graph."""
    return b""


def _zipped(*names: str) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), bytes(8))
    return buffer.getvalue()


@case("torch.export.save")
def checkpoint_renamed(folder: Path) -> bytes:
    """A zip archive laid out like a PyTorch checkpoint was renamed instead of exported."""
    return _zipped("data.pkl", "data/0", "version")


@case("torchscript")
def torchscript_renamed(folder: Path) -> bytes:
    """The archive is laid out as `torch.jit.save` does it."""
    return _zipped("data.pkl", "constants.pkl", "version")


@case("unpack")
def still_zipped(folder: Path) -> bytes:
    """The download was not unpacked."""
    return _zipped("model.onnx")


@case("weights.bin")
def companion_file_left_behind(folder: Path) -> bytes:
    """The model was copied without the external data file that holds its weights."""
    return with_weights_at("weights.bin")[0]


@case("outside", "escape", "../weights.bin", model="export/model.onnx")
def companion_file_one_level_up(folder: Path) -> bytes:
    """The external data exists but lies outside the model's own folder, so it must not be read."""
    model, weights = with_weights_at("../weights.bin")
    (folder / "weights.bin").write_bytes(weights)
    return model


@case("fancyactivation")
def vendor_operator(folder: Path) -> bytes:
    """One node is a custom operator from a domain that has no implementation here."""
    model = sound_model()
    model.graph.node[1].op_type = "FancyActivation"
    model.graph.node[1].domain = "com.example"
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    return serialized(model)


@case("cycle", "cyclic", "circular", "topological")
def nodes_feed_each_other(folder: Path) -> bytes:
    """Two nodes each need the other's result, so there is no order to run them in."""
    model = sound_model()
    model.graph.node[1].input[0] = "mixed"
    model.graph.node.insert(1, helper.make_node("Add", ["features", "y"], ["mixed"], name="skip"))
    return serialized(model)


@case("channel", "shape")
def weights_do_not_fit_input(folder: Path) -> bytes:
    """The convolution's weights expect 3 input channels but the input has 4."""
    model = sound_model()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 4
    return serialized(model)


@case("opset", "operator set")
def exported_by_newer_tool(folder: Path) -> bytes:
    """The model asks for opset 99, whose operator meanings are not yet defined."""
    model = sound_model()
    model.opset_import[0].version = 99
    return serialized(model)
