"""Building TensorFlow graphs from Python functions, and comparing an engine with TensorFlow."""

import os
from dataclasses import dataclass

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

import numpy as np
import tensorflow as tf
from oracles import assert_same
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from nnopt.dialects.nn.signature import Specialization
from nnopt.importers.frontend import InputBindings
from nnopt.importers.tensorflow.graph import Importer


def import_graph(graph, inputs=None, outputs=None, fixed=None):
    return Importer(graph, inputs, outputs, fixed or Specialization()).build(InputBindings())


@dataclass(frozen=True)
class Graph:
    """A frozen graph, with the tensor that each of its inputs and outputs stands for."""

    definition: tf.compat.v1.GraphDef
    inputs: dict[str, str]
    outputs: dict[str, str]

    def module(self, **fixed):
        return import_graph(self.definition, self.inputs, self.outputs, Specialization(**fixed))

    def expected(self, feeds):
        """What TensorFlow computes, with its graph optimisations off."""
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            tf.import_graph_def(self.definition, name="")
            results = session.run(self.outputs, {self.inputs[x]: feeds[x] for x in feeds})
        return {name: np.asarray(results[name]) for name in self.outputs}


def feeds_of(arrays):
    return {f"x{position}": np.asarray(array) for position, array in enumerate(arrays)}


def _specs(arrays, shapes):
    feeds = feeds_of(arrays)
    shapes = shapes or [x.shape for x in feeds.values()]
    pairs = zip(feeds.items(), shapes, strict=True)
    return [tf.TensorSpec(shape, x.dtype, name) for (name, x), shape in pairs]


def _graph(definition, inputs, outputs):
    return Graph(
        definition,
        {f"x{position}": x.name for position, x in enumerate(inputs)},
        {f"y{position}": y.name for position, y in enumerate(outputs)},
    )


def traced(function, *arrays, shapes=None, lower_control_flow=False):
    """`function` as a frozen `tf.function` of inputs like `arrays`. `shapes` may hold None."""
    concrete = tf.function(function, autograph=False).get_concrete_function(*_specs(arrays, shapes))
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=lower_control_flow)
    return _graph(frozen.graph.as_graph_def(), frozen.inputs, frozen.outputs)


def built(function, *arrays, shapes=None):
    """The graph exactly as `function` builds it. Faster than `traced`, but without variables."""
    with tf.Graph().as_default() as graph:
        specs = _specs(arrays, shapes)
        inputs = [tf.compat.v1.placeholder(x.dtype, x.shape, x.name) for x in specs]
        outputs = [tf.convert_to_tensor(y) for y in tf.nest.flatten(function(*inputs))]
    return _graph(graph.as_graph_def(), inputs, outputs)


def check(engine, graph, *cases, **tolerances):
    """Run one compilation of the graph on each case, a list of arrays, as TensorFlow does."""
    run = engine(graph.module())
    for feeds in map(feeds_of, cases):
        assert_same(run(feeds), graph.expected(feeds), **tolerances)


def check_function(engine, function, *arrays, shapes=None, **tolerances):
    check(engine, built(function, *arrays, shapes=shapes), arrays, **tolerances)
