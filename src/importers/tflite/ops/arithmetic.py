"""Elementwise operators and normalisations that TensorFlow lacks or spells differently."""

from __future__ import annotations

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, I32
from nnopt.dialects.nn.builder import Tensor, build, equal, maximum, minimum, sqrt
from nnopt.dialects.nn.decompositions.arithmetic import round_half_away
from nnopt.dialects.nn.decompositions.requantization import Rounding, requantize
from nnopt.errors import ModelError
from nnopt.importers.elementwise import parametric_relu
from nnopt.importers.nodes import Takes
from nnopt.importers.tflite.operands import Operand, parameters
from nnopt.importers.tflite.registry import BOUNDS, TFLiteNode, converts
from nnopt.importers.tflite.scope import activated

_SMALLEST_NORM = 1e-6

converts("PRELU")(parametric_relu)


@converts(*BOUNDS)
def clamp(node: TFLiteNode, x: Tensor) -> Tensor:
    return activated(x, node.op_type)


@converts("HARD_SWISH")
def hard_swish(x: Tensor) -> Tensor:
    return x * minimum(maximum(x + 3, 0), 6) * (1 / 6)


@converts("GELU")
def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return build(nn.GeluOp, x, approximate=approximate)


@converts("ADD_N")
def add_all(node: TFLiteNode, *terms: Tensor) -> list[Tensor]:
    return node.as_in_tensorflow("AddN", terms)


@converts("EQUAL", "NOT_EQUAL")
def compare(node: TFLiteNode, x: Tensor, y: Tensor) -> Tensor:
    return equal(x, y) if node.op_type == "EQUAL" else ~equal(x, y)


@converts("SOFTMAX")
def softmax(x: Tensor, *, beta: float) -> Tensor:
    return build(nn.SoftmaxOp, x if beta == 1 else x * beta, axis=x.axis(-1))


@converts("L2_NORMALIZATION")
def l2_normalization(x: Tensor) -> Tensor:
    return x / maximum(sqrt((x * x).reduce("sum", [-1])), _SMALLEST_NORM)


@converts("CAST", takes=Takes.NARROW)
def cast(node: TFLiteNode, x: Tensor) -> Tensor:
    return x.cast(node.result.dtype)


@converts("BITCAST", takes=Takes.NARROW)
def bitcast(node: TFLiteNode, x: Tensor) -> list[Tensor]:
    return node.as_in_tensorflow("Bitcast", x, type=node.result.dtype)


@converts("DEQUANTIZE", takes=Takes.OPERANDS)
def dequantize(x: Operand) -> Tensor:
    """Dequantize integers, or widen float16 weights."""
    return x.real()


@converts("QUANTIZE", takes=Takes.OPERANDS)
def quantize(node: TFLiteNode, x: Operand) -> Tensor:
    """Quantize floats, or requantize integers of up to 32 bits."""
    old, new = x.quantization, node.result.quantization
    if new is None:
        raise ModelError("its output needs a scale")
    if old and old.scale.size == new.scale.size == 1:
        qparams = QuantParams(new.scale.item(), new.zero_point.item(), node.result.dtype)
        steps = x.tensor.cast(I32) - old.zero_point.item()
        return requantize(steps, old.scale.item() / qparams.scale, qparams, Rounding.LITERT)
    # Halves go away from zero here, so the number is a whole step before `nn.quantize` sees it.
    real = x.real().cast(F32)
    scale, _ = parameters(new, real.rank)
    return round_half_away(real / scale) * scale


@converts("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(node: TFLiteNode, shape: Tensor, *, seed: int, seed2: int) -> list[Tensor]:
    op = "RandomUniform" if node.op_type == "RANDOM_UNIFORM" else "RandomStandardNormal"
    return node.as_in_tensorflow(op, shape, seed=seed, seed2=seed2, dtype=F32)
