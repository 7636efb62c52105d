"""What a plugin imports. `docs/extending.md` is the tutorial, and `docs/plugin-api.md` the rest.

The built-in passes and ops are written with the same names.
"""

from xdsl.ir import Block
from xdsl.irdl import operand_def, prop_def
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.abi import KernelCall
from nnopt.dialects import index, loop, nn
from nnopt.dialects.debug_info.flop_count import flops_of
from nnopt.dialects.diagnostics import emit_error, emit_remark, emit_warning
from nnopt.dialects.formula import Scalar, Source, apply, index_value, reduce
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    concat,
    constant,
    maximum,
    minimum,
    named,
    rebuild,
    where,
)
from nnopt.dialects.nn.model_builder import build_model
from nnopt.dialects.parameters import Flag, Int, Ints, Real, Word
from nnopt.dialects.stages import Stage
from nnopt.extend.ops import converts_onnx, converts_tensorflow, define_op
from nnopt.extend.passes import insert_pass, register_pass
from nnopt.extend.schedules import define_primitive
from nnopt.extend.targets import define_board, define_processor
from nnopt.lowering.analysis.contractions import operand_loads, sole_contraction
from nnopt.lowering.kernel_pass import KernelPass
from nnopt.lowering.schedules.gpu.plan import GpuPlan
from nnopt.lowering.schedules.outside_rules import ScheduleRule
from nnopt.lowering.schedules.overrides import ScheduleOverride
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.core import ScheduleState, require
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.matching import value_of
from nnopt.transforms.patterns import capture, match
from nnopt.transforms.replacing import replace_tensors
from nnopt.transforms.rewrite_pass import RewritePass
from nnopt.transforms.rewriting import apply_rewrites, rewrite

__all__ = [
    "Block", "CpuPlan", "Flag", "GpuPlan", "GraphPass", "InsertPoint", "Int", "Ints", "KernelCall",
    "KernelPass", "Real", "RewritePass", "Rewriter", "Scalar", "ScheduleOverride", "ScheduleRule",
    "ScheduleState", "Source", "Stage", "Tensor", "Word", "apply", "apply_rewrites", "build",
    "build_model", "capture", "concat", "constant", "converts_onnx", "converts_tensorflow",
    "define_board", "define_op", "define_primitive", "define_processor", "emit_error",
    "emit_remark", "emit_warning", "flops_of", "index", "index_value", "insert_pass", "loop",
    "match", "maximum", "minimum", "named", "nn", "operand_def", "operand_loads", "prop_def",
    "rebuild", "reduce", "register_pass", "replace_tensors", "require", "rewrite",
    "sole_contraction", "value_of", "where",
]  # fmt: skip
