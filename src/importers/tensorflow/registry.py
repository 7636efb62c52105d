"""TensorFlow's table of converters, whose signatures mirror the definitions in `tf.raw_ops`.

A list of inputs, such as ConcatV2's `values`, is one parameter. Attributes come with TensorFlow's
defaults filled in, and results are cast to the types that the node declares.

A converter may leave out the attributes that give types and counts, and those it `ignores`. Any
other that it leaves out must have its default value, or else the node is refused.
"""

from nnopt.importers.registry import ConverterTable
from nnopt.importers.tensorflow.values import Value

CONVERTERS = ConverterTable[Value]()
converts = CONVERTERS.register
