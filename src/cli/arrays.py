"""The arrays that commands take and give: `.npz` files, seeded inputs and one-line summaries."""

from __future__ import annotations

import itertools
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.errors import InputError
from nnopt.names import respelled
from nnopt.runtime.inputs import STRING, Array
from nnopt.runtime.labels import keys_name, score_matrix


def read_arrays(path: Path) -> dict[str, Array] | Array:
    """The named arrays of an `.npz` file, or the one array of an `.npy` file."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {(error.strerror or str(error)).lower()}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not an .npz file of plain arrays") from error


def flatten(outputs: Mapping[str, Array | list[Any] | None]) -> dict[str, Array]:
    """A sequence gives one array for each of its tensors, and an absent optional none.

    A ZipMap gives its scores as a matrix, and its keys under a name that ends in `.keys`.
    """
    arrays = {}
    for name, value in outputs.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            keys = list(value[0])
            arrays.update({name: score_matrix(value, keys), keys_name(name): np.array(keys)})
        elif isinstance(value, np.ndarray) and value.dtype == STRING:
            arrays[name] = value.astype(str)  # A file could hold objects only as pickles.
        elif isinstance(value, list):
            arrays.update({f"{name}[{position}]": item for position, item in enumerate(value)})
        elif value is not None:
            arrays[name] = value
    return arrays


def gather(arrays: Mapping[str, Array], specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """The inputs that a file's arrays stand for: the reverse of `flatten`, and of saving them.

    A file holds a type that NumPy lacks, such as bfloat16, as plain bytes.
    """

    def typed(array: Array, spec: TensorSpec) -> Array:
        is_raw = array.dtype == np.dtype((np.void, spec.dtype.itemsize))
        return array.view(spec.dtype) if is_raw else array

    arrays = respelled(arrays, [spec.name for spec in specs])
    inputs: dict[str, Any] = dict(arrays)
    for spec in specs:
        if spec.name in arrays:
            inputs[spec.name] = typed(arrays[spec.name], spec)
        elif f"{spec.name}[0]" in arrays:
            names = (f"{spec.name}[{position}]" for position in itertools.count())
            present = itertools.takewhile(arrays.__contains__, names)
            inputs[spec.name] = [typed(inputs.pop(name), spec) for name in present]
    return inputs


def summarize(name: str, array: Array) -> str:
    with np.printoptions(precision=5, threshold=8, edgeitems=3, linewidth=200):
        return f"{name}: {array.dtype}{list(array.shape)} {array.ravel()}"
