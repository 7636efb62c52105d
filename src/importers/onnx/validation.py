"""Checking one node against the ONNX specification, with ONNX's own checker and shape inference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import AttributeProto, NodeProto, TypeProto, checker, numpy_helper, shape_inference
from onnx.defs import OpSchema, SchemaError

from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError
from nnopt.importers.context import ImportContext
from nnopt.importers.onnx.operators import type_proto
from nnopt.importers.onnx.values import Value

_REJECTIONS = (checker.ValidationError, shape_inference.InferenceError, SchemaError)


def validate(
    schema: OpSchema,
    node: NodeProto,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, AttributeProto],
    context: ImportContext,
) -> dict[str, TypeProto]:
    """Infer the outputs' types, or raise `ModelError` if ONNX rejects the node."""
    if any(x.type == AttributeProto.GRAPH for x in attributes.values()):
        return {}  # A subgraph reads outer tensors, which ONNX would take for undefined.
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if x is not None}
    call = NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[name if name in given else "" for name in node.input],
        output=node.output,
        attribute=attributes.values(),
    )
    known = {name: context.values[x.value] for name, x in given.items() if isinstance(x, Tensor)}
    constants = {
        name: numpy_helper.from_array(x)
        for name, x in known.items()
        if x is not None and x.dtype != object
    }
    types = {name: type_proto(x) for name, x in given.items()}
    try:
        return shape_inference.infer_node_outputs(schema, call, types, constants)
    except _REJECTIONS as error:
        reason = str(error).partition("\n")[0].rpartition("Error] ")[2]
        raise ModelError(f"it breaks the specification: {reason}") from None
