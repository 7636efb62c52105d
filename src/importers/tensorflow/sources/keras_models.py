"""Loading `.keras` and `.h5` files in safe mode, and tracing Keras models for inference."""

from __future__ import annotations

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.tensorflow.library import keras, tensorflow
from nnopt.importers.tensorflow.sources import keras2_models
from nnopt.importers.tensorflow.sources.frozen import Frozen
from nnopt.importers.tensorflow.sources.functions import distinct, freeze_function, keys_of
from nnopt.importers.tensorflow.sources.keras2_layers import decoded, lost_settings
from nnopt.importers.tensorflow.sources.messages import cause_of
from nnopt.importers.tensorflow.sources.time_distributed import tracing_every_time_step
from nnopt.names import spelled
from nnopt.sources.sniff import HDF5_SIGNATURE
from nnopt.support.files import Watch

_WAY_OUT = "load it yourself, and pass the model to nnopt.compile or export it as a SavedModel"


def freeze_keras_file(path: Path, wanted: Sequence[str], watch: Watch) -> Frozen:
    with path.open("rb") as file:
        suffix = ".h5" if file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE else ".keras"
    config, version = _read_config(path, suffix)
    entries = list(_entries(config))
    # Only Keras 3 writes these two keys.
    is_keras_2 = (
        suffix == ".h5"
        and version < "3"
        and not any("args" in x or "batch_shape" in x for x in entries)
    )
    if names := [f"'{x.get('name')}'" for x in entries if _holds_code(x)]:
        raise UnsupportedError(
            f"{path} holds Python code in the Lambda layer{'s' * (len(names) > 1)} "
            f"{', '.join(reversed(names))}, which safe mode does not run; "
            f"if you trust the file, {keras2_models.WAY_OUT if is_keras_2 else _WAY_OUT}"
        )
    if _uses_custom_objects(entries):
        watch(None)
    if suffix == ".keras" and version.startswith("2.") and (changed := _redefined(entries)):
        raise UnsupportedError(
            f"Keras 2 wrote {path}, and Keras 3 gives another meaning to {changed}; "
            f"{keras2_models.WAY_OUT}, or save it there as an .h5 file"
        )
    if is_keras_2:
        return keras2_models.freeze_keras2(path, decoded(config), wanted)
    lost = [(x["config"], name) for x in entries for name in lost_settings(x) if suffix == ".h5"]
    for settings, name in lost:
        del settings[name]
    return freeze_keras(_load(path, suffix, config if lost else None), wanted)


def _load(path: Path, suffix: str, new_config: object) -> Any:
    import h5py

    # Keras goes by the suffix, and takes some paths for addresses to download from.
    with tempfile.TemporaryDirectory(prefix="nnopt-") as folder:
        link = Path(folder, f"model{suffix}")
        if new_config is None:
            link.symlink_to(path.resolve())
        else:
            with h5py.File(shutil.copyfile(path, link), "r+") as file:
                file.attrs["model_config"] = json.dumps(new_config)
        try:
            return keras().saving.load_model(link, compile=False, safe_mode=True)
        except MemoryError:
            raise
        except Exception as error:  # Its exceptions share no narrower base.
            raise ModelError(
                f"Keras cannot load {path}: {cause_of(error)}; unless it is damaged, {_WAY_OUT}"
            ) from error


def freeze_keras(model: Any, wanted: Sequence[str]) -> Frozen:
    """`wanted` may name layers, whose results then become outputs."""
    tf = tensorflow()
    if not isinstance(model, keras().Model):
        raise ModelError(f"the file holds a Keras {type(model).__name__}, which is not a model")
    if getattr(model, "inputs", None):
        model = _with_layer_outputs(model, wanted)
        arguments, results = _ends(model)
        inputs = keys_of(arguments) or distinct([x.name for x in tf.nest.flatten(arguments)])
        outputs = _output_names(results)
    else:
        arguments, inputs, outputs = _input_of_subclass(model), ["input"], None
    named = zip(inputs, tf.nest.flatten(arguments), strict=True)
    specs = [tf.TensorSpec(x.shape, x.dtype, name) for name, x in named]

    def infer(*tensors: Any) -> Any:
        return model(tf.nest.pack_sequence_as(arguments, tensors), training=False)

    with _without_cudnn(model), tracing_every_time_step():
        function = tf.function(infer).get_concrete_function(*specs)
    return freeze_function(function, inputs, outputs)


def _read_config(path: Path, suffix: str) -> tuple[Any, str]:
    """Return the model's configuration, and the version of Keras that wrote it."""
    import h5py

    try:
        if suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                has_metadata = "metadata.json" in archive.namelist()
                metadata = json.loads(archive.read("metadata.json")) if has_metadata else {}
                return json.loads(archive.read("config.json")), str(metadata.get("keras_version"))
        with h5py.File(path, "r") as file:
            if "model_config" in file.attrs:
                version = np.asarray(file.attrs.get("keras_version", ""), str).item()
                return json.loads(file.attrs["model_config"]), version
    except Exception as error:  # From the archive, its compression, HDF5 or JSON.
        raise ModelError(
            f"{path} is truncated or damaged, or is not a Keras model; copy or save it again"
        ) from error
    raise ModelError(
        f"{path} holds weights but no model; build the model, call load_weights, "
        "and save it whole with model.save('model.keras')"
    )


def _entries(config: Any) -> Iterator[Mapping[str, Any]]:
    """Every dict in a model's configuration."""
    pending = [config]
    while pending:
        if isinstance(item := pending.pop(), dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _holds_code(layer: Mapping[str, Any]) -> bool:
    """Tell whether a layer holds Python code. Keras checks only while safe mode is on."""
    written_by_keras_2 = "lambda" in (layer.get("function_type"), layer.get("output_shape_type"))
    return written_by_keras_2 or any(
        isinstance(value, dict) and value.get("class_name") == "__lambda__"
        for value in layer.values()
    )


def _redefined(entries: Sequence[Mapping[str, Any]]) -> str | None:
    """Name something in a model of Keras 2 that Keras 3 would load, but compute differently."""
    if any(x.get(key) == "hard_sigmoid" for x in entries for key in x if "activation" in key):
        return "hard_sigmoid"
    has_mask = any(x.get("mask_zero") or x.get("class_name") == "Masking" for x in entries)
    if has_mask and any(x.get("return_sequences") for x in entries):
        return "a mask behind a recurrent layer"
    return None


def _uses_custom_objects(entries: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the file names a class or a function that this process has registered."""

    def is_custom(name: str) -> bool:
        found = keras().saving.get_registered_object(name)
        return found is not None and not getattr(found, "__module__", "").startswith("keras.")

    names = {value for entry in entries for value in entry.values() if isinstance(value, str)}
    return any(map(is_custom, names))


def _with_layer_outputs(model: Any, wanted: Sequence[str]) -> Any:
    arguments, results = _ends(model)
    own = dict(zip(_output_names(results), tensorflow().nest.flatten(results), strict=True))
    layers = {layer.name: layer for layer in model.layers if layer.name not in own}
    names = {spelled(name, layers) for name in wanted} & layers.keys()
    if not names:
        return model
    graph = keras().Function(model.inputs, model.outputs)
    # A layer that other models share has a result in each. The one here is on our outputs' path.
    nodes = [node for depth in graph._nodes_by_depth.values() for node in depth]
    found = {x.operation.name: x.outputs[0] for x in nodes if x.operation.name in names}
    return keras().Model(arguments, own | found)


def _ends(model: Any) -> tuple[Any, Any]:
    """The symbolic inputs and outputs, nested as the model takes and gives them."""
    graph = model._functional if isinstance(model, keras().Sequential) else model
    return graph.input, graph.output


def _output_names(structure: Any) -> list[str]:
    """The keys of a dict, or else the names of the layers: their tensors are only numbered."""
    tensors = tensorflow().nest.flatten(structure)
    return keys_of(structure) or distinct([x._keras_history.operation.name for x in tensors])


def _input_of_subclass(model: Any) -> Any:
    """Describe the input of a subclassed model by the shape that it was first called on."""
    shape = (model.get_build_config() or {}).get("input_shape")
    if not shape or not all(size is None or isinstance(size, int) for size in shape):
        raise UnsupportedError(
            f"the Keras model '{model.name}' does not declare its inputs; wrap it as "
            "keras.Model(inputs, model(inputs)), or pass a concrete tf.function that calls it"
        )
    return tensorflow().TensorSpec((None, *shape[1:]), model.input_dtype)


@contextmanager
def _without_cudnn(model: Any) -> Iterator[None]:
    """On a machine with a GPU, a recurrent layer would be traced as one opaque cuDNN op."""
    layers = {x: x.use_cudnn for x in model._flatten_layers() if hasattr(x, "use_cudnn")}
    try:
        for layer in layers:
            layer.use_cudnn = False
        yield
    finally:
        for layer, setting in layers.items():
            layer.use_cudnn = setting
