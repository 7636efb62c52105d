"""Random programs of updates, branches and loops keep their meaning when they run in place."""

import random

import numpy as np
import pytest
from oracles import assert_same

import nnopt
from nnopt.dialects import index
from nnopt.dialects.dtypes import F32, I64
from nnopt.dialects.nn.builder import concat, constant, size_value
from nnopt.dialects.nn.decompositions.addressing import scatter
from nnopt.importers.branches import run_time_branch
from nnopt.importers.context import ImportContext
from nnopt.importers.growing import repeat_growing
from nnopt.verification.loop_evaluation import evaluate_program


class Program:
    """Every tensor is a vector. Any of them may be read again later, or may not."""

    def __init__(self, seed, counter):
        self.rng, self.counter = random.Random(seed), counter

    def steps(self, pool, count, depth):
        pool = list(pool)
        for _ in range(count):
            pool += self.step(pool, depth)
        return pool

    def pick(self, pool):
        return self.rng.choice(pool[-3:] if self.rng.random() < 0.7 else pool)

    def region(self, pool, results, depth):
        """Make a function that builds the same ops each time that it is traced."""
        seed = self.rng.random()

        def build(number=self.counter, *carried):
            inner = Program(seed, number)
            made = inner.steps([*pool, *carried], inner.rng.randint(1, 4), depth + 1)
            return [inner.pick(made) for _ in range(results)]

        return build

    def step(self, pool, depth):
        x, y, results = self.pick(pool), self.pick(pool), self.rng.randint(1, 2)
        value = (y.reduce("sum", 0) + self.counter.cast(F32)) % 17
        match self.rng.randrange(8 if depth < 2 else 5):
            case 0:
                return [concat([x, value], 0)]
            case 1:
                return [concat([x.narrow(0, 0, index.maximum(x.size - 1, 0)), value, -value], 0)]
            case 2 | 3:
                return [scatter(x, (self.counter % size_value(x.size)).reshape([1]), value)]
            case 4:
                return [x + value]
            case 5:
                arms = (self.region(pool, results, depth) for _ in range(2))
                return run_time_branch(ImportContext(), value > 8, *arms)
        return repeat_growing(2, [x, y][:results], self.region(pool, results, depth))


def random_module(seed):
    context = ImportContext()
    with context.building():
        x, program = context.add_input("x", F32, (3,)), Program(seed, constant(1, I64))
        pool = [x, -x, x * x]
        pool += repeat_growing(3, pool[1:], program.region(pool, 2, 0))
        pool = program.steps(pool, 2, 0)
    return context.module({"a": pool[-1], "b": program.pick(pool)}, {"a": "a", "b": "b"})


def check_seed(seed, passes):
    module, x = random_module(seed), np.float32([3, 1, 4])
    expected = nnopt.evaluate(module, {"x": x})
    nnopt.optimize(module, f"{passes}nn-to-loop,plan-memory")
    assert_same(evaluate_program(module, [x], {}), dict(expected))
    np.testing.assert_array_equal(x, [3, 1, 4])


@pytest.mark.parametrize("passes", ["", "canonicalize,fuse,"])
@pytest.mark.parametrize("seed", range(12))
def test_random_updates(seed, passes):
    check_seed(seed, passes)
