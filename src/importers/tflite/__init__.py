"""The TFLite importer. The modules in `ops` register their converters when imported.

It needs neither TensorFlow nor LiteRT, though it shares the converters of the TensorFlow importer.
"""

import importlib
import pkgutil

from nnopt.importers.tflite import ops
from nnopt.importers.tflite.frontend import TFLiteFrontend
from nnopt.importers.tflite.interface import Interface
from nnopt.importers.tflite.model import read_model

for _module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)

__all__ = ["Interface", "TFLiteFrontend", "read_model"]
