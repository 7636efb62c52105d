"""Records whose integer results a module from a `.tflite` file gives.

The importer builds the rounding into the ops, so the attribute only lets stored IR say which it is.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp, StringAttr

from nnopt.abi.quantization import LITERT
from nnopt.errors import UsageError

ROUNDING_ATTRIBUTE = "nn.rounding"


def declare_rounding(module: ModuleOp, rounding: str) -> None:
    if rounding != LITERT:
        module.attributes[ROUNDING_ATTRIBUTE] = StringAttr(rounding)


def rounding_of(module: ModuleOp) -> str:
    stated = module.attributes.get(ROUNDING_ATTRIBUTE)
    return stated.data if isinstance(stated, StringAttr) else LITERT


def check_rounding(module: ModuleOp, wanted: str) -> None:
    """The rounding of stored IR may be named again, but not changed."""
    if wanted != rounding_of(module):
        raise UsageError(
            f"the model was not imported with the rounding {wanted}, and stored IR keeps its "
            "arithmetic; give the .tflite file"
        )
