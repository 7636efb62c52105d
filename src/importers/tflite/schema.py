"""The parts of TFLite's `schema.fbs` that nnopt reads: tables, operators, types and options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nnopt.dialects.dtypes import BY_NAME, DType
from nnopt.importers.tflite.tables import Table

_TABLE_FIELDS = {
    "Model": "version operator_codes subgraphs description buffers metadata_buffer metadata "
    "signature_defs",
    "OperatorCode": "deprecated_builtin_code custom_code version builtin_code",
    "Buffer": "data offset size",
    "SubGraph": "tensors inputs outputs operators",
    "Operator": "opcode_index inputs outputs builtin_options_type builtin_options custom_options "
    "custom_options_format mutating_variable_inputs intermediates large_custom_options_offset "
    "large_custom_options_size builtin_options_2_type builtin_options_2",
    "Tensor": "shape type buffer name quantization is_variable sparsity shape_signature has_rank "
    "variant_tensors external_buffer",
    "QuantizationParameters": "min max scale zero_point details_type details quantized_dimension",
    "SparsityParameters": "traversal_order block_map dim_metadata",
    "DimensionMetadata": "format dense_size array_segments_type array_segments array_indices_type "
    "array_indices",
    "SignatureDef": "inputs outputs signature_key deprecated_tag subgraph_index",
    "TensorMap": "name tensor_index",
}
FIELDS = {table: fields.split() for table, fields in _TABLE_FIELDS.items()}
"""Each table's fields in slot order, as far as the last one that is read."""

_OPERATOR_NAMES = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6
RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM
EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND
TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN
EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX
MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV
SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT
REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU
REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE
READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM
MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX
UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT
STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM
STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM
STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS
STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM
STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT
STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER
STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
OPERATORS = dict(enumerate(_OPERATOR_NAMES.split()))

_TYPE_NAMES = """
f32 f16 i32 ui8 i64 string i1 i16 complex64 i8 f64 complex128 ui64 resource variant ui32 ui16 i4
bf16 i2 ui4 f8E4M3FN f8E5M2
"""
TYPE_NAMES = dict(enumerate(_TYPE_NAMES.split()))

PACKED_TYPES: dict[str, tuple[int, DType]] = {
    "i2": (2, BY_NAME["i8"]),
    "i4": (4, BY_NAME["i8"]),
    "ui4": (4, BY_NAME["ui8"]),
}
"""Maps each sub-byte type to its bits, and to the type that it is unpacked to."""

ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")


@dataclass(frozen=True)
class Field:
    name: str
    code: str = "i"
    """A format character of `struct`. A vector is "[i", and a string is "s"."""
    default: Any = 0
    choices: tuple[str, ...] = ()
    """The names of an enumeration's values."""

    def read(self, table: Table | None) -> Any:
        if self.code == "s":
            return table.text(self.name) if table else ""
        if self.code.startswith("["):
            return table.vector(self.name, self.code[1]).tolist() if table else []
        value = table.scalar(self.name, self.code, self.default) if table else self.default
        return self.choices[value] if self.choices else value


@dataclass(frozen=True)
class OptionsTable:
    """A table of options: its tag in the union, and its fields. None is one that is not read."""

    tag: int
    fields: tuple[Field | None, ...]
    in_second_union: bool = False


def _options(tag: int, *fields: Field | str | None, second: bool = False) -> OptionsTable:
    return OptionsTable(tag, tuple(Field(x) if isinstance(x, str) else x for x in fields), second)


def _flags(*names: str) -> list[Field]:
    return [Field(name, "?", False) for name in names]


def _reals(*names: str) -> list[Field]:
    return [Field(name, "f", 0.0) for name in names]


_ACTIVATION = Field("activation", "B", choices=ACTIVATIONS)
_SQUASH = Field("squash", "B", choices=ACTIVATIONS)
"""A recurrent layer's activation, which is part of its cell and not applied to its result."""
_PADDING = Field("padding", "B", choices=("SAME", "VALID"))
_STRIDES = ("stride_w", "stride_h")
_DILATIONS = (Field("dilation_w", default=1), Field("dilation_h", default=1))
_ASYMMETRIC = Field("asymmetric", "?", False)
_CLIPS = _reals("cell_clip", "projection_clip")
_CORNERS = _flags("align_corners", "half_pixel_centers")
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")

_TABLES = {
    "CONV_2D": _options(1, _PADDING, *_STRIDES, _ACTIVATION, *_DILATIONS),
    "DEPTHWISE_CONV_2D": _options(2, _PADDING, *_STRIDES, None, _ACTIVATION, *_DILATIONS),
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": _options(
        5, _PADDING, *_STRIDES, "width", "height", _ACTIVATION
    ),
    "SVDF": _options(6, "rank", _SQUASH, _ASYMMETRIC),
    "RNN": _options(7, _SQUASH, _ASYMMETRIC),
    "FULLY_CONNECTED": _options(
        8, _ACTIVATION, Field("weights_format", "B"), *_flags("keep_dims"), _ASYMMETRIC
    ),
    "SOFTMAX": _options(9, *_reals("beta")),
    "CONCATENATION": _options(10, "axis", _ACTIVATION),
    "ADD": _options(11, _ACTIVATION),
    "L2_NORMALIZATION": _options(12, _ACTIVATION),
    "LOCAL_RESPONSE_NORMALIZATION": _options(13, "depth_radius", *_reals("bias", "alpha", "beta")),
    "LSTM": _options(14, _SQUASH, *_CLIPS, None, _ASYMMETRIC),
    "RESIZE_BILINEAR": _options(15, None, None, *_CORNERS),
    "RESHAPE": _options(17, Field("new_shape", "[i")),
    "SPACE_TO_DEPTH": _options(19, "block_size"),
    "MUL": _options(21, _ACTIVATION),
    "GATHER": _options(23, "axis", "batch_dims"),
    "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL": _options(
        27, *_flags("keep_dims")
    ),
    "SUB": _options(28, _ACTIVATION),
    "DIV": _options(29, _ACTIVATION),
    "SQUEEZE": _options(30, Field("squeeze_dims", "[i")),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _options(31, *_flags("time_major"), _SQUASH, _ASYMMETRIC),
    "STRIDED_SLICE": _options(32, *_MASKS, *_flags("offset")),
    "SPLIT": _options(35, "num_split"),
    "TRANSPOSE_CONV": _options(49, _PADDING, *_STRIDES, _ACTIVATION),
    "FAKE_QUANT": _options(58, *_reals("min", "max"), "num_bits", *_flags("narrow_range")),
    "PACK": _options(59, None, "axis"),
    "ONE_HOT": _options(61, "axis"),
    "UNPACK": _options(64, "num", "axis"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _options(
        71, _SQUASH, *_CLIPS, *_flags("time_major"), _ASYMMETRIC, *_flags("diagonal")
    ),
    "RESIZE_NEAREST_NEIGHBOR": _options(74, *_CORNERS),
    "LEAKY_RELU": _options(75, *_reals("alpha")),
    "MIRROR_PAD": _options(77, Field("mode", "B", choices=("REFLECT", "SYMMETRIC"))),
    "SPLIT_V": _options(79, "num_split"),
    "REVERSE_SEQUENCE": _options(87, "seq_dim", "batch_dim"),
    "IF": _options(92, "then_subgraph", "else_subgraph"),
    "WHILE": _options(93, "cond_subgraph", "body_subgraph"),
    "DEPTH_TO_SPACE": _options(94, "block_size"),
    "BATCH_MATMUL": _options(101, *_flags("adj_x", "adj_y"), _ASYMMETRIC),
    "CUMSUM": _options(102, *_flags("exclusive", "reverse")),
    "CALL_ONCE": _options(103, "initializer"),
    "CONV_3D CONV_3D_TRANSPOSE": _options(
        106, _PADDING, "stride_d", *_STRIDES, _ACTIVATION, Field("dilation_d", "i", 1), *_DILATIONS
    ),
    "VAR_HANDLE": _options(111, Field("container", "s"), Field("shared_name", "s")),
    "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL": _options(
        114, Field("seed", "q"), Field("seed2", "q")
    ),
    "BUCKETIZE": _options(115, Field("boundaries", "[f")),
    "GELU": _options(116, *_flags("approximate")),
    "STABLEHLO_COMPOSITE": _options(21, None, "decomposition_subgraph", second=True),
}
OPTIONS = {op: options for ops, options in _TABLES.items() for op in ops.split()}
