"""Drafts and finished cases as frozen TensorFlow graphs."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
from draft import Case, Draft, Value, is_fixed

from tensorflow_graphs.program import Block, Call, Name, run, run_call, tf


@dataclass(frozen=True, kw_only=True)
class TensorFlowCase(Case):
    calls: tuple[Call, ...]
    outputs: tuple[str, ...]
    suffix = ".pb"

    def reference(self, feeds, rounding):
        values = run(self.calls, feeds, rounding)
        return {f"{name}_out": np.asarray(values[name]) for name in self.outputs}


class TensorFlowDraft(Draft):
    def __init__(self, choose):
        super().__init__(choose)
        self.has_extremes = False  # What TensorFlow does with NaN differs from kernel to kernel.
        self.uses_frames = choose.one_in(2)
        self.calls, self.results, self.depth = [], [], 0
        # An inner draft shares all of the following with the draft around it.
        self.inputs, self.constants = [], []
        self._used, self._numbers = set(), itertools.count()
        self._arrays = [{} for _ in range(self.run_count)]

    def define(self, stem, arrays):
        value = Value(f"{stem}{next(self._numbers)}", tuple(map(np.asarray, arrays)))
        for known, array in zip(self._arrays, value.arrays, strict=True):
            known[value.name] = array
        return value

    def input(self, arrays):
        self.inputs.append(self.define("x", arrays))
        return self.inputs[-1]

    def constant(self, array, dtype=None):
        value = self.define("c", [np.asarray(array, dtype)] * self.run_count)
        self.constants.append(Call(value.name, "constant", {"value": value.arrays[0]}, 0, True))
        return value

    def exact(self, op, /, **arguments):
        """For an op that only moves or picks elements."""
        return self.op(op, is_exact=True, **arguments)

    def op(self, op, /, output=0, is_exact=False, **arguments):
        arguments = {name: self._named(x) for name, x in arguments.items()}
        call = Call("", op, arguments, output, is_exact)
        value = self.define(op.lower(), [run_call(call, known) for known in self._arrays])
        self.calls.append(Call(value.name, op, arguments, output, is_exact))
        self.results.append(value)
        return value

    def _named(self, argument):
        if isinstance(argument, Value):
            self._used.add(argument.name)
            return Name(argument.name)
        return list(map(self._named, argument)) if isinstance(argument, list) else argument

    def block(self, build, *examples):
        """What `build(draft, *parameters)` adds, for parameters that are like `examples`."""
        inner = copy.copy(self)
        inner.calls, inner.results, inner.values = [], [], list(self.values)
        inner.depth += 1
        parameters = [inner.define("p", arrays) for arrays in examples]
        result = self._named(build(inner, *parameters))
        return Block(tuple(x.name for x in parameters), tuple(inner.calls), result.text)

    def finish(self):
        """Every result that nothing reads is an output, and so are a few that something does."""
        wanted = (x for x in self.results if x.name not in self._used or self.choose.one_in(12))
        calls, outputs = (*self.constants, *self.calls), tuple(x.name for x in wanted)
        runs = [{x.name: x.arrays[run] for x in self.inputs} for run in range(self.run_count)]
        file = self._build(calls, outputs).SerializeToString(deterministic=True)
        return TensorFlowCase(file, runs, calls=calls, outputs=outputs)

    def _build(self, calls, outputs):
        v1 = tf.compat.v1
        (v1.disable_control_flow_v2 if self.uses_frames else v1.enable_control_flow_v2)()
        with tf.Graph().as_default() as graph:
            shapes = {x: [n if is_fixed(n) else None for n in x.shape] for x in self.inputs}
            inputs = {x.name: v1.placeholder(x.dtype, shapes[x], x.name) for x in self.inputs}
            values = run(calls, inputs)
            # By way of one node, so that even an input that is read for nothing is still needed.
            results = tf.identity_n([*(values[name] for name in outputs), *inputs.values()])
            for name, result in zip(outputs, results, strict=False):
                tf.identity(result, f"{name}_out")
        return graph.as_graph_def()
