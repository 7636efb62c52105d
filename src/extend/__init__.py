"""What a plugin imports to write passes, ops and schedules. `docs/extending.md` is the tutorial.

The built-in passes and ops are written with the same names.
"""

from xdsl.irdl import operand_def, prop_def

from nnopt.abi import KernelCall
from nnopt.dialects import loop, nn
from nnopt.dialects.diagnostics import emit_error, emit_remark, emit_warning
from nnopt.dialects.formula import Scalar, Source, apply, index_value, reduce
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    concat,
    constant,
    maximum,
    minimum,
    rebuild,
    where,
)
from nnopt.dialects.parameters import Flag, Int, Ints, Real, Word
from nnopt.dialects.stages import Stage
from nnopt.extend.ops import converts_onnx, converts_tensorflow, define_op
from nnopt.extend.passes import insert_pass, register_pass
from nnopt.lowering.schedules.overrides import ScheduleOverride
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.matching import value_of
from nnopt.transforms.patterns import capture, match
from nnopt.transforms.rewrite_pass import RewritePass
from nnopt.transforms.rewriting import apply_rewrites, rewrite

__all__ = [
    "Flag", "GraphPass", "Int", "Ints", "KernelCall", "Real", "RewritePass", "Scalar",
    "ScheduleOverride", "Source", "Stage", "Tensor", "Word", "apply", "apply_rewrites", "build",
    "capture", "concat", "constant", "converts_onnx", "converts_tensorflow", "define_op",
    "emit_error", "emit_remark", "emit_warning",
    "index_value", "insert_pass", "loop", "match", "maximum", "minimum", "nn", "operand_def",
    "prop_def", "rebuild", "reduce", "register_pass", "rewrite", "value_of", "where",
]  # fmt: skip
