"""A TensorFlow graph that is refused gets one error with all of its causes."""

import numpy as np
import pytest
from tensorflow_graph import built, tf

import nnopt


def test_ops_types_and_attributes_are_listed_together():
    def function(x, words, z):
        x = tf.math.lgamma(x, name="first") + tf.strings.to_number(words, name="parse")
        x = tf.raw_ops.Cast(x=x, DstT=tf.float16, Truncate=True, name="cut")
        return x, tf.math.real(z), tf.signal.rfft(tf.cast(x, tf.float32))

    x = np.ones(4, np.float32)
    graph = built(function, x, np.array(["1"], object), x.astype(np.complex64))
    with pytest.raises(nnopt.UnsupportedError) as caught:
        graph.module()
    _, ops, text, numbers, attribute, output = str(caught.value).split("\n  - ")
    assert "Lgamma (node 'first')" in ops and "StringToNumber (node 'parse')" in ops
    assert "'x1'" in text and "string" in text
    assert "'x2'" in numbers and "complex64" in numbers
    assert "node 'cut' (Cast): the attribute 'Truncate'" in attribute
    assert "complex numbers cannot be an output" in output
