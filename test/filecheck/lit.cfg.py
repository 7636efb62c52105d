"""Configuration for `lit test/filecheck`."""

import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
here = Path(__file__).resolve().parent

config.name = "nnopt"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(here)
config.test_exec_root = str(here.parents[1] / "build" / "filecheck")

# The tools beside lit's own Python come first, so its environment need not be activated.
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["NNOPT_CACHE_DIR"] = str(Path(config.test_exec_root) / "cache")
# A schedule rule that goes wrong only warns users, but fails a test.
config.environment["PYTHONWARNINGS"] = "error:internal error"
