"""Giving an exported model the strings and the maps that a module's numbers stand for."""

from __future__ import annotations

from onnx import ModelProto, TensorProto, helper

from nnopt.abi.labels import Labels
from nnopt.errors import UnsupportedError
from nnopt.exporters.onnx.writer import Names, all_nodes

_DOMAIN, _OPSET = "ai.onnx.ml", 2


def add_labels(model: ModelProto, labels: Labels, names: Names) -> None:
    if labels.string_inputs:
        raise UnsupportedError(
            f"cannot export the input '{labels.string_inputs[0]}': it takes strings, which the "
            "module knows only by their numbers; save it as .mlir, or build an .nnx file"
        )
    keys = {zipped.output: zipped.keys for zipped in labels.maps}
    for output in (x for x in model.graph.output if x.name in (*labels.string_outputs, *keys)):
        name, numbers = output.name, names.fresh(f"{output.name}/numbers")
        for node in all_nodes(model.graph.node):
            for listed in (node.input, node.output):
                listed[:] = [numbers if x == name else x for x in listed]
        if name in keys:
            is_text = isinstance(keys[name][0], str)
            kind, table = (
                "ZipMap",
                {"classlabels_" + ("strings" if is_text else "int64s"): keys[name]},
            )
            score = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
            row = helper.make_map_type_proto(
                TensorProto.STRING if is_text else TensorProto.INT64, score
            )
            output.type.CopyFrom(helper.make_sequence_type_proto(row))
        else:
            strings, kind = labels.vocabulary, "LabelEncoder"
            table = {"keys_int64s": tuple(range(len(strings))), "values_strings": strings}
            output.type.tensor_type.elem_type = TensorProto.STRING
        model.graph.node.append(
            helper.make_node(kind, [numbers], [name], None, None, _DOMAIN, None, **table)
        )
    if labels:
        model.opset_import.append(helper.make_opsetid(_DOMAIN, _OPSET))
