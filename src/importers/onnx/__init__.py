"""The ONNX importer."""

from nnopt.importers.onnx.frontend import OnnxFrontend
from nnopt.importers.onnx.reading import OnnxFile, parse_model, read_model, read_onnx
from nnopt.importers.onnx.registry import load_converters

load_converters(all_domains=False)

__all__ = ["OnnxFile", "OnnxFrontend", "parse_model", "read_model", "read_onnx"]
