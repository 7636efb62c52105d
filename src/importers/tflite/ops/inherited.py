"""The operators that are ops of TensorFlow under another name, with the same inputs."""

from __future__ import annotations

from nnopt.dialects.nn.builder import Tensor
from nnopt.importers.nodes import Takes
from nnopt.importers.tflite.registry import TFLiteNode, converts

_COMPUTING = """
ABS ADD ATAN2 BITWISE_XOR BUCKETIZE CEIL COS CUMSUM DIV ELU EXP FAKE_QUANT FLOOR FLOOR_DIV FLOOR_MOD
GREATER GREATER_EQUAL LEAKY_RELU LESS LESS_EQUAL LOCAL_RESPONSE_NORMALIZATION LOG LOGICAL_AND
LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MEAN MINIMUM MUL MULTINOMIAL NEG POW RANGE
REDUCE_ALL REDUCE_ANY REDUCE_PROD RESIZE_BILINEAR RIGHT_SHIFT ROUND RSQRT SCATTER_ND SEGMENT_SUM
SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE SUB SUM TANH UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN
UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM ZEROS_LIKE
"""
_MOVING = """
ARG_MAX ARG_MIN BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO EXPAND_DIMS FILL GATHER_ND MATRIX_DIAG
MATRIX_SET_DIAG MIRROR_PAD ONE_HOT PADV2 RANK REDUCE_MAX REDUCE_MIN RESIZE_NEAREST_NEIGHBOR
REVERSE_SEQUENCE REVERSE_V2 SELECT SELECT_V2 SHAPE SLICE SPARSE_TO_DENSE SPLIT SPLIT_V SQUEEZE TILE
TOPK_V2 TRANSPOSE UNIQUE UNPACK WHERE
"""
_RENAMED = {
    "BATCH_TO_SPACE_ND": "BatchToSpaceND",
    "FAKE_QUANT": "FakeQuantWithMinMaxArgs",
    "LOCAL_RESPONSE_NORMALIZATION": "LRN",
    "LOGISTIC": "Sigmoid",
    "PADV2": "PadV2",
    "REDUCE_ALL": "All",
    "REDUCE_ANY": "Any",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_PROD": "Prod",
    "TOPK_V2": "TopKV2",
}
"""The other names differ only in their spelling, as FLOOR_DIV does from FloorDiv."""


@converts(*_COMPUTING.split())
@converts(*_MOVING.split(), takes=Takes.NARROW)
def inherited(node: TFLiteNode, *inputs: Tensor, **options: object) -> list[Tensor]:
    op = _RENAMED.get(node.op_type, node.op_type.title().replace("_", ""))
    return node.as_in_tensorflow(op, *inputs, **options)
