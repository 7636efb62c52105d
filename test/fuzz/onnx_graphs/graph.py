"""Drafts and finished cases in the ONNX format."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from draft import I64, BadIndex, Case, Draft, Value, is_fixed
from onnx import helper, numpy_helper
from rounding import Exact

from onnx_graphs.reference import OPSET, run_graph, run_node

IR_VERSION = 9


@dataclass(frozen=True)
class OnnxCase(Case):
    suffix = ".onnx"

    def reference(self, feeds, rounding):
        graph = onnx.load_from_string(self.file).graph
        names = [output.name for output in graph.output]
        return dict(zip(names, run_graph(graph, feeds, rounding), strict=True))


class OnnxDraft(Draft):
    def __init__(self, choose):
        super().__init__(choose)
        self.nodes, self.results, self.required_outputs = [], [], []
        self.depth = 0
        # An inner graph shares all of the following with the graph around it.
        self.inputs, self.initializers, self.bad_indices = [], [], []
        self._used, self._numbers = set(), itertools.count()
        self._arrays = [{} for _ in range(self.run_count)]

    def inner(self):
        """A draft for a branch or a loop's body."""
        inner = copy.copy(self)
        inner.nodes, inner.results, inner.values = [], [], list(self.values)
        inner.depth += 1
        return inner

    def define(self, stem, arrays):
        return self._record(f"{stem}{next(self._numbers)}", arrays)

    def _record(self, name, arrays):
        for known, array in zip(self._arrays, arrays, strict=True):
            known[name] = array
        return Value(name, tuple(arrays))

    def input(self, arrays):
        self.inputs.append(self.define("x", arrays))
        return self.inputs[-1]

    def constant(self, array, dtype=None):
        value = self.define("c", [np.asarray(array, dtype)] * self.run_count)
        self.initializers.append(numpy_helper.from_array(value.arrays[0], value.name))
        return value

    def ints(self, numbers):
        return self.constant(numbers, I64)

    def op(self, kind, *inputs, **attributes):
        return self.ops(1, kind, *inputs, **attributes)[0]

    def ops(self, count, kind, *inputs, **attributes):
        """Add a node with `count` results. It has the name of the first."""
        names = [f"{kind.lower()}{next(self._numbers)}" for _ in range(count)]
        operands = [x.name if x else "" for x in inputs]
        node = helper.make_node(kind, operands, names, names[0], **attributes)
        by_run = [run_node(node, known, Exact()) for known in self._arrays]
        results = list(map(self._record, names, zip(*by_run, strict=True)))
        self.nodes.append(node)
        self.results += results
        self._used.update(operands)
        return results

    def expect_index_error(self, result, indices, bad):
        """With `bad` as the first run's `indices`, the node that gives `result` must fail."""
        self.required_outputs.append(result)
        self.bad_indices.append(({indices.name: bad}, result.name))

    def describe(self, value):
        shape = [size if is_fixed(size) else self.symbol(size) for size in value.shape]
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(value.name, element, shape)

    def as_attribute(self, inputs, outputs):
        copies = [self.op("Identity", output) for output in outputs]
        name = f"graph{next(self._numbers)}"
        return helper.make_graph(self.nodes, name, map(self.describe, inputs), map(_typed, copies))

    def finish(self):
        """Every result that nothing reads is an output, and so are a few that something does."""
        outputs = [
            x
            for x in self.results
            if x.name not in self._used or x in self.required_outputs or self.choose.one_in(12)
        ]
        inputs = map(self.describe, self.inputs)
        graph = helper.make_graph(self.nodes, "g", inputs, map(_typed, outputs), self.initializers)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        runs = [{x.name: x.arrays[run] for x in self.inputs} for run in range(self.run_count)]
        bad_indices = [BadIndex(runs[0] | change, node) for change, node in self.bad_indices]
        return OnnxCase(model.SerializeToString(), runs, bad_indices)


def _typed(value):
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(value.name, element, [None] * value.rank)
