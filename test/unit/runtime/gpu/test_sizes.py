"""Index expressions mean the same as plain data as they do in Python's own arithmetic."""

import itertools
import json

import pytest

from nnopt.dialects import index
from nnopt.runtime.gpu.plan import Plan, decode_plan, encode_plan
from nnopt.runtime.gpu.sizes import SizeEvaluator
from nnopt.targets.gpu.planning import size_of

FORMULAS = [
    lambda n, m, least, most: 7,
    lambda n, m, least, most: 4 * n * m * m - m + 3,
    lambda n, m, least, most: (n - 5) // 2 + (n - 3 * m) % 4,
    lambda n, m, least, most: n // (m + 1) * least(n, most(m - 2, 1)),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_stored_size_has_its_formulas_value(formula):
    size = size_of(formula(index.symbol("n"), index.symbol("max"), index.minimum, index.maximum))
    text = json.dumps(encode_plan(Plan((), (size,), (), 0, (), ())))
    (stored,) = decode_plan(json.loads(text)).arena
    for n, m in itertools.product(range(7), repeat=2):
        assert SizeEvaluator({"n": n, "max": m})(stored) == formula(n, m, min, max)


def test_binding_a_symbol_again_changes_what_depends_on_it():
    sizes = SizeEvaluator({"n": 2})
    assert sizes(("*", "n", 4)) == 8
    sizes.bind("n", 3)
    assert sizes(("*", "n", 4)) == 12
