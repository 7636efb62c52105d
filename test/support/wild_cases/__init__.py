"""Small ONNX models in the forms that real tools write, which often bend the specification."""

from wild_cases import loops, operators, ranks, shapes  # noqa: F401
from wild_cases.registry import CASES

__all__ = ["CASES"]
