"""What to do about a file in a dialect that the importer does not read."""

from __future__ import annotations

_ADVICE = {
    "tosa": "convert it with mlir-opt's tosa-to-linalg passes",
    "stablehlo": "convert it with stablehlo-opt --stablehlo-legalize-to-linalg",
    "torch": "export it with torch-mlir's output type linalg-on-tensors",
    "memref": "give the file as it was before bufferization",
    "bufferization": "give the file as it was before bufferization",
}


def advice_on(name: str) -> str:
    """Give the way out for an op or a type that is not supported."""
    dialect = name.removeprefix("!").partition(".")[0]
    return _ADVICE.get(dialect, "docs/linalg.md lists what is")
