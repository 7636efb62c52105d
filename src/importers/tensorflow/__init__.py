"""The TensorFlow importer. The modules in `ops` register their converters when imported.

Importing this package does not import TensorFlow. `library.tensorflow()` does, on first use.
"""

import importlib
import pkgutil

from nnopt.importers.tensorflow import ops

for _module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)
