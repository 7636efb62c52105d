"""Convolutions large enough for Winograd's method, on the data that it is bad at.

Each output is held to a tolerance of its own, which only its receptive field sets. NaN and
infinity must stand exactly where the definition puts them, and whole numbers must be exact.
"""

import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
from builds import random_build
from differential import SECONDS_PER_BUILD, GraphTrial
from onnx import TensorProto, helper, numpy_helper
from onnx_graphs.graph import IR_VERSION, OnnxCase
from onnx_graphs.reference import OPSET, run_node
from rounding import Exact
from sandbox import Failure

from nnopt.lowering.tile_and_fuse import bands

TOLERANCE = 2e-5
"""Relative to the sum of the magnitudes of an output's own terms."""
UNDERFLOW, OVERFLOW = 1e-33, 1e38
RUNS = 4


def _trained(rng, shape):
    return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))


def _uneven(rng, shape):
    """As after folding batch norms: channels and filters differ in scale, and some are dead."""
    scales = [10 ** rng.uniform(-2, 2, n) * (rng.random(n) > 0.1) for n in shape[:2]]
    return (_trained(rng, shape).T * scales[0] * scales[1][:, None]).T


def _choosy(rng, shape):
    """Some filters ignore the first channel."""
    weights = _trained(rng, shape)
    weights[rng.random(shape[0]) < rng.random(), 0] = 0
    return weights


_WEIGHTS = {
    "trained": _trained,
    "uneven": _uneven,
    "ones": lambda rng, shape: np.ones(shape),
    "binary": lambda rng, shape: rng.choice([-1, 1], shape),
    "positive": lambda rng, shape: rng.random(shape),
    "masked": lambda rng, shape: _trained(rng, shape) * (rng.random(shape[2:]) < 0.6),
    "choosy": _choosy,
    "pruned": lambda rng, shape: _trained(rng, shape) * (rng.random(shape) < 0.1),
}
_WEIGHT_KINDS = ("trained",) * 12 + ("uneven", "choosy") * 4 + tuple(_WEIGHTS)


def random_weights(choose, rng, shape):
    return _WEIGHTS[choose.one_of(_WEIGHT_KINDS)](rng, shape).astype(np.float32)


def _region(rng, shape, longest):
    """A box in one image of the batch, in all channels or in one."""
    channels = slice(None) if rng.random() < 0.6 else rng.integers(shape[1])
    starts = [rng.integers(size) for size in shape[2:]]
    box = (slice(start, start + rng.integers(1, longest + 1)) for start in starts)
    return rng.integers(shape[0]), channels, *box


def random_image(rng, shape):
    x = [
        lambda: rng.standard_normal(shape),
        lambda: np.maximum(rng.standard_normal(shape), 0),
        lambda: np.ones(shape),
        lambda: rng.integers(-3, 4, shape).astype(float),
    ][rng.integers(4)]()
    for _ in range(rng.integers(3)):
        match rng.integers(6):
            case 0:
                x[_region(rng, shape, 12)] = 0
            case 1:
                x[_region(rng, shape, 1)] = rng.choice([np.nan, np.inf, -np.inf])
            case 2:
                x[_region(rng, shape, 2)] = rng.choice([-9999, 65535, 1e6, 1e20, -3.4e38])
            case 3:  # On both sides of the guard's threshold.
                x[_region(rng, shape, 1)] *= 10 ** rng.uniform(0.5, 3)
            case 4:
                x[_region(rng, shape, 12)] *= 10 ** rng.uniform(-2, 2)
            case 5:
                x *= rng.choice([1e-24, 1e-10, 1e10, 1e30])
    if rng.random() < 0.15:  # A mask or a depth map beside the features.
        x[:, 0] = rng.choice([1, 1e4])
    with np.errstate(over="ignore"):
        return x.astype(np.float32)


@dataclass(frozen=True)
class ImageTrial(GraphTrial):
    weights: np.ndarray
    bias: np.ndarray
    pads: tuple[int, ...]
    has_relu: bool
    has_small_bands: bool

    @staticmethod
    def random(choose, max_steps, every_level, gpu=None):
        rng, rank = np.random.default_rng(choose.seed()), choose.one_of((2, 2, 2, 1))
        channels, filters = (choose.integer(28, 72) * (3 - rank) for _ in range(2))
        weights = random_weights(choose, rng, (filters, channels, *[3] * rank))
        bias = rng.integers(-2, 3, filters).astype(np.float32) * choose.one_in(3)
        pads = (1,) * 2 * rank
        pads = tuple(choose.integer(0, 2) for _ in pads) if choose.one_in(3) else pads

        def shape(least):
            space = (choose.integer(least, 40 if rank == 2 else 900) for _ in range(rank))
            return [choose.integer(1, 3), channels, *space]

        declared = shape(20 if rank == 2 else 400)
        dynamic = choose.one_of(((), (0,), (0, 2, 3)))
        shapes = [
            [drawn if axis in dynamic else declared[axis] for axis, drawn in enumerate(shape(3))]
            for _ in range(RUNS)
        ]
        declared = [f"n{axis}" if axis in dynamic else n for axis, n in enumerate(declared)]
        has_relu = choose.one_in(2)
        file = _model(declared, weights, bias, pads, has_relu)
        case = OnnxCase(file, [{"x": random_image(rng, shape)} for shape in shapes])
        build = random_build(choose, "O3", gpu)
        return ImageTrial(case, (build,), weights, bias, pads, has_relu, choose.one_in(2))

    def attempt(self, sandbox):
        return sandbox.call(2 * SECONDS_PER_BUILD, self._check)

    def _check(self):
        (build,) = self.builds
        small_bands = mock.patch.object(bands, "CACHES_PER_BAND", 0)
        with (
            tempfile.NamedTemporaryFile(suffix=".onnx") as file,
            build.guards.installed() as guards,
        ):
            Path(file.name).write_bytes(self.case.file)
            with small_bands if self.has_small_bands else nullcontext():
                model = build.compile(file.name)
            for number, feeds in enumerate(self.case.runs):
                if complaint := self._complaint(feeds["x"], guards.run(model, feeds)["y"]):
                    return Failure("mismatch", f"{build}\nin run {number}, {complaint}")
        uses_winograd = any("winograd" in kernel.name for kernel in model.kernels)
        return Counter({"runs": RUNS, "models with Winograd's kernels": int(uses_winograd)})

    @np.errstate(all="ignore")
    def _complaint(self, x, got):
        want = _convolve(x, self.weights, self.bias, self.pads)
        finite = np.where(np.isfinite(x), x, 0)
        terms = _convolve(abs(finite), abs(self.weights), abs(self.bias), self.pads)
        is_whole = all((a == np.rint(a)).all() for a in (finite, self.weights))
        tolerance = np.where(is_whole & (terms < 2**24), 0, TOLERANCE * terms + UNDERFLOW)
        want = np.maximum(want, 0) if self.has_relu else want
        right = (got == want) | (np.isnan(got) & np.isnan(want)) | (abs(got - want) <= tolerance)
        if not (wrong := ~right & (terms < OVERFLOW)).any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        return f"{wrong.sum()} elements are wrong; at {list(at)} it is {got[at]}, not {want[at]}"


def _conv_node(pads):
    ones = [1] * (len(pads) // 2)
    settings = {"pads": pads, "strides": ones, "dilations": ones, "group": 1}
    return helper.make_node("Conv", ["x", "w", "b"], ["sums"], **settings)


def _convolve(x, w, b, pads):
    values = {name: array.astype(np.float64) for name, array in zip("xwb", (x, w, b), strict=True)}
    return run_node(_conv_node(pads), values, Exact())[0]


def _model(shape, weights, bias, pads, has_relu):
    nodes = [
        _conv_node(pads),
        helper.make_node("Relu" if has_relu else "Identity", ["sums"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * len(shape))],
        [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(bias, "b")],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()
