"""Small modules for tests of dialects and passes: building, compiling and looking into them."""

from pathlib import Path

import numpy as np
from tolerances import small_magnitude
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

import nnopt
from nnopt.dialects import index, loop, nn, storage
from nnopt.dialects.dtypes import F32
from nnopt.dialects.nn.builder import Tensor, build, building, constant

FILECHECK = Path(__file__).parents[1] / "filecheck"


def parse(text):
    return storage.parse(text, "test.mlir", Path())


def normal(*shape, seed=0, dtype=np.float32):
    """Seeded data of both signs. Different shapes give different values."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def tensor(*shape, dtype=F32):
    """A tensor type in which strings stand for symbols."""
    sizes = [index.symbol(size) if isinstance(size, str) else size for size in shape]
    return nn.TensorType.of(np.dtype(dtype), sizes)


def traced(function, *inputs):
    """The `nn` module of a function on `Tensor`s. `inputs` are tensor types or example arrays."""
    types = [x if isinstance(x, nn.TensorType) else tensor(*x.shape, dtype=x.dtype) for x in inputs]
    block = Block(arg_types=types)
    with building(block.add_op):
        results = function(*map(Tensor, block.args))
    results = results if isinstance(results, tuple | list) else [results]
    outputs = {f"y{number}": result.value for number, result in enumerate(results)}
    names = [f"x{number}" for number in range(len(inputs))]
    return ModuleOp([nn.Graph.around(block, names, outputs).function])


def one_kernel(buffers, body, schedule=None, weights=None):
    """A `loop` module that calls one kernel. The last of `buffers`, as `%name: type`, is written.

    `weights` is an array that the program passes for the buffer `%w`, as a constant.
    """
    names = [buffer.partition(":")[0] for buffer in buffers]
    given = [b for b in buffers if weights is None or not b.startswith("%w:")]
    inputs = ", ".join(f'"{buffer[1:].partition(":")[0]}"' for buffer in given[:-1])
    steps = "" if schedule is None else f"schedule [{schedule}]"
    held = ""
    if weights is not None:
        values = ", ".join(f"{value:.9e}" for value in weights.ravel())
        held = f"%w = loop.constant [{values}] : f32{list(weights.shape)}"
    return parse(f"""
        loop.kernel @k({", ".join(buffers)}) {steps} {{
          {body}
        }}
        loop.program @main({", ".join(given)}) inputs [{inputs}] outputs ["out"] {{
          {held}
          loop.call @k({", ".join(names)})
        }}""")


def optimized(module, passes):
    """A verified copy of `module` after the passes."""
    module = module.clone()
    nnopt.optimize(module, passes)
    module.verify()
    return module


def on_machine(module, machine):
    module.attributes["loop.machine"] = loop.MachineAttr(machine)
    return module


def tensor_ops(module):
    return [op for op in nn.Graph.of(module).block.walk() if isinstance(op, nn.TensorOp)]


def op_names(module):
    """The `nn` ops in order, without the constants."""
    ops = tensor_ops(module)
    return [op.name.removeprefix("nn.") for op in ops if not isinstance(op, nn.ConstantOp)]


def kernels(module):
    return [op for op in module.ops if isinstance(op, loop.KernelOp)]


def assert_close(actual, expected, tolerance=1e-5, terms=None):
    """Equal shapes, and each value within `tolerance` of its own size.

    A sum that cancels keeps the error of its `terms`, whose size is by default that of the smaller
    results. A subnormal may be flushed to 0.
    """
    assert actual.shape == np.shape(expected)
    floor = tolerance * (small_magnitude(expected) if terms is None else terms)
    np.testing.assert_allclose(actual, expected, tolerance, max(floor, 2.0**-125))


def conv(x, w, b=None, pad=0, stride=1, dilation=1, groups=1):
    """`nn.conv` with the same settings on every spatial axis. Arrays become constants."""
    operands = [constant(a) if isinstance(a, np.ndarray) else a for a in (x, w, b) if a is not None]
    return build(nn.ConvOp, *operands, groups=groups, **_sliding(x, pad, stride, dilation))


def max_pool(x, size, pad=0, stride=1):
    return build(nn.MaxPoolOp, x, window=(size,) * (x.rank - 2), **_sliding(x, pad, stride, 1))


def average_pool(x, size, pad=0, stride=1, counted=0):
    spatial = x.rank - 2
    window, counted_pads = (size,) * spatial, (counted,) * 2 * spatial
    settings = _sliding(x, pad, stride, 1)
    return build(nn.AveragePoolOp, x, window=window, counted_pads=counted_pads, **settings)


def relu(x):
    return build(nn.ReluOp, x)


def _sliding(x, pad, stride, dilation):
    spatial = x.rank - 2
    pads = (pad,) * 2 * spatial if isinstance(pad, int) else pad
    return {"pads": pads, "strides": (stride,) * spatial, "dilations": (dilation,) * spatial}


# What the ops mean, in NumPy and float64.


def numpy_windows(x, window, pad=0, stride=1, dilation=1, fill=0.0):
    """Batch, channel, output position, then the cells of the window."""
    spatial = x.ndim - 2
    pads = (pad,) * 2 * spatial if isinstance(pad, int) else pad
    widths = [(0, 0), (0, 0), *zip(pads[:spatial], pads[spatial:], strict=True)]
    padded = np.pad(x.astype(np.float64), widths, constant_values=fill)
    spans = [(size - 1) * dilation + 1 for size in window]
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, x.ndim))
    return views[..., *[slice(None, None, stride)] * spatial, *[slice(0, None, dilation)] * spatial]


def numpy_conv(x, w, b=None, pad=0, stride=1, dilation=1, groups=1):
    windows = numpy_windows(x, w.shape[2:], pad, stride, dilation)
    summed = [1, *range(x.ndim, windows.ndim)], range(1, w.ndim)
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    y = np.concatenate([np.tensordot(part, filters, summed) for part, filters in pairs], -1)
    return np.moveaxis(y if b is None else y + b, -1, 1)


def numpy_max_pool(x, size, pad=0, stride=1):
    windows = numpy_windows(x, (size,) * (x.ndim - 2), pad, stride, fill=-np.inf)
    return windows.max(tuple(range(x.ndim, windows.ndim)))


def numpy_softmax(x, axis=-1):
    powers = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def numpy_layer_norm(x, epsilon=1e-5, axes=-1):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
