"""Files saved in format 2, which adds state, keep opening and running.

`nnopt build sums.mlir --target x86-64-v3 --threads 1 -o sums.nnx` made the second of them.
"""

from pathlib import Path

import pytest

import nnopt
from nnopt.artifacts.artifact import read_build

FIXTURES = Path(__file__).parents[3] / "fixtures" / "format2"


def check(model):
    results = [[x.tolist() for x in model([1, -2])] for _ in range(2)]
    assert results == [[[1, -2], -2], [[2, -4], -1]]


@pytest.mark.parametrize("name", ["sums.mlir", "sums.nnx"])
def test_compiles_and_keeps_its_state(name):
    check(nnopt.compile(FIXTURES / name))


@pytest.mark.needs_hardware
def test_the_stored_code_keeps_its_state():
    if obstacle := read_build(FIXTURES / "sums.nnx").processor.obstacle():
        pytest.skip(obstacle)
    check(nnopt.load_compiled(FIXTURES / "sums.nnx"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('input = "total"', 'input = "gone"', "cannot feed input 'gone'"),
        ("fill = -3", "fill = 300", "cannot start as 300"),
        ("fill = -3", 'fill = "a"', "nn.state is damaged"),
    ],
)
def test_a_damaged_record_of_state_is_refused(old, new, message, tmp_path):
    (path := tmp_path / "sums.mlir").write_text(
        (FIXTURES / "sums.mlir").read_text().replace(old, new)
    )
    for use in (nnopt.compile, lambda path: nnopt.evaluate(path, {"x": [1]})):
        with pytest.raises(nnopt.ModelError, match=message):
            use(path)
