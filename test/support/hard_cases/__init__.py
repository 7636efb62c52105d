"""Small ONNX models that importers and optimisers often get wrong. Each is a kind of fault."""

from hard_cases import fusion, indexing, numerics, quantization, signatures, windows  # noqa: F401
from hard_cases.registry import CASES

__all__ = ["CASES"]
