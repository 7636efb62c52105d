"""Writing `.tflite` files with LiteRT's own schema, and running them on its reference kernels."""

import copy
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nnopt
from nnopt.sources import Serialized
from nnopt.targets.signatures import feedback_of

OPTIMIZED = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
OP_NAMES = {n: name for name, n in vars(schema.BuiltinOperator).items() if name.isupper()}


@dataclass(eq=False)
class Spec:
    """A tensor. It is an input of the model if it has `data` and is not `fixed`."""

    dtype: object
    shape: tuple = ()
    data: object = None
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    fixed: bool = False
    fields: dict = field(default_factory=dict)
    """Others of the schema's `Tensor`."""


def given(data, scale=None, zero_point=0, **fields):
    data = np.asarray(data)
    return Spec(data.dtype, data.shape, data, scale, zero_point, fields=fields)


def fixed(data, scale=None, zero_point=0, axis=0, **fields):
    data = data if isinstance(data, np.ndarray | np.generic) else np.array(data, np.int32)
    return Spec(data.dtype, data.shape, data, scale, zero_point, axis, True, fields)


def result(dtype=np.float32, scale=None, zero_point=0, shape=(), **fields):
    return Spec(np.dtype(dtype), shape, None, scale, zero_point, fields=fields)


def options(kind, **values):
    made = getattr(schema, f"{kind}OptionsT")()
    for name, value in values.items():
        assert hasattr(made, name), name
        setattr(made, name, value)
    return made


@dataclass
class Op:
    op: str
    inputs: list
    outputs: list
    options: object = None
    intermediates: tuple = ()


@dataclass
class Graph:
    ops: list
    outputs: list | None = None
    inputs: list | None = None

    def __post_init__(self):
        read = dict.fromkeys(x for op in self.ops for x in op.inputs if x)
        if self.inputs is None:
            self.inputs = [x for x in read if x.data is not None and not x.fixed]
        self.outputs = self.ops[-1].outputs if self.outputs is None else self.outputs

    @property
    def feeds(self):
        return [x.data for x in self.inputs]


def model_of(*graphs):
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes = 3, [schema.BufferT()], []
    model.subgraphs = [_subgraph(graph, model) for graph in graphs]
    return model


def _subgraph(graph, model):
    made, numbers = schema.SubGraphT(), {None: -1}
    made.tensors, made.operators = [], []

    def numbered(specs):
        for spec in specs:
            if spec not in numbers:
                numbers[spec] = len(made.tensors)
                made.tensors.append(_tensor(spec, f"t{numbers[spec]}", model))
        return [numbers[spec] for spec in specs]

    made.inputs = numbered(graph.inputs)
    for op in graph.ops:
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, op.op, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if op.op == "BROADCAST_TO" else 1  # It has no version 1.
        if code.builtinCode == schema.BuiltinOperator.CUSTOM:
            code.customCode = op.op
            operator.customOptions = op.options and np.frombuffer(op.options, np.uint8)
        elif op.options is not None:
            kind = type(op.options).__name__.removesuffix("T")
            union = "" if hasattr(schema.BuiltinOptions, kind) else "2"
            tag = getattr(getattr(schema, f"BuiltinOptions{union}"), kind)
            setattr(operator, f"builtinOptions{union}Type", tag)
            setattr(operator, f"builtinOptions{union}", op.options)
        operator.opcodeIndex = len(model.operatorCodes)
        operator.inputs, operator.outputs = numbered(op.inputs), numbered(op.outputs)
        operator.intermediates = numbered(op.intermediates)
        model.operatorCodes.append(code)
        made.operators.append(operator)
    made.outputs = numbered(graph.outputs)
    return made


def _tensor(spec, name, model):
    tensor = schema.TensorT()
    tensor.name, tensor.shape = name, list(spec.shape)
    tensor.type = getattr(schema.TensorType, spec.dtype.name.upper())
    if spec.fixed:
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = np.frombuffer(spec.data.tobytes(), np.uint8)
    if spec.scale is not None:
        found = tensor.quantization = schema.QuantizationParametersT()
        found.scale = np.ravel(spec.scale).astype(np.float32)
        found.zeroPoint = np.broadcast_to(spec.zero_point, found.scale.shape).astype(np.int64)
        found.quantizedDimension = spec.axis
    for name, value in spec.fields.items():
        assert hasattr(tensor, name), name
        setattr(tensor, name, value)
    return tensor


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(data):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def invoked(data, inputs, kernels=OpResolverType.BUILTIN_REF):
    """LiteRT after a run, holding every tensor."""
    interpreter = Interpreter(
        model_content=data,
        experimental_op_resolver_type=kernels,
        experimental_preserve_all_tensors=True,
    )
    feeds = {d["index"]: x for d, x in zip(interpreter.get_input_details(), inputs, strict=True)}
    for number, x in feeds.items():
        interpreter.resize_tensor_input(number, x.shape)
    interpreter.allocate_tensors()
    for number, x in feeds.items():
        interpreter.set_tensor(number, x)
    interpreter.invoke()
    return interpreter


def litert(data, inputs, kernels=OpResolverType.BUILTIN_REF):
    interpreter = invoked(data, inputs, kernels)
    return [interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()]


def litert_frames(data, frames):
    """The outputs of each of several runs in one interpreter, which keeps the variables."""
    interpreter, results = invoked(data, frames[0]), []
    for frame in frames:
        if results:
            for details, x in zip(interpreter.get_input_details(), frame, strict=True):
                interpreter.set_tensor(details["index"], x)
            interpreter.invoke()
        shown = interpreter.get_output_details()
        results.append([interpreter.get_tensor(x["index"]) for x in shown])
    return results


def micro_frames(data, frames):
    """The first output of each run in TFLite Micro, which needs every tensor's shape."""
    runtime = pytest.importorskip("tflite_micro").runtime
    interpreter, results = runtime.Interpreter.from_bytes(data, arena_size=1 << 22), []
    for frame in frames:
        for number, x in enumerate(frame):
            interpreter.set_input(x, number)
        interpreter.invoke()
        results.append([interpreter.get_output(0).copy()])
    return results


def evaluated(data, inputs, **settings):
    module = nnopt.load(Serialized(data), **settings)
    names = [spec.name for spec in feedback_of(module).inputs]
    return list(nnopt.evaluate(module, dict(zip(names, inputs, strict=True))).values())


def compiled(data, inputs, **settings):
    model = nnopt.compile(Serialized(data), **settings)
    return list(model.run({x.name: a for x, a in zip(model.inputs, inputs, strict=True)}).values())


def layers_alone(data, inputs):
    """Each operator's type, a model of it alone, and the inputs and outputs it had in LiteRT."""
    model, interpreter = unpacked(data), invoked(data, inputs)
    graph = model.subgraphs[0]
    varying = {*graph.inputs, *(n for operator in graph.operators for n in operator.outputs)}
    for operator in graph.operators:
        alone, part = copy.copy(model), copy.deepcopy(graph)
        part.operators, part.outputs = [operator], operator.outputs
        part.inputs = [n for n in dict.fromkeys(operator.inputs) if n in varying]
        feeds, results = ([*map(interpreter.get_tensor, x)] for x in (part.inputs, part.outputs))
        for number, x in zip(part.inputs, feeds, strict=True):
            part.tensors[number].shape, part.tensors[number].shapeSignature = x.shape, None
        alone.subgraphs, alone.signatureDefs = [part, *model.subgraphs[1:]], None
        code = model.operatorCodes[operator.opcodeIndex]
        op = OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
        yield op, packed(alone), feeds, results
