"""Encoding categories, which are integers, floats or strings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnopt.dialects.dtypes import F32, I64, U64, Array, highest
from nnopt.dialects.nn.builder import Tensor, constant, equal, minimum, where
from nnopt.errors import ModelError
from nnopt.importers.checks import assert_all
from nnopt.importers.onnx.labels import Strings, like
from nnopt.importers.onnx.registry import OnnxNode, converts

SPARE_ENTRIES = 1024
"""Integer keys index a table directly if that takes no more entries than this, and 4 per key."""

_UNUSED = "_Unused"


def _rounded_up(size: int) -> int:
    """Tables have few different sizes, so that the encoders of a wide model share kernels."""
    return 1 << (size - 1).bit_length()


def _positions(node: OnnxNode, x: Tensor, keys: Array) -> Tensor:
    """Find each element among the keys. One that is absent gets the position after the last."""
    if isinstance(x, Strings) != (keys.dtype == object) or not keys.size:
        kind = "strings" if isinstance(x, Strings) else "numbers"
        raise ModelError(f"the input holds {kind}, but the node has no such keys")
    count, keys = keys.size, node.vocabulary.encoded(keys) if keys.dtype == object else keys
    distinct, places = np.unique(keys, return_index=True)  # NaN comes last, and only once.
    if keys.dtype.kind != "f" or x.dtype.kind != "f":
        found = _search(x.cast(I64), distinct.astype(I64), places, count)
        return where(equal(x, x), found, count) if x.dtype.kind == "f" else found  # NaN casts to 0.
    is_nan = np.isnan(distinct)
    of_nan = int(places[-1]) if is_nan[-1] and node.opset >= 4 else count
    numbers = _search(x, distinct[~is_nan].astype(x.dtype), places[~is_nan], count)
    return where(equal(x, x), numbers, of_nan)


def _search(x: Tensor, keys: Array, places: Array, absent: int) -> Tensor:
    """Give the place of the key that equals each element. The keys ascend."""
    if not keys.size:
        return constant(absent, I64).broadcast(x.shape)
    low, high = keys[0].item(), keys[-1].item()
    if keys.dtype == I64 and high - low < 4 * len(keys) + SPARE_ENTRIES:
        low = 0 if 0 <= low < SPARE_ENTRIES else low
        table = np.full(_rounded_up(high - low + 2), absent)
        table[keys - low] = places
        return constant(table).take(minimum((x - low).bitcast(U64), len(table) - 1).bitcast(I64))
    steps = (len(keys) - 1).bit_length()
    padded = constant(np.pad(keys, (0, 2**steps - len(keys)), constant_values=highest(keys.dtype)))
    found = constant(0, I64).broadcast(x.shape)
    for step in reversed(range(steps)):
        further = minimum(found + 2**step, len(keys) - 1)
        found = where(padded.take(further) <= x, further, found)
    return where(equal(padded.take(found), x), constant(places, I64).take(found), absent)


def _mapped(node: OnnxNode, x: Tensor, keys: Array, values: Array, default: object) -> Tensor:
    if keys.size != values.size:
        raise ModelError(f"it has {keys.size} keys and {values.size} values")
    defaults = np.full(_rounded_up(values.size + 1) - values.size, default, values.dtype)
    table = node.vocabulary.constant(np.append(values, defaults))
    return like(table, table.take(_positions(node, x, keys.ravel())))


def _given(
    tensor: Array | None, strings: Sequence[str], integers: Sequence[int], floats: Sequence[float]
) -> Array:
    """Return whichever of the attributes for one list is set."""
    if tensor is not None:
        return tensor
    if strings:
        return np.array(strings, object)
    return np.array(integers, I64) if integers else np.array(floats, F32)


@converts("ai.onnx.ml.LabelEncoder", since=2)
def label_encoder(
    node: OnnxNode,
    x: Tensor,
    *,
    keys_tensor: Array | None = None,
    keys_strings: Sequence[str] = (),
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    values_tensor: Array | None = None,
    values_strings: Sequence[str] = (),
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    default_tensor: Array | None = None,
    default_string: str = _UNUSED,
    default_int64: int = -1,
    default_float: float = -0.0,
) -> Tensor:
    keys = _given(keys_tensor, keys_strings, keys_int64s, keys_floats)
    values = _given(values_tensor, values_strings, values_int64s, values_floats)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _mapped(
        node, x, keys, values, default if default_tensor is None else default_tensor.item()
    )


@converts("ai.onnx.ml.LabelEncoder")
def label_encoder_by_position(
    node: OnnxNode,
    x: Tensor,
    *,
    classes_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = _UNUSED,
) -> Tensor:
    return category_mapper(
        node,
        x,
        cats_strings=classes_strings,
        cats_int64s=range(len(classes_strings)),
        default_int64=default_int64,
        default_string=default_string,
    )


@converts("ai.onnx.ml.CategoryMapper")
def category_mapper(
    node: OnnxNode,
    x: Tensor,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_int64: int = -1,
    default_string: str = _UNUSED,
) -> Tensor:
    # Here, the last of equal keys counts.
    strings, integers = np.array(cats_strings, object)[::-1], np.array(cats_int64s, I64)[::-1]
    if isinstance(x, Strings):
        return _mapped(node, x, strings, integers, default_int64)
    return _mapped(node, x, integers, strings, default_string)


@converts("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    node: OnnxNode,
    x: Tensor,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int = 1,
) -> Tensor:
    categories = _given(None, cats_strings, cats_int64s, ())
    positions = _positions(node, x, categories[::-1])  # The last of equal categories counts.
    if not zeros:
        assert_all(node, positions < len(categories), "the input holds an unknown category")
    return equal(positions.unsqueeze([-1]), constant(np.arange(len(categories))[::-1])).cast(F32)
