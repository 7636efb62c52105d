"""Freezing one signature of a SavedModel, whether TensorFlow 1 or 2 wrote it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnopt.errors import ModelError, UsageError
from nnopt.importers.tensorflow.library import tensorflow
from nnopt.importers.tensorflow.sources.frozen import Frozen, check_stateless, node_of
from nnopt.importers.tensorflow.sources.functions import freeze_function
from nnopt.importers.tensorflow.sources.messages import cause_of, read_message
from nnopt.names import quoted
from nnopt.sources import SAVED_MODEL_FILES, path_of
from nnopt.support.files import Watch, utf8_folder

_DEFAULT_SIGNATURE = "serving_default"
_VARIABLES = ("VarHandleOp", "VariableV2", "Variable")


def freeze_saved_model(
    path: Path, signature: str | None, outputs: Sequence[str], watch: Watch
) -> Frozen:
    """`path` is the SavedModel's file with the graph."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    folder = path.parent
    if path != path_of(folder):
        raise ModelError(
            f"{path} is the graph of a SavedModel; "
            f"put it in the SavedModel's folder as {' or '.join(SAVED_MODEL_FILES)}"
        )
    meta_graph = _serving_graph(read_message(path, SavedModel), path)
    name = _chosen_signature(meta_graph, signature, folder)
    _check_variables(meta_graph, folder)
    for file in sorted([*folder.glob("variables/*"), *folder.glob("assets/**/*")]):
        if not file.is_dir():
            watch(str(file.relative_to(folder)))
    tf = tensorflow()
    try:
        with utf8_folder(folder) as readable:
            if not meta_graph.HasField("object_graph_def"):
                return _freeze_in_session(readable, meta_graph, name, outputs)
            loaded = tf.saved_model.load(readable, list(meta_graph.meta_info_def.tags))
    except (tf.errors.OpError, OSError, ValueError, RuntimeError, IndexError) as error:
        raise ModelError(
            f"the SavedModel {folder} is incomplete or damaged; copy or export it again "
            f"({cause_of(error)})"
        ) from error
    return freeze_function(loaded.signatures[name])  # `loaded` keeps the variables alive.


def _serving_graph(saved: Any, path: Path) -> Any:
    """Pick a graph that is tagged for serving, preferring one with no tag for a device."""
    if not saved.meta_graphs:
        raise ModelError(f"{path} is truncated or damaged: it holds no graph")

    def rank(meta_graph: Any) -> tuple[bool, int]:
        tags = meta_graph.meta_info_def.tags
        return "serve" not in tags, len(tags)

    return min(saved.meta_graphs, key=rank)


def _chosen_signature(meta_graph: Any, wanted: str | None, folder: Path) -> str:
    names: list[str] = sorted(x for x in meta_graph.signature_def if not x.startswith("__"))
    if not names:
        raise ModelError(
            f"the SavedModel {folder} has no signatures; "
            "save it again with tf.saved_model.save(..., signatures=...)"
        )
    name = wanted or (names[0] if len(names) == 1 else _DEFAULT_SIGNATURE)
    if name not in names:
        problem = f"no signature '{wanted}'" if wanted else "several signatures"
        raise UsageError(
            f"the SavedModel {folder} has {problem}; "
            f"choose one of {quoted(names)} with --signature or signature="
        )
    return name


def _check_variables(meta_graph: Any, folder: Path) -> None:
    # TensorFlow 2 reads the checkpoint even when it holds no variable.
    needed = meta_graph.HasField("object_graph_def") or any(
        node.op in _VARIABLES for node in meta_graph.graph_def.node
    )
    if needed and not (folder / "variables" / "variables.index").is_file():
        raise ModelError(
            f"the SavedModel {folder} lacks its weights (variables/variables.index); "
            "copy the whole folder, with its variables folder"
        )


def _freeze_in_session(folder: str, meta_graph: Any, name: str, wanted: Sequence[str]) -> Frozen:
    """TensorFlow 1's own way, which keeps the names of the nodes."""
    v1, signature = tensorflow().compat.v1, meta_graph.signature_def[name]
    inputs, outputs = _tensors(signature.inputs), _tensors(signature.outputs)
    nodes = {node.name for node in meta_graph.graph_def.node}
    kept = nodes.intersection(map(node_of, [*inputs.values(), *outputs.values(), *wanted]))
    config = v1.ConfigProto(device_count={"GPU": 0})
    with v1.Graph().as_default(), v1.Session(config=config) as session:
        tags = meta_graph.meta_info_def.tags
        v1.saved_model.load(session, tags, folder, clear_devices=True)
        graph = v1.graph_util.convert_variables_to_constants(
            session, meta_graph.graph_def, sorted(kept)
        )
    check_stateless(graph, outputs.values())
    return Frozen(graph, inputs, outputs)


def _tensors(infos: Any) -> dict[str, str]:
    for key, info in infos.items():
        if not info.name:
            raise ModelError(f"'{key}' is a ragged or sparse tensor; make it dense")
    return {key: infos[key].name for key in sorted(infos)}
