"""Small ONNX graphs of one layer each, timed beside onnxruntime by `python -m bench.layers`.

Each of these modules adds one family of cases as it is imported.
"""

from bench.layers import (  # noqa: F401
    attention,
    calls,
    convolutions,
    elementwise,
    in_networks,
    indexing,
    movement,
    pools,
    products,
    reductions,
    sampling,
    sequences,
)
