"""Arrays that share a slab are read whole, and freed one by one."""

import numpy as np
import pytest

from nnopt.support.slabs import Slabs

DATA = np.random.default_rng(0).integers(0, 256, 9 << 20, np.uint8)


@pytest.fixture
def file(tmp_path):
    DATA.tofile(tmp_path / "data")
    with open(tmp_path / "data", "rb") as opened:
        yield opened


@pytest.mark.parametrize("threads", [1, 2])
def test_spans_of_any_size_are_read(file, threads):
    spans = [(7, 0), (3, 100), (1001, 5 << 20), (0, 0), (6 << 20, 70_001), (5, 4 << 20)]
    for (start, size), array in zip(spans, Slabs(threads).read(file, spans), strict=True):
        assert np.array_equal(array, DATA[start : start + size])


def test_freeing_an_array_spares_its_neighbours_and_its_views(file):
    size = 70_001
    first, second, third = Slabs().read(file, [(n * size, size) for n in range(3)])
    view = np.lib.stride_tricks.as_strided(second[1:].view(np.int8), (size // 2,), (2,))
    del first, second, third
    assert np.array_equal(view.view(np.uint8), DATA[size + 1 : 2 * size : 2])


def test_a_file_that_has_shrunk_is_an_error(file):
    with pytest.raises(OSError, match="shorter"):
        Slabs().read(file, [(DATA.size - 10, 20)])
