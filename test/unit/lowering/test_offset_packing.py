"""Packing buffers at offsets, for fixed and for dynamic sizes."""

import itertools
import random

import pytest

from nnopt.dialects import index
from nnopt.lowering.analysis.overlap import Overlap
from nnopt.lowering.offset_packing import QUICK, THOROUGH, Region, extent, pack
from nnopt.lowering.symbolic_offsets import symbolic_offsets


def packed(regions, effort=THOROUGH):
    ends = itertools.accumulate((x.size for x in regions), initial=0)
    return pack(dict(zip(regions, ends, strict=False)), 8, effort)


def rivals(regions):
    return (x for x in itertools.permutations(regions, 2) if set(x[0].life) & set(x[1].life))


def network(rng):
    """Most results are read only by the next layer, and the others also by a later one."""
    lives = (range(n, n + rng.choice([2, 2, 2, 4, 7])) for n in range(25))
    return [Region(8 * rng.randint(0, 200), life) for life in lives]


@pytest.mark.parametrize("seed", range(10))
def test_regions_overlap_only_as_they_may(seed):
    rng = random.Random(seed)
    regions = network(rng)
    for operand, result in itertools.pairwise(regions):
        if len(operand.life) == 2 and result.size:
            result.trails[operand] = Overlap(
                rng.randrange(0, result.size, 8), 8 * rng.randint(1, 9)
            )
    offsets = packed(regions)
    assert all(at >= 0 and at % 8 == 0 for at in offsets.values())
    for a, b in rivals(regions):
        lead = offsets[b] - offsets[a]
        if -b.size < lead < a.size and a not in b.trails and a.size and b.size:
            assert lead >= a.trails[b].lead and (lead - a.trails[b].lead) % a.trails[b].period == 0


@pytest.mark.parametrize(("effort", "excess"), [(THOROUGH, 1.005), (QUICK, 1.02)])
def test_plans_come_down_to_the_largest_live_set(effort, excess):
    planned = live = 0
    for regions in (network(random.Random(seed)) for seed in range(10)):
        planned += extent(packed(regions, effort))
        live += max(sum(x.size for x in regions if step in x.life) for step in range(25))
    assert live <= planned <= excess * live


def test_a_chain_of_trailing_results_drifts_by_their_leads():
    regions = [Region(800, range(n, n + 2)) for n in range(5)]
    for operand, result in itertools.pairwise(regions):
        result.trails[operand] = Overlap(16, 8)
    assert extent(packed(regions)) == 800 + 4 * 16


@pytest.mark.parametrize("seed", range(5))
def test_symbolic_offsets_hold_far_from_the_typical_sizes(seed):
    rng, n, m = random.Random(seed), index.symbol("n"), index.symbol("m")
    sizes = {}
    for region in network(rng)[:12]:
        size = 8 * rng.randint(1, 4) * rng.choice([n * n, 64 * n, n * m])
        sizes[Region(index.size_hint(size), region.life)] = size
    offsets = symbolic_offsets(typical := packed([*sizes]), sizes)
    assert all(index.size_hint(offsets[x]) <= max(typical[x], 1) for x in sizes)
    for at in ({"n": x, "m": y} for x, y in itertools.product([0, 1, 7, 5000], repeat=2)):
        for a, b in rivals(sizes):
            gaps = offsets[a] - offsets[b] - sizes[b], offsets[b] - offsets[a] - sizes[a]
            assert max(index.static_size(gap, at) for gap in gaps) >= 0
