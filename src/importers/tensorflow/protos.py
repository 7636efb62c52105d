"""Names for TensorFlow's protobuf messages, which come without type stubs."""

from typing import Any, TypeAlias

ArgDef: TypeAlias = Any
AttrValue: TypeAlias = Any
FunctionDef: TypeAlias = Any
GraphDef: TypeAlias = Any
NodeDef: TypeAlias = Any
OpDef: TypeAlias = Any
TensorProto: TypeAlias = Any
TensorShapeProto: TypeAlias = Any
