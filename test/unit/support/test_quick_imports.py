"""Dataclasses whose methods are compiled at their first call behave as any others."""

import dataclasses
import sys
import types

import pytest

from nnopt.support.quick_imports import importing_quickly

SOURCE = """
from dataclasses import dataclass, field

@dataclass(frozen=True, order=True, slots=SLOTS)
class Point:
    x: int
    note: str = field(default="", compare=False, repr=False)

class Pixel(Point):
    pass
"""


@pytest.mark.parametrize("slots", [False, True])
def test_the_methods_mean_the_same(monkeypatch, slots):
    monkeypatch.setitem(sys.modules, "nnopt.points", module := types.ModuleType("nnopt.points"))
    before = dict(vars(dataclasses))
    with importing_quickly():
        exec(SOURCE.replace("SLOTS", str(slots)), vars(module))
    assert vars(dataclasses) == before
    for _ in range(2):  # The first call compiles, and the second runs what that left.
        assert module.Pixel(1, "a") == module.Pixel(1, "b") != module.Point(1)
        assert module.Point(1) < module.Point(2)
        assert hash(module.Point(3)) == hash((3,))
        assert repr(module.Pixel(1)) == "Pixel(x=1)"
        with pytest.raises(dataclasses.FrozenInstanceError):
            module.Point(1).x = 2
