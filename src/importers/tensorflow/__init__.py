"""The TensorFlow importer. The modules in `ops` register their converters when imported.

Importing this package does not import TensorFlow. `library.tensorflow()` does, on first use.
"""

import importlib
import pkgutil

from nnopt.importers.tensorflow import ops
from nnopt.importers.tensorflow.graph import import_graph

for _module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)

__all__ = ["import_graph"]
