"""Puts the stand-in under pycuda for the whole run, with the host harness running its kernels.

Tests from other folders that are named in the same run therefore use it too.
"""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from cuda_binding import Binding
from cuda_stand_in import PYCUDA, StandIn, build

os.environ["NNOPT_CACHE_SIZE"] = "0"


def pytest_configure(config):
    if not PYCUDA.exists():
        raise pytest.UsageError("pycuda is not built; run `make test-binding`")
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    folder = Path(scratch.name)
    sys.path.insert(0, str(PYCUDA))
    # This is a plugin, because a conftest's own fixtures reach only its folder.
    config.pluginmanager.register(Binding(StandIn(build(folder), folder / "calls.log")))
