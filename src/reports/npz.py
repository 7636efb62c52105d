"""Writing named arrays as an `.npz` file."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nnopt.runtime.inputs import Array
from nnopt.support.files import write_whole


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, so it cannot save an output called `file`.
    def write(draft: Path) -> None:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, np.asarray(array))

    write_whole({path: write})
