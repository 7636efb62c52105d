"""The compiler's work and memory grow about linearly with the number of nodes.

Work is counted in function calls, which a busy machine does not change. Each compilation has a
process of its own, which runs this file. Add `-s` to see the figures.
"""

import cProfile
import resource
import sys

import numpy as np
import pytest
from onnx_graph import Graph, i64
from oracles import assert_near_in_norm, run_onnxruntime
from processes import run_python

import nnopt

SMALL, LARGE = 1_000, 10_000
SLACK = 1.6
"""A node of the large graph may cost this many times what one of the small graph does."""


def chain(g, x, nodes):
    while len(g.nodes) < nodes:
        x = g.op("Abs", g.op("Add", g.op("Neg", x), g.normal(8)))
    return x


def residual_blocks(g, x, nodes):
    while len(g.nodes) < nodes:
        hidden = g.op("Relu", g.op("Add", g.op("MatMul", x, g.normal(8, 8) / 8), g.normal(8)))
        x = g.op("Add", x, g.op("MatMul", hidden, g.normal(8, 8) / 800))
    return x


def wide_sum(g, x, nodes):
    return g.op("Sum", *(g.op("MatMul", x, g.normal(8, 8)) for _ in range(nodes)))


def wide_concat(g, x, nodes):
    return g.op("Concat", *(g.op("MatMul", x, g.normal(8, 8)) for _ in range(nodes)), axis=1)


def distinct_shapes(g, x, nodes):
    """Each step makes the rows longer, so that no two kernels are the same."""
    while len(g.nodes) < nodes:
        x = g.op("Abs", g.op("Neg", g.op("Add", g.op("Pad", x, i64([0, 0, 0, 1])), g.normal(1))))
    return x


def absorbed_shifts(g, x, nodes):
    """All of them fold into the bias of one op."""
    x = g.op("MatMul", x, g.normal(8, 8))
    while len(g.nodes) < nodes:
        x = g.op("Add", x, g.normal(8))
    return x


FAMILIES = {
    family.__name__: family
    for family in (chain, residual_blocks, wide_sum, wide_concat, distinct_shapes, absorbed_shifts)
}


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def measure(family, nodes):
    """The calls and megabytes that compiling takes, after a first one has loaded it all."""

    def graph(nodes):
        g = Graph()
        x = g.input("x", g.normal(4, 8), ["batch", 8])
        g.output("y", "Identity", FAMILIES[family](g, x, nodes))
        return g

    nnopt.compile(graph(10).model(), threads=2)
    before, g = peak_megabytes(), graph(nodes)
    model = g.model()
    with cProfile.Profile() as profiler:
        # With so many rows, `chain` weighs the kernels of the small graph too.
        compiled = nnopt.compile(model, threads=2, typical={"batch": 1 << 14})
    cost = sum(entry.callcount for entry in profiler.getstats()), peak_megabytes() - before
    assert_near_in_norm(compiled.run(g.feeds), run_onnxruntime(model, g.feeds))
    return cost


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_cost_grows_about_linearly(family):
    costs = []
    for nodes in (SMALL, LARGE):
        done = run_python(__file__, family, nodes, timeout=1800)
        assert done.returncode == 0, done.stderr
        costs.append(np.array(done.stdout.split(), float))
        print("\n{} of {:,} nodes: {:,.0f} calls, {:.0f} MB".format(family, nodes, *costs[-1]))
    # The allocator's spare memory hides the first few megabytes.
    assert all(costs[1] <= SLACK * LARGE / SMALL * (costs[0] + [0, 8]))


if __name__ == "__main__":
    print(*measure(sys.argv[1], int(sys.argv[2])))
