"""One Keras model in every form that nnopt reads, each written by TensorFlow's own tools."""

import warnings
from pathlib import Path

from tensorflow_graph import convert_variables_to_constants_v2, tf

v1 = tf.compat.v1


def concrete_function(model, folder=None):
    (x,) = model.inputs
    function = tf.function(lambda data: model(data, training=False), autograph=False)
    return function.get_concrete_function(tf.TensorSpec(x.shape, x.dtype, x.name))


def graph_def(model, folder=None):
    frozen = convert_variables_to_constants_v2(concrete_function(model), lower_control_flow=False)
    return frozen.graph.as_graph_def()


def binary_graph(model, folder):
    return Path(tf.io.write_graph(graph_def(model), str(folder), "frozen.pb", as_text=False))


def text_graph(model, folder):
    return Path(tf.io.write_graph(graph_def(model), str(folder), "frozen.pbtxt", as_text=True))


def saved_model(model, folder):
    with warnings.catch_warnings(action="ignore"):
        model.export(folder / "saved", verbose=False)
    return folder / "saved"


def saved_model_file(model, folder):
    return saved_model(model, folder) / "saved_model.pb"


def saved_model_1(model, folder):
    """As TensorFlow 1 wrote them. Its variables are the large constants of the frozen graph."""
    frozen, (x,) = graph_def(model), model.inputs
    weights = {
        x.name: tf.make_ndarray(x.attr["value"].tensor) for x in frozen.node if x.op == "Const"
    }
    with tf.Graph().as_default(), v1.Session() as session:
        data = v1.placeholder(x.dtype, x.shape, "data")
        variables = {
            name: v1.Variable(value, use_resource=False)
            for name, value in weights.items()
            if value.size > 8
        }
        (y,) = tf.import_graph_def(frozen, variables | {x.name: data}, ["Identity:0"])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder / "saved"), {x.name: data}, {"scores": y})
    return folder / "saved"


def keras_file(model, folder, name="model.keras"):
    with warnings.catch_warnings(action="ignore"):
        model.save(folder / name)
    return folder / name


def hdf5_file(model, folder):
    return keras_file(model, folder, "model.h5")


def live_model(model, folder=None):
    return model


FILES = (
    binary_graph,
    text_graph,
    saved_model,
    saved_model_file,
    saved_model_1,
    keras_file,
    hdf5_file,
)
FORMS = (*FILES, graph_def, concrete_function, live_model)
"""Each takes the model and an empty folder, and gives a source."""
