"""Damage to an ONNX model that leaves it a well-formed protobuf message."""

import math

import numpy as np
import onnx
from choices import random_array
from google.protobuf.message import Message
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from damage.raw import NUMBERS

_FLOATS = (0.0, 0.5, -1.0, math.nan, math.inf, 1e38)
_OPERATORS = sorted({x.name for x in onnx.defs.get_all_schemas() if not x.domain})
_TELLING_FIELDS = ("i", "ints", "raw_data", "dims", "dim_value", "input")
"""Changes to these get past the first checks most often."""


def add_stray_node(choose, file):
    """Any operator, with as many inputs and such attributes as it takes, but arbitrary ones."""
    model = onnx.load_from_string(file)
    graph, name = model.graph, choose.one_of(_OPERATORS)
    schema = onnx.defs.get_schema(name)
    model.opset_import[0].version = max(model.opset_import[0].version, schema.since_version)
    count = choose.integer(schema.min_input, min(schema.max_input, schema.min_input + 4))
    formals = [schema.inputs[min(n, len(schema.inputs) - 1)] for n in range(count)]
    inputs = [_stray_input(choose, graph, formal) for formal in formals]
    outputs = [f"stray{n}" for n in range(choose.integer(1, min(schema.max_output, 3)))]
    node = helper.make_node(name, inputs, outputs)
    for _, attribute in sorted(schema.attributes.items()):
        wanted = attribute.required or choose.one_in(3)
        if wanted and (value := _stray_attribute(choose, attribute)) is not None:
            node.attribute.append(helper.make_attribute(attribute.name, value))
    graph.node.append(node)
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model.SerializeToString()


def _stray_number(choose):
    return choose.one_of(NUMBERS) if choose.one_in(3) else choose.integer(0, 3)


def _stray_input(choose, graph, formal):
    if ("tensor(float)" in formal.types and not choose.one_in(3)) or choose.one_in(8):
        return choose.one_of([*graph.input, *graph.output]).name
    shape = [choose.one_of((1, 2, 2, 3, 4, 0)) for _ in range(choose.one_of((0, 1, 1, 1, 2, 3, 4)))]
    dtypes = [x for x in ("int64", "int32", "uint8", "bool") if f"tensor({x})" in formal.types]
    if "tensor(float)" in formal.types or not dtypes:
        array = random_array(np.random.default_rng(choose.seed()), shape, "f", choose.one_in(3))
    else:
        numbers = [_stray_number(choose) for _ in range(math.prod(shape))]
        array = np.array(numbers, np.int64).reshape(shape).astype(dtypes[0])
    graph.initializer.append(numpy_helper.from_array(array, f"given{len(graph.initializer)}"))
    return graph.initializer[-1].name


def _stray_attribute(choose, attribute):
    match attribute.type:
        case OpSchema.AttrType.INT:
            return _stray_number(choose)
        case OpSchema.AttrType.INTS:
            return [_stray_number(choose) for _ in range(choose.integer(1, 4))]
        case OpSchema.AttrType.FLOAT:
            return choose.one_of(_FLOATS)
        case OpSchema.AttrType.STRING:
            return attribute.default_value.s or b"ij->i"
    return None


def mutate_fields(choose, file):
    model = onnx.load_from_string(file)
    for _ in range(choose.one_of((1, 1, 2, 3))):
        places = list(_fields(model))
        names = [owner.name for owner, field in places if field.name == "name"]
        # By the kind of field first, or the many names and dimensions would get all the attention.
        fields = [field for _, field in places]
        if choose.one_in(2):
            fields = [field for field in fields if field.name in _TELLING_FIELDS] or fields
        kind = choose.one_of(sorted({field.full_name for field in fields}))
        owner, field = choose.one_of([place for place in places if place[1].full_name == kind])
        _mutate_field(choose, owner, field, names)
    return model.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        if field.is_repeated or not isinstance(value, Message):
            yield message, field
        for item in value if field.is_repeated else [value]:
            if isinstance(item, Message):
                yield from _fields(item)


def _mutate_field(choose, owner, field, names):
    value = getattr(owner, field.name)
    if choose.one_in(8):
        owner.ClearField(field.name)
    elif field.name == "raw_data" and owner.data_type == onnx.TensorProto.INT64:
        numbers = np.frombuffer(value[: len(value) // 8 * 8], np.int64).tolist()
        _mutate_list(choose, numbers, lambda _: choose.one_of(NUMBERS))
        shape = owner.dims if math.prod(owner.dims) == len(numbers) else [len(numbers)]
        owner.raw_data, owner.dims[:] = np.array(numbers, np.int64).tobytes(), list(shape)
    elif field.is_repeated:
        _mutate_list(choose, value, lambda old: _other_value(choose, field, old, names))
    else:
        setattr(owner, field.name, _other_value(choose, field, value, names))


def _mutate_list(choose, items, change):
    if not items:
        return
    at = choose.integer(0, len(items) - 1)
    if choose.one_in(4):
        items.append(items[at])
    elif choose.one_in(3) or isinstance(items[at], Message):
        del items[at]
    else:
        items[at] = change(items[at])


def _other_value(choose, field, old, names):
    if field.name == "op_type":
        return choose.one_of(_OPERATORS)
    if field.enum_type is not None:
        return choose.one_of(field.enum_type.values).number
    match old:
        case str():
            return choose.one_of([*names, "", "é \n\"'", "0"])
        case bytes():
            return choose.one_of((b"", b"\xff", old[1:], old * 2))
        case float():
            return choose.one_of(_FLOATS)
    if field.name in ("data_type", "elem_type", "version"):
        return choose.integer(-1, 30)
    number = choose.one_of((*NUMBERS, old + 1, old - 1))
    bits = 32 if field.type == field.TYPE_INT32 else 64
    return number if -(2 ** (bits - 1)) <= number < 2 ** (bits - 1) else 0
