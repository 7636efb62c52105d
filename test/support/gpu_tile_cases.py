"""A product and a convolution for every tile, whether or not the cost model would choose it."""

from contextlib import contextmanager
from dataclasses import astuple
from unittest import mock

import numpy as np
from gpu_schedule_cases import H100, TF32, Case

from nnopt.lowering.schedules.gpu.tile_costs import TileChoice
from nnopt.lowering.schedules.gpu.tiles import Unit, tiles_for

_KINDS = {
    "f32": (Unit.FMA, np.float32, H100, 2e-5),
    "tf32": (Unit.MMA, np.float32, TF32, 2e-3),
    "f16": (Unit.MMA, np.float16, H100, 1e-3),
    "int8": (Unit.DOT, np.uint8, H100, 0),
}

TILES = {
    "-".join([kind, *(str(x) for x in astuple(tile) if type(x) is int)]): (kind, tile)
    for kind, (unit, dtype, _, _) in _KINDS.items()
    for tile in tiles_for(unit, np.dtype(dtype).itemsize)
}


def largest_in_shared_memory():
    names = (name for name, (kind, _) in TILES.items() if kind == "f32")
    return max(names, key=lambda name: TILES[name][1].shared_bytes(4, 4))


def _operand(g, dtype, *shape):
    return (
        g.integers(0, 127, dtype, *shape) if dtype == np.uint8 else g.normal(*shape).astype(dtype)
    )


def product(g, tile, dtype):
    """Each side ends within a tile, and the epilogue has a bias and a residual."""
    rows, depth, columns = tile.rows + 3, 2 * tile.depth + 8, tile.columns + 4
    x = g.input("x", _operand(g, dtype, rows, depth))
    weights = _operand(g, dtype, depth, columns)
    if dtype == np.uint8:
        g.output("y", "MatMulInteger", x, weights)
    else:
        biased = g.op("Add", g.op("MatMul", x, weights), _operand(g, dtype, columns))
        g.output("y", "Add", biased, g.input("residual", _operand(g, dtype, rows, columns)))


def convolution(g, tile, dtype):
    channels = 4 * (tile.depth // 16 + 1)
    x = g.input("x", _operand(g, dtype, 1, channels, 5, tile.rows // 4 + 1))
    weights = _operand(g, dtype, tile.columns + 1, channels, 3, 3)
    g.output("y", "ConvInteger" if dtype == np.uint8 else "Conv", x, weights, pads=[1] * 4)


@contextmanager
def case_with(name, build, slices):
    """Gives a case whose products take this tile, for as long as the context lasts."""
    kind, tile = TILES[name]
    _, dtype, machine, tolerance = _KINDS[kind]

    def model(g):
        build(g, tile, dtype)

    choice = TileChoice(tile, slices)
    with mock.patch("nnopt.lowering.schedules.gpu.contraction.best_choice", return_value=choice):
        yield Case(model, machine, ("stage", *["share_sum"] * (tile.groups > 1)), tolerance)
