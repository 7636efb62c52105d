"""Configuration for `lit test/filecheck`."""

from pathlib import Path

import nnopt.testing

config = globals()["config"]
nnopt.testing.configure_lit(config, __file__)

config.name = "nnopt"
config.test_exec_root = str(Path(__file__).resolve().parents[2] / "build" / "filecheck")
config.environment["NNOPT_CACHE_DIR"] = str(Path(config.test_exec_root) / "cache")
# A schedule rule that goes wrong only warns users, but fails a test.
config.environment["PYTHONWARNINGS"] = "error:internal error"
