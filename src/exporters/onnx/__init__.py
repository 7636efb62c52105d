"""The exporter to standard ONNX. The modules in `ops` register their functions when imported."""

import importlib
import pkgutil

from nnopt.exporters.onnx import ops
from nnopt.exporters.onnx.model import export_model, save_model

for _module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)

__all__ = ["export_model", "save_model"]
