"""Checking and converting the data that a caller gives a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from nnopt.abi import TensorSpec, Unread
from nnopt.errors import InputError, OutOfMemoryError
from nnopt.names import respelled

Array = npt.NDArray[Any]
Shapes = tuple[tuple[int, ...], ...]

SEED = 0

STRING = np.dtype(object)
"""Strings are Python objects in an array, as in onnxruntime."""


class LooseShapeError(InputError):
    """A name stands for two sizes, or a scalar is given as a tensor. ONNX models may allow both."""


class OtherSizeError(InputError):
    """An axis of fixed size is given another. TFLite models may allow that."""


def checked_names(
    given: Mapping[str, object], required: Sequence[str], known: Sequence[str]
) -> Mapping[str, object]:
    """Return the inputs under the model's own spelling of their names."""
    if type(given) is dict and given.keys() == set(known):
        return given
    if not isinstance(given, Mapping):
        raise InputError(
            f"the inputs must be a dict from names to arrays, not {type(given).__name__}"
        )
    if not given.keys() <= set(known):
        given = respelled(given, known)
    if not set(required) <= given.keys() <= set(known):
        problems = [f"input '{name}' is missing" for name in required if name not in given]
        problems += [f"the model has no input '{name}'" for name in given if name not in known]
        raise InputError(
            f"{'; '.join(problems)}; the inputs are {', '.join(map(repr, required)) or 'none'}"
        )
    return given


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # The narrow types have no kind letter of their own.


def convert(spec: TensorSpec, value: Any) -> Array:
    if type(value) is np.ndarray and value.dtype == spec.dtype != STRING and value.flags.carray:
        return value  # The general way takes a tenth of a small model's call.
    try:
        return _converted(spec, value)
    except MemoryError as error:
        raise OutOfMemoryError(f"there is no memory to convert input '{spec.name}'") from error


def bind_inputs(
    specs: Sequence[TensorSpec],
    given: Mapping[str, object],
    accept: Callable[[TensorSpec, object], Any] = convert,
) -> tuple[list[Any], dict[str, int]]:
    """Return dense tensors of the right types, in the model's order, and each symbol's value."""
    names = [spec.name for spec in specs]
    given = checked_names(given, names, names)
    sizes: dict[str, int] = {}
    tensors = [accept(spec, given[spec.name]) for spec in specs]
    try:
        matched: dict[object, object] = {}  # A KV cache has dozens of tensors of one shape.
        for spec, tensor in zip(specs, tensors, strict=True):
            if matched.get(spec.shape) != tensor.shape:
                match_shape(spec, tensor.shape, sizes)
                matched[spec.shape] = tensor.shape
    except LooseShapeError:
        return _with_placeholders_resized(specs, dict(zip(names, tensors, strict=True)), accept)
    return tensors, sizes


def ready_inputs(
    specs: Sequence[TensorSpec], given: Mapping[str, object]
) -> tuple[list[Array], Shapes] | tuple[None, None]:
    """Return the inputs in the model's order and their shapes, if none needs to be converted.

    The shapes are not checked. This spares `bind_inputs` to a caller that has seen them before.
    """
    if type(given) is not dict or len(given) != len(specs):
        return None, None
    arrays, shapes = [], []
    for spec in specs:
        x = given.get(spec.name)
        if type(x) is not np.ndarray or not x.flags.carray:
            return None, None
        if x.dtype is not spec.dtype and x.dtype != spec.dtype:
            return None, None
        arrays.append(x)
        shapes.append(x.shape)
    return arrays, tuple(shapes)


def _with_placeholders_resized(
    specs: Sequence[TensorSpec],
    tensors: dict[str, Any],
    accept: Callable[[TensorSpec, object], Any],
) -> tuple[list[Any], dict[str, int]]:
    """Let only the inputs that this call reads give the sizes. The others become zeros."""

    def is_unread(spec: TensorSpec) -> bool:
        if spec.unread is None or not fits(spec, tensors[spec.name].shape):
            return False
        flag = tensors.get(spec.unread.flag)
        is_set = isinstance(flag, np.ndarray) and bool((flag == spec.unread.value).all())
        return is_set or not spec.unread.flag

    sizes: dict[str, int] = {}
    for spec in sorted(specs, key=is_unread):
        shape = tensors[spec.name].shape
        if is_unread(spec):
            pairs = zip(spec.shape, shape, strict=True)
            shape = [sizes.setdefault(x, n) if isinstance(x, str) else n for x, n in pairs]
            tensors[spec.name] = accept(spec, np.zeros(shape, spec.dtype))
        else:
            match_shape(spec, shape, sizes)
    return list(tensors.values()), sizes


def _converted(spec: TensorSpec, value: Any) -> Array:
    if spec.unread == Unread() and spec.shape == (0,):  # It stands for a type that nnopt lacks.
        return np.empty(0, spec.dtype)
    if spec.dtype == STRING:
        return _as_strings(spec, value)
    try:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"input '{spec.name}' is not an array: {error}") from error
    if array.dtype == spec.dtype:
        return np.require(array, requirements=["C", "A"])
    mismatch = f"input '{spec.name}' takes {spec.dtype}, but was given {array.dtype}"
    takes_floats = is_float(spec.dtype)
    is_whole = array.dtype.kind in "iub" or array.dtype.name.startswith(("int", "uint"))
    if not (is_whole or (is_float(array.dtype) and (takes_floats or not array.size))):
        raise InputError(mismatch + quantizing_advice(spec))
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype, order="C")
    if not takes_floats and not np.array_equal(converted, array):
        raise InputError(f"{mismatch} with values that do not fit{quantizing_advice(spec)}")
    return converted


def _as_strings(spec: TensorSpec, value: Any) -> Array:
    """Any other object among strings is spelled out, as pandas' NaN becomes "nan"."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"input '{spec.name}' is not an array: {error}") from error
    if array.size and array.dtype.kind not in "OUST":
        raise InputError(f"input '{spec.name}' takes strings, but was given {array.dtype}")
    items = array.ravel().tolist()
    if {*map(type, items)} <= {str}:
        return array.astype(STRING, copy=False)
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in items]
    return np.array(texts, STRING).reshape(array.shape)


def quantizing_advice(spec: TensorSpec) -> str:
    """Return the advice that an error adds for a quantized input."""
    if spec.encoding is None:
        return ""
    return (
        f"; it is quantized, with {spec.encoding}: give round(x / scale) + zero point, "
        "which model.inputs[n].quantize(x) computes"
    )


def match_shape(spec: TensorSpec, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    if shape == spec.shape:
        return
    if not fits(spec, shape):
        hint = ""
        if len(shape) >= 3 and fits(spec, (shape[0], shape[-1], *shape[1:-1])):
            hint = "; it looks like NHWC data for an NCHW input, so transpose it"
        elif len(shape) >= 3 and fits(spec, (shape[0], *shape[2:], shape[1])):
            hint = "; it looks like NCHW data for an NHWC input, so transpose it"
        elif fits(spec, (1, *shape)):
            hint = "; it seems to lack the batch axis"
        kind = OtherSizeError if len(shape) == len(spec.shape) and not hint else InputError
        raise (kind if spec.shape else LooseShapeError)(_mismatch(spec, shape) + hint)
    for wanted, size in zip(spec.shape, shape, strict=True):
        if isinstance(wanted, str) and sizes.setdefault(wanted, size) != size:
            elsewhere = f"{wanted} is {sizes[wanted]} elsewhere"
            raise LooseShapeError(f"{_mismatch(spec, shape)}, and {elsewhere}")


def fits(spec: TensorSpec, shape: tuple[int, ...]) -> bool:
    pairs = zip(spec.shape, shape, strict=False)
    return len(shape) == len(spec.shape) and all(isinstance(a, str) or a == b for a, b in pairs)


def _mismatch(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    wanted = ", ".join(map(str, spec.shape))
    return f"input '{spec.name}' takes the shape [{wanted}], but was given {list(shape)}"


def varied_inputs(
    specs: Sequence[TensorSpec], inputs: Mapping[str, Array], number: int
) -> dict[str, Array]:
    """Make a frame like the given one. Real numbers change places, and indices and sizes stay."""
    real = {spec.name for spec in specs if is_float(spec.dtype) or spec.encoding}
    return {name: np.roll(x, number) if name in real else x for name, x in inputs.items()}


def seeded_inputs(specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """Draw normal floats, and integers of 0 or 1 for masks and indices. Dynamic sizes are 1."""
    random = np.random.default_rng(SEED)
    arrays = {}
    for spec in specs:
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        values = (
            random.standard_normal(shape) if is_float(spec.dtype) else random.integers(0, 2, shape)
        )
        if spec.encoding is not None:
            values = spec.quantize(random.standard_normal(shape))
        arrays[spec.name] = np.asarray(
            values.astype(str) if spec.dtype == STRING else values, spec.dtype
        )
    return arrays
