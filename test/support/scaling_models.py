"""Tiny models whose result shows which weights they ran with, and their files."""

from pathlib import Path

import numpy as np
import onnx
from onnx_graph import Graph, describe, i64

WIDTH = 64
ONES = np.ones((1, WIDTH), np.float32)


def scaling(factor, kind="plain"):
    """Multiplies `ONES` by `factor`. It may compile for each "case", or be "overridable"."""
    g = Graph()
    y = g.op("MatMul", g.input("x", ONES), np.full((WIDTH, WIDTH), factor / WIDTH, np.float32))
    if kind == "case":
        y = g.op("ReduceSum", y, g.input("axes", i64([0])), keepdims=0)
    if kind == "overridable":
        g.inputs.append(describe("shift", 0 * ONES))
        g.feeds["shift"] = 0 * ONES
        y = g.op("Add", y, g.constant(0 * ONES, "shift"))
    g.output("y", "Identity", y)
    return g


def factor_of(model, kind="plain"):
    (factor,) = set(model.run(scaling(0, kind).feeds)["y"].ravel().tolist())
    return factor


def save_with_external_data(g, path, location="weights.bin"):
    onnx.save(g.model(), path, save_as_external_data=True, location=location)
    return Path(path)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
