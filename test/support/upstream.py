"""Upstream MLIR's and LLVM's tools, from Debian's `mlir-22-tools` and `llvm-22`."""

import shutil
import subprocess

import pytest

VERSION = 22


def tool(name):
    """The path of a tool such as `mlir-opt`. The test is skipped if it is missing."""
    if (found := shutil.which(f"{name}-{VERSION}")) is None:
        package = f"mlir-{VERSION}-tools" if name.startswith("mlir") else f"llvm-{VERSION}"
        pytest.skip(f"needs {name}-{VERSION}: apt install {package}")
    return found


def call(name, *arguments, text=""):
    """What a tool prints, given `text` on standard input. An error fails the test."""
    command = [tool(name), *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def mlir_opt(text, *arguments):
    return call("mlir-opt", *arguments, text=text)
