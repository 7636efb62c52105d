"""The `nn` dialect: a model as ops on whole tensors.

An op joins the dialect by being defined in one of the modules below.
"""

from xdsl.ir import Dialect

from nnopt.dialects.blob import BlobAttr
from nnopt.dialects.nn.base import MAX_RANK as MAX_RANK
from nnopt.dialects.nn.base import Requirements as Requirements
from nnopt.dialects.nn.base import TensorOp as TensorOp
from nnopt.dialects.nn.base import TensorType as TensorType
from nnopt.dialects.nn.base import type_of as type_of
from nnopt.dialects.nn.control import *
from nnopt.dialects.nn.elementwise import *
from nnopt.dialects.nn.extension import *
from nnopt.dialects.nn.fixed_point import FixedPointOp as FixedPointOp
from nnopt.dialects.nn.fused import FusedOp as FusedOp
from nnopt.dialects.nn.fused import YieldOp as YieldOp
from nnopt.dialects.nn.fused import last_member as last_member
from nnopt.dialects.nn.generic import GenericOp as GenericOp
from nnopt.dialects.nn.graph import Graph as Graph
from nnopt.dialects.nn.matmul import *
from nnopt.dialects.nn.movement import *
from nnopt.dialects.nn.quantized import *
from nnopt.dialects.nn.reductions import *
from nnopt.dialects.nn.scaled import *
from nnopt.dialects.nn.sources import *
from nnopt.dialects.nn.trees import *
from nnopt.dialects.nn.updates import *
from nnopt.dialects.nn.windows import *
from nnopt.dialects.nn.winograd import *
from nnopt.dialects.nn.winograd_guard import *
from nnopt.dialects.parameters import PARAMETERS

_TENSOR_OPS = [
    op
    for op in list(globals().values())
    if isinstance(op, type) and issubclass(op, TensorOp) and "name" in vars(op)
]

NN = Dialect(
    "nn",
    [*_TENSOR_OPS, FusedOp, IfOp, ForOp, WhileOp, BindOp, AssertOp, RequireOp, YieldOp],
    [TensorType, BlobAttr, *PARAMETERS],
)
