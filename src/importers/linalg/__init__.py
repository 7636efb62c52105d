"""The importer for upstream MLIR's `linalg` on tensors. It needs none of upstream's tools.

The modules in `ops` register their converters when imported.
"""

import importlib
import pkgutil

from nnopt.importers.linalg import ops
from nnopt.importers.linalg.frontend import LinalgFrontend
from nnopt.importers.linalg.parser import parse_file

for _module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)

__all__ = ["LinalgFrontend", "parse_file"]
