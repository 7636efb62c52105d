"""Keeping a command from writing over the files that it was given."""

from __future__ import annotations

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nnopt.errors import Error, UsageError
from nnopt.sources import path_of
from nnopt.sources.sniff import Format, sniff
from nnopt.support.overwriting import check_replaceable, is_same, sparing

_INPUTS = {
    "inputs": "the file of inputs",
    "against": "the file of expected outputs",
    "calibration": "calibration data",
}
_OUTPUTS = ("output", "html", "trace")
_STAGES = (None, "nn", "loop", "gpu", "llvm")


@contextmanager
def protecting_inputs(arguments: Namespace) -> Iterator[None]:
    """The outputs that the options name are checked at once, and others when they are written."""
    given = vars(arguments)
    inputs = {
        file: role
        for option, role in _INPUTS.items()
        if isinstance(path := given.get(option), Path)
        for file in (path.glob("*.[nN][pP][yYzZ]") if os.path.isdir(path) else [path])
    }
    outputs = [path for option in _OUTPUTS if (path := given.get(option))]
    for first, second in itertools.combinations(outputs, 2):
        if os.path.realpath(first) == os.path.realpath(second) and not first.is_char_device():
            raise UsageError(f"{second} is given for two results; write each to a file of its own")
    model = path_of(given.get("model", "-"))
    with sparing(None if model and _rewrites_ir(model, arguments) else model, inputs):
        for output in outputs:
            check_replaceable(output)
        yield


def _rewrites_ir(model: Path, arguments: Namespace) -> bool:
    """Only IR may be rewritten in place. Any other source would be lost."""
    output = getattr(arguments, "output", None)
    if output and output.suffix == ".mlir" and getattr(arguments, "emit", "") in _STAGES:
        with suppress(Error):
            return is_same(output, model) and sniff(model) == Format.MLIR
    return False
