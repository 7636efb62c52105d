"""Random layers that `nnopt.quantize` quantizes with no samples, in int8 or int4.

A value that rounds the other way changes all that follows, so each layer reads an input, whose
values are multiples of 1/64: a rotation sums those exactly, in any order. Compiled code must then
equal `nnopt.evaluate` up to the order of its float sums. That, and the exported file in
onnxruntime, must be near the float model in `onnx.reference`.
"""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from builds import KINDS, random_build
from differential import GraphTrial
from draft import F32
from onnx_graphs.graph import OnnxDraft
from quantized_graphs import convolution
from rounding import Exact
from sandbox import Failure

import nnopt

_DEPTHS = (15, 16, 17, 32, 40, 64, 96, 124, 128, 192, 250, 256, 384)
_MOST_ERROR = {"int8": 0.05, "int4": 0.3}
_ORDER_ERROR = 1e-5
_ENOUGH = 32
"""With fewer results that are not zero, the signal may be weak by chance."""


class Layers(OnnxDraft):
    def __init__(self, choose):
        super().__init__(choose)
        self.has_extremes = False

    def data(self, shape):
        """Some have outliers, and some a first row of zeros."""
        outliers, zeros, arrays = self.choose.one_in(3), self.choose.one_in(4), []
        for sizes in self.shapes_by_run(shape):
            x = self.rng.standard_normal(sizes)
            x *= np.where(self.rng.random(sizes) < 0.02 * outliers, 8, 1)
            x[: int(zeros)] = 0
            arrays.append(np.float32(np.rint(64 * x) / 64))
        x = self.input(arrays)
        return self.op("Relu", x) if self.choose.one_in(3) else x

    def filters(self, shape, axis):
        weights = self.rng.standard_normal(shape) / np.sqrt(np.prod(shape) / shape[axis])
        if self.choose.one_in(6):
            np.moveaxis(weights, axis, 0)[0] = 0
        return self.constant(weights, F32)

    def product(self, x):
        columns = self.choose.size(130)
        y = self.op("MatMul", x, self.filters((x.shape[-1], columns), 1))
        if self.choose.one_in(2):
            y = self.op("Add", y, self.constant(self.rng.standard_normal(columns), F32))
        return self.op("Relu", y) if self.choose.one_in(3) else y


def dense(g):
    """Several products may read one input, as the query, the key and the value do."""
    depth, rows = g.choose.one_of(_DEPTHS), g.shape(g.choose.integer(1, 3), 70)
    if g.choose.one_in(4):
        x = g.op("Transpose", g.data((depth, *rows)), perm=[*range(1, len(rows) + 1), 0])
    else:
        x = g.data((*rows, depth))
    return [g.product(x) for _ in range(g.choose.integer(1, 3))][-1]


def convolve(g):
    space = g.at_least([g.dimension(13) for _ in range(g.choose.integer(1, 2))], 1)
    return convolution(g, g.data((g.dimension(3), g.choose.one_of((3, 8, 17, 32, 64)), *space)))


def embed(g):
    """The table's rows reach the product as multiples of 1/64 too, since each holds a 127."""
    count, depth = g.choose.size(65), g.choose.one_of(_DEPTHS)
    table = g.rng.integers(-127, 128, (count, depth))
    table[:, 0] = 127
    shapes = g.shapes_by_run(g.shape(g.choose.integer(1, 2), 20))
    ids = g.input([g.rng.integers(-count, count, shape) for shape in shapes])
    return g.product(g.op("Gather", g.constant(table / 64, F32), ids, axis=0))


@dataclass(frozen=True)
class DynamicTrial(GraphTrial):
    weights: str = "int8"

    @staticmethod
    def random(choose, max_steps, every_level, gpu=None):
        kinds = KINDS if every_level else [choose.one_of((*KINDS, "O3", "O3"))]
        builds = tuple(random_build(choose, kind, gpu) for kind in kinds)
        case = Layers(choose).grown((dense, dense, convolve, embed), min(max_steps, 2))
        return DynamicTrial(case, builds, choose.one_of(("int8", "int8", "int4")))

    def _check(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            path.write_bytes(self.case.file)
            module = nnopt.quantize(path, weights=self.weights)
            stored, exported = path.with_suffix(".mlir"), path.with_name("exported.onnx")
            nnopt.save(module, stored)
            nnopt.save(module, exported)
            runs = self.case.runs
            exact = [self.case.reference(feeds, Exact()) for feeds in runs]
            simulated = [nnopt.evaluate(module, feeds) for feeds in runs]
            complaints = {
                "nnopt.evaluate": _differs(simulated, exact, _MOST_ERROR[self.weights], _ENOUGH),
                "onnxruntime": self._differs_in_onnxruntime(exported, exact),
            }
            for number, build in enumerate(self.builds):
                source = exported if (number + len(self.case.file)) % 3 == 0 else stored
                with build.guards.installed() as guards:
                    model = build.compile(source)
                    got = [guards.run(model, feeds) for feeds in runs]
                complaints[f"{build}, {source.name}"] = _differs(got, simulated, _ORDER_ERROR, 0)
        for subject, complaint in complaints.items():
            if complaint:
                return Failure("mismatch", f"{subject}\n{self.weights}\n{complaint}")
        counts = Counter(f"builds, {build.kind}" for build in self.builds)
        counts[f"dynamic layers, {self.weights}"] = nnopt.quantization_report(module).dynamic_layers
        return counts

    def _differs_in_onnxruntime(self, path, exact):
        from nnopt.support.real_onnxruntime import real_session

        session = real_session(str(path), None, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        # onnxruntime's kernels do not all take empty tensors.
        pairs = zip(self.case.runs, exact, strict=True)
        filled = [(feeds, want) for feeds, want in pairs if all(x.size for x in feeds.values())]
        got = [dict(zip(names, session.run(names, feeds), strict=True)) for feeds, _ in filled]
        return _differs(got, [want for _, want in filled], _MOST_ERROR[self.weights], _ENOUGH)


def _differs(results, expected, tolerance, enough):
    """The tolerance is relative to an output's norm, or to 1 for each element if that is more."""
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        for name, want in wanted.items():
            if (got[name].dtype, got[name].shape) != (want.dtype, want.shape):
                return f"'{name}' is {got[name].dtype}{got[name].shape}, not {want.shape}"
            error = np.linalg.norm(got[name] - want) / max(np.linalg.norm(want), want.size**0.5, 1)
            if np.isnan(error) or (np.count_nonzero(want) >= enough and error > tolerance):
                return f"in run {number}, '{name}' has a relative error of {error:.2g}"
    return None
