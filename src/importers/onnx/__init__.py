"""The ONNX importer. The modules of operators register their converters when imported."""

from nnopt.importers.onnx import arithmetic, layers, movement, reductions  # noqa: F401
from nnopt.importers.onnx.graph import import_model, read_model

__all__ = ["import_model", "read_model"]
