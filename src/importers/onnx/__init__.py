"""The ONNX importer. The modules in `ops` register their converters when imported."""

import importlib
import pkgutil

from nnopt.importers.onnx import ops
from nnopt.importers.onnx.frontend import OnnxFrontend
from nnopt.importers.onnx.graph import parse_model, read_model

for _module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)

__all__ = ["OnnxFrontend", "parse_model", "read_model"]
