"""Each converter against onnxruntime, in the forms that its operator has had since opset 7."""

from dataclasses import dataclass

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_graph import INT64_MAX, Graph, f32, i64
from oracles import assert_same, run_onnxruntime

import nnopt

RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Fed:
    """An operand given at run time. A bare array is an initializer, and "" is one left out."""

    value: np.ndarray


def weights(*shape):
    return f32(RANDOM.standard_normal(shape))


def floats(*shape):
    return Fed(weights(*shape) * f32(2))


def positive(*shape):
    return Fed(f32(RANDOM.uniform(0.1, 4, shape)))


def integers(*shape, low=-3, high=4, dtype=np.int32):
    return Fed(RANDOM.integers(low, high, shape).astype(dtype))


def truths(*shape):
    return integers(*shape, low=0, high=2, dtype=bool)


def statistics(*shape):
    return weights(*shape), weights(*shape), weights(*shape), positive(*shape).value


FORMS = []


def form(kinds, opsets, *operands, results=1, **attributes):
    for kind in kinds.split():
        for opset in opsets:
            name = "-".join([kind, str(opset), *attributes])
            FORMS.append(pytest.param(kind, opset, operands, attributes, results, id=name))


# Elementwise

form("Abs Ceil Cos Exp Floor Neg Relu Sigmoid Sin Tanh", [7, 22], floats(3, 19))
form("Identity Reciprocal Softplus Elu LeakyRelu HardSigmoid", [7, 22], floats(3, 19))
form("Log Sqrt", [7, 13], positive(3, 19))
form("Erf", [9, 13], floats(3, 19))
form("Round HardSwish Gelu", [20], floats(3, 19))
form("Gelu", [20], floats(3, 19), approximate="tanh")
form("Abs Neg Relu", [14], integers(3, 19))
form("Exp Sqrt Tanh Sigmoid Sin", [13], Fed(RANDOM.uniform(0.1, 4, 19)))
form("Elu LeakyRelu", [7], floats(19), alpha=1.5)
form("HardSigmoid", [7], floats(19), alpha=0.5, beta=0.25)
form("PRelu", [7, 16], floats(2, 3, 5), weights(3, 1))
form("Add Sub Mul Div Less Greater", [7, 14], floats(2, 1, 19), floats(3, 1))
form("Add Sub Mul Div Mod", [14], integers(3, 19), integers(19, low=1))
form("Add Mul Div Mod", [14], *(integers(19, low=1, high=256, dtype=np.uint8) for _ in "ab"))
form("Mod", [10], floats(3, 19), floats(19), fmod=1)
form("Equal", [7, 19], integers(3, 19), integers(19))
form("Less Greater LessOrEqual GreaterOrEqual", [12, 16], integers(3, 19), integers(19))
form("And Or Xor", [7], truths(3, 19), truths(19))
form("Not", [7], truths(3, 19))
form("IsNaN", [9, 20], Fed(f32([1, np.nan, np.inf, -np.inf, 0])))
form("Max Min Sum Mean", [7], floats(3, 5), floats(3, 5))
form("Max Min Sum Mean", [8, 13], floats(3, 5), floats(5), floats(3, 1))
form("Max Sum Mean", [13], floats(3, 5))
form("Pow", [7, 15], positive(3, 19), floats(19))
form("Pow", [7], floats(19), f32(3))
form("Pow", [12], floats(19), integers(19, dtype=np.int64))
form("Pow", [15], integers(19), integers(19, low=0))
form("Where", [9, 16], truths(3, 1), floats(19), floats(2, 1, 1))
form("Clip", [7], floats(19), min=-0.5, max=1.0)
form("Clip", [7], floats(19), max=1.0)
form("Clip", [11, 13], floats(19), f32(-0.5), Fed(f32(1)))
form("Clip", [11], floats(19), "", f32(1))
form("Clip", [13], floats(19), f32(1), f32(-1))
form("Clip", [12], integers(19), np.int32(-1))
for target in ("DOUBLE", "INT8", "INT64", "BOOL"):
    form("Cast", [7, 21], floats(19), to=getattr(TensorProto, target))
for target in ("FLOAT", "UINT8", "INT16", "UINT64", "BOOL"):
    form("Cast", [13], integers(19, low=-300, high=300), to=getattr(TensorProto, target))
form("Cast", [13], truths(19), to=TensorProto.FLOAT)
form("CastLike", [15], floats(19), i64([0]))

# Layers

form("Conv", [7, 22], floats(2, 3, 7, 6), weights(5, 3, 3, 2), weights(5))
form("Conv", [11], floats(1, 3, 7, 6), floats(5, 3, 3, 3), floats(5), kernel_shape=[3, 3])
form("Conv", [11], floats(1, 4, 9), weights(6, 2, 3), group=2, pads=[2, 1], dilations=[2])
form("Conv", [11], floats(1, 2, 4, 5, 4), weights(3, 2, 2, 3, 2), strides=[1, 2, 1])
form("Conv", [11], floats(1, 19, 6, 7), weights(19, 1, 3, 3), group=19, pads=[1, 1, 1, 1])
for padding in ("VALID", "SAME_UPPER", "SAME_LOWER"):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": padding}
    form("Conv", [11], floats(1, 2, 6, 7), weights(3, 2, 3, 2), **window)
    form("MaxPool AveragePool", [11], floats(1, 2, 6, 7), **window)
form("MaxPool AveragePool", [7, 22], floats(2, 3, 6, 7), kernel_shape=[3, 2], pads=[1, 0, 1, 1])
form("MaxPool AveragePool", [10], floats(1, 3, 8), kernel_shape=[3], strides=[2], ceil_mode=1)
form("MaxPool AveragePool", [19], floats(1, 2, 7, 7), kernel_shape=[2, 2], dilations=[2, 3])
form("MaxPool AveragePool", [12], floats(1, 2, 4, 4, 5), kernel_shape=[2, 3, 2])
form("MaxPool", [12], integers(1, 2, 5, dtype=np.int8), kernel_shape=[2], pads=[1, 1])
form("AveragePool", [7, 19], floats(1, 2, 6), kernel_shape=[3], pads=[1, 2], count_include_pad=1)
form("GlobalAveragePool GlobalMaxPool", [7, 22], floats(2, 3, 4, 5))
form("MatMul", [7, 13], floats(2, 3, 5), floats(5, 19))
form("MatMul", [9], integers(3, 5), integers(5, 19))
form("Gemm", [7, 13], floats(3, 5), weights(5, 19), weights(19))
form("Gemm", [11], floats(5, 3), floats(19, 5), transA=1, transB=1, alpha=0.5)
form("Gemm", [9], floats(3, 5), weights(5, 4), floats(3, 4), beta=-0.5)
form("BatchNormalization", [7, 9, 15], floats(2, 3, 4, 5), *statistics(3), epsilon=0.01)
form("BatchNormalization", [15], floats(4, 3), *map(Fed, statistics(3)))
form("BatchNormalization", [7], floats(2, 3, 4), *statistics(3, 4), spatial=0)
form("LayerNormalization", [17], floats(2, 3, 19), weights(19), weights(19))
form("LayerNormalization", [17], floats(2, 3, 5), weights(3, 5), axis=1, epsilon=0.1)
form("InstanceNormalization", [7, 22], floats(2, 3, 4, 5), weights(3), weights(3), epsilon=0.1)
form("Dropout", [7, 10], floats(3, 5), ratio=0.25)
form("Dropout", [13], floats(3, 5), f32(0.25), np.False_, results=2)

# Reductions

REDUCTIONS = "ReduceMean ReduceProd ReduceMax ReduceMin ReduceSumSquare ReduceL1 ReduceL2"
form(f"ReduceSum {REDUCTIONS}", [7], floats(2, 3, 4))
form(f"ReduceSum {REDUCTIONS}", [11], floats(2, 3, 19), axes=[-1, 0], keepdims=0)
form(f"ReduceSum {REDUCTIONS}", [18], floats(2, 3, 19), i64([1]))
form(f"ReduceSum {REDUCTIONS}", [18], integers(3, 5), i64([1]), keepdims=0)
form("ReduceSum", [13], floats(3, 5), i64([]), noop_with_empty_axes=1)
form("ReduceSum", [13], floats(3, 5), i64([]), keepdims=0)
form("Softmax LogSoftmax", [7, 11, 13], floats(2, 3, 19))
form("Softmax LogSoftmax", [11, 13], floats(2, 3, 19), axis=-2)

# Making and moving

form("Constant", [7, 21], value=numpy_helper.from_array(weights(3, 19)))
form("Constant", [12], value_float=1.5)
form("Constant", [12], value_floats=[1.5, -2.0])
form("Constant", [12], value_int=-3)
form("Constant", [12], value_ints=[1, 2**40])
form("ConstantOfShape", [9], i64([2, 3]))
form("ConstantOfShape", [20], i64([]), value=numpy_helper.from_array(i64([7])))
form("Range", [11], i64(10), i64(-3), i64(-4))
form("Range", [11], f32(0.5), f32(3), f32(0.75))
form("Range", [11], np.int32(3), np.int32(1), np.int32(1))
form("Shape Size", [7, 21], floats(2, 3, 4))
form("Shape", [15], floats(2, 3, 4), start=-2, end=9)
form("Reshape", [7, 21], floats(2, 3, 4), i64([0, -1, 2]))
form("Reshape", [14], floats(2, 0), i64([0, 5]), allowzero=1)
form("Flatten", [7, 21], floats(2, 3, 4))
for axis in (0, -1, 3):
    form("Flatten", [11], floats(2, 3, 4), axis=axis)
form("Squeeze", [7, 13], floats(1, 3, 1))
form("Squeeze Unsqueeze", [7], floats(1, 3, 1), axes=[2])
form("Squeeze Unsqueeze", [11], floats(1, 3, 1), axes=[-1, 0])
form("Squeeze Unsqueeze", [13], floats(1, 3, 1), i64([-1, 0]))
form("Transpose", [7], floats(2, 3, 4))
form("Transpose", [21], floats(2, 3, 19), perm=[1, 2, 0])
form("Expand", [8, 13], floats(3, 1), i64([2, 1, 4]))
form("Tile", [7, 13], floats(2, 3), i64([3, 2]))
form("Concat", [7], floats(2, 3), weights(1, 3), floats(4, 3), axis=0)
form("Concat", [13], floats(2, 3), floats(2, 19), axis=-1)
form("Split", [7, 13], floats(6, 2), results=3)
form("Split", [7, 11], floats(2, 5), results=2, axis=1, split=[1, 4])
form("Split", [13], floats(2, 5), i64([2, 0, 3]), results=3, axis=-1)
form("Split", [18], floats(7), results=3, num_outputs=3)
form("Gather", [7, 13], floats(4, 19), integers(2, 3, low=0))
form("Gather", [11], floats(2, 4, 3), i64([-1, 2]), axis=-2)
form("Slice", [7], floats(4, 5), starts=[1, -3], ends=[3, 100])
form("Slice", [9], floats(4, 5), starts=[1], ends=[-1], axes=[1])
form("Slice", [10, 13], floats(4, 5), i64([1]), i64([INT64_MAX]))
form("Slice", [13], floats(4, 5), i64([3, 0]), i64([-9, 5]), "", i64([-2, 3]))
form("Slice", [13], floats(4, 5), np.int32([3]), np.int32([1]), np.int32([-1]))
form("Pad", [7], floats(2, 3), pads=[0, 2, 1, 1], value=1.5)
form("Pad", [11, 21], floats(2, 3), i64([1, -1, 0, 2]), f32(-2))
form("Pad", [18], integers(2, 3), i64([1, 2]), "", i64([-1]))


@pytest.mark.parametrize(("kind", "opset", "operands", "attributes", "results"), FORMS)
def test_matches_onnxruntime(kind, opset, operands, attributes, results):
    g = Graph(kind, opset)

    def add(position, operand):
        if isinstance(operand, Fed):
            return g.input(f"x{position}", operand.value)
        return operand if isinstance(operand, str) else g.constant(operand)

    inputs = [add(position, operand) for position, operand in enumerate(operands)]
    g.outputs = [f"y{position}" for position in range(results)]
    g.nodes.append(helper.make_node(kind, inputs, g.outputs, **attributes))
    expected, module = run_onnxruntime(g.model(), g.feeds), nnopt.load(g.model())
    assert_same(nnopt.evaluate(module, g.feeds), expected)
    for level in (0, 3):
        assert_same(nnopt.compile(module, opt_level=level).run(g.feeds), expected)


@pytest.mark.parametrize(("shape", "swapped"), [((5,), 1), ((2, 3, 5), 0), ((2, 5, 3), 1)])
def test_gemm_takes_any_rank_from_opset_29(shape, swapped):
    g = Graph(opset=29)
    a, b, c = g.normal(*shape), g.normal(7, 5), g.normal(7)
    g.output("y", "Gemm", g.input("a", a), b, c, transA=swapped, transB=1)
    rows = a.swapaxes(-1, -2) if swapped and a.ndim > 1 else a
    assert_same(nnopt.compile(g.model()).run(g.feeds), {"y": rows @ b.T + c})
