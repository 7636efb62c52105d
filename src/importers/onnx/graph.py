"""Importing a whole model: its inputs, its nodes and its outputs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, building, constant
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import ModelError, UndeterminedError
from nnopt.importers.context import ImportContext
from nnopt.importers.frontend import Declared, Form, Imported, InputBindings, item_name
from nnopt.importers.onnx.interface import declared_inputs
from nnopt.importers.onnx.operators import Operators
from nnopt.importers.onnx.scope import Scope, Session
from nnopt.importers.onnx.structure import check_names
from nnopt.importers.onnx.tensors import ExternalData, TensorReader
from nnopt.importers.onnx.values import ABSENT, TensorList, Value


def read_model(path: Path) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ModelError(f"{path} is truncated or damaged, or is not an ONNX model") from error
    if not model.HasField("graph"):
        raise ModelError(f"{path} is incomplete, or is not an ONNX model: it holds no graph")
    return model


def parse_model(data: bytes) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError("the bytes are truncated or damaged, or are not an ONNX model") from error
    if not model.HasField("graph"):
        raise ModelError("the bytes are incomplete, or are not an ONNX model: they hold no graph")
    return model


def import_model(
    model: ModelProto,
    external: ExternalData,
    fixed: Specialization,
    givens: InputBindings,
) -> Imported:
    graph, block = model.graph, Block()
    symbols = (dim.dim_param for x in graph.input for dim in x.type.tensor_type.shape.dim)
    check_names(
        graph.node, *symbols, *(x.name for x in (*graph.input, *graph.output, *graph.initializer))
    )
    outputs = tuple(
        dict.fromkeys([x.name for x in graph.output] if fixed.outputs is None else fixed.outputs)
    )
    if not outputs:
        raise ModelError("the model has no outputs")
    session = Session(Operators(model), TensorReader(external), ImportContext(), block)
    scope = Scope(session, session.operators.opsets)
    scope.add_initializers(graph)
    scope.values = {x.name: None for x in graph.input if x.name not in scope.stored}
    nodes = scope.needed_nodes(graph.node, outputs)
    session.operators.check(nodes)

    with building(block.add_op, observe=session.knowledge.note):
        inputs = [x for x in declared_inputs(model) if not x.has_default or x.name in givens.forms]
        scope.values.update(_Inputs(session, givens).add_all(inputs, fixed))
        values = scope.run(nodes, outputs)
    tensors: dict[str, SSAValue] = {}
    lengths: dict[str, int | None] = {}
    for name, value in zip(outputs, values, strict=True):
        if isinstance(value, Tensor):
            tensors[name] = value.value
        elif isinstance(value, TensorList):
            lengths[name] = len(value.items)
            tensors.update({item_name(name, n): item.value for n, item in enumerate(value.items)})
        else:
            lengths[name] = None
    result = nn.Graph.around(block, list(session.knowledge.input_names.values()), tensors)
    result.dce()
    made = {name: name.rpartition("[")[0] if name not in outputs else name for name in tensors}
    return Imported(session.log.attach(ModuleOp([result.function]), made), lengths, outputs)


@dataclass
class _Inputs:
    session: Session
    givens: InputBindings

    def add_all(self, inputs: list[Declared], fixed: Specialization) -> dict[str, Value]:
        shapes = {
            x.name: fixed.shapes.get(x.name, ()) if x.shape is None else x.shape for x in inputs
        }
        sizes = fixed.symbol_values({name: tuple(shape) for name, shape in shapes.items()})
        values: dict[str, Value] = {}
        for declared in inputs:
            name = declared.name
            if name in self.givens.constants:
                values[name] = constant(self.givens.constants[name], name=name)
            elif name in self.givens.forms and self.givens.forms[name] != "declared":
                values[name] = self.add(declared, self.givens.forms[name])
            elif declared.is_sequence or (declared.is_optional and name not in self.givens.forms):
                raise UndeterminedError(
                    f"input '{name}' is not a tensor, so its form is known only at run time"
                )
            elif declared.shape is None and name not in fixed.shapes:
                raise UndeterminedError(
                    f"input '{name}' has no declared rank; give it with --shape or shapes="
                )
            else:
                shape = tuple(index.bind_symbols(size, sizes) for size in shapes[name])
                values[name] = self.add_tensor(name, declared.dtype, shape)
        return values

    def add(self, declared: Declared, form: Form) -> Value:
        if isinstance(form, str):
            return ABSENT
        if not declared.is_sequence:
            return self.add_tensor(declared.name, declared.dtype, form[0])
        names = (item_name(declared.name, position) for position in range(len(form)))
        return TensorList(tuple(map(self.add_tensor, names, [declared.dtype] * len(form), form)))

    def add_tensor(self, name: str, dtype: DType, shape: Shape) -> Tensor:
        return self.session.knowledge.add_input(self.session.top, name, dtype, shape)
