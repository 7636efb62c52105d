"""A vector tile whose length is known only at run time touches nothing beyond its end.

The kernels run in a process of their own, with each buffer just before an inaccessible page.
"""

from pathlib import Path

import numpy as np
from ir_text import one_kernel
from processes import run_python

import nnopt

ROWS = 5
X = np.arange(ROWS * 8, dtype=np.float32).reshape(ROWS, 8)


def check(value, expected, lanes, **inputs):
    """With four registers to a tile, five rows of eight leave three registers of the last idle."""
    from guard_pages import Guards

    body = f"""loop.for [i < 8 * @n] {{
      {value.replace("ROW", "i floordiv 8").replace("COLUMN", "i mod 8")}
      loop.store %y, %out[i floordiv 8, i mod 8]
    }}"""
    buffers = ["%x: f32[@n, 8]", *(f"%{name}: i64[@n]" for name in inputs), "%out: f32[@n, 8]"]
    schedule = f"split(i, {max(4 * lanes, 6)}, tile, lane), vectorize(lane, {lanes})"
    with Guards(at_end=True).installed() as guards:
        model = nnopt.compile(one_kernel(buffers, body, schedule), 0)
        np.testing.assert_array_equal(guards.run(model, {"x": X, **inputs})["out"], expected)


def check_all():
    check("%y = loop.load %x[ROW, COLUMN]", X, lanes=8)
    check("%y = loop.load %x[ROW, COLUMN]", X, lanes=1)
    check("%y = loop.load %x[ROW, 0]", X[:, [0] * 8], lanes=8)
    lookup = """%id = loop.load %ids[ROW]
      %six = loop.literal 6 : i64
      %less = loop.compute sub %id, %six : i64
      %row = loop.check %less < @n
      %y = loop.load %x[%row, COLUMN]"""
    ids = np.array([4, 0, 3, 3, 1])
    check(lookup, X[ids], lanes=8, ids=ids + 6)


def test_idle_registers_touch_no_memory():
    fuzz = Path(__file__).parents[3] / "fuzz"
    script = f"import runpy; runpy.run_path({__file__!r})['check_all']()"
    result = run_python("-c", script, cwd=fuzz)
    assert result.returncode == 0, result.stderr
