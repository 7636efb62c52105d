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

COMPLEX_FORMS = ConverterTable[Value]()
"""The converters for nodes that have a complex input or output."""
on_complex = COMPLEX_FORMS.register

LINEAR_OPS = frozenset(
    """
    Add AddN AddV2 BiasAdd BroadcastTo Concat ConcatV2 Cumsum EnsureShape ExpandDims Fill Gather
    GatherNd GatherV2 Mean MirrorPad Neg Pack Pad PadV2 Rank Reshape Reverse ReverseV2 Roll
    ScatterNd Select SelectV2 Shape ShapeN Size Slice Split SplitV Squeeze StridedSlice Sub Sum Tile
    Transpose Unpack ZerosLike
    """.split()  # noqa: SIM905
)
"""The ops whose ordinary converter serves each part of a complex tensor."""
