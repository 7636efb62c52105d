"""Schedules written out in full: a legal one keeps the values, an illegal one is refused."""

import re

import numpy as np
import pytest
from ir_text import assert_close, kernels, normal, one_kernel, optimized

import nnopt
from nnopt.lowering.schedules.primitives.core import PRIMITIVES

M, K, N = 7, 10, 13
WEIGHTS = normal(K, N)


def product(schedule, rows=M):
    """relu(x @ w), with constant weights."""
    body = f"""
        %zero = loop.literal 0.0 : f32
        loop.for [m < {rows}, n < {N}] {{
          %sum = loop.reduce add [k < {K}] : f32 {{
            %a = loop.load %x[m, k]
            %b = loop.load %w[k, n]
            %term = loop.compute mul %a, %b : f32
            loop.yield %term
          }}
          %active = loop.compute max %sum, %zero : f32
          loop.store %active, %out[m, n]
        }}"""
    buffers = [f"%x: f32[{rows}, {K}]", f"%w: f32[{K}, {N}]", f"%out: f32[{rows}, {N}]"]
    return one_kernel(buffers, body, schedule, WEIGHTS)


PANELS = "split(n, 8, panel, lane), reorder(panel, m)"
CHUNKS = f"{PANELS}, split(k, 4, chunks, part)"
LEGAL = [
    "split(m, 1, a, b)",
    "split(m, 3, a, b), split(n, 5, c, d), split(k, 4, e, f)",
    "split(m, 100, a, b), unroll(b)",
    "split(m, 5, a, b), split(b, 2, c, d), unroll(d)",
    "overlap(n, 4, a, b), vectorize(b, 4)",
    "overlap(n, 13, a, b)",
    "clamp(m, 4, 2, a, b), unroll(b)",
    "clamp(m, 16, 2, a, b), unroll(b), vectorize(n, 8)",
    "clamp(m, 16, 12, a, b), unroll(b)",
    "merge(m, n, flat)",
    "merge(m, n, flat), split(flat, 8, strip, lane), vectorize(lane, 8)",
    "reorder(n, m)",
    "parallel(m)",
    "parallel(m, n)",
    "unroll(n, k)",
    "vectorize(n, 1)",
    "vectorize(n, 4)",
    "vectorize(n, 64)",
    "vectorize(k, 4)",
    "split(k, 8, a, b), vectorize(b, 4), unroll(n)",
    "split(k, 4, a, b), unroll(b), unroll(n)",
    "split(m, 4, a, b), vectorize(b, 4)",
    "split(m, 3, tile, row), unroll(row), vectorize(n, 8)",
    "pack(1, n, k)",
    f"{PANELS}, pack(1, panel, k, lane), vectorize(lane, 4)",
    f"{PANELS}, pack(1, panel, k, lane), prefetch(1, panel, m)",
    "overlap(n, 8, panel, lane), pack(1, panel, k, lane), vectorize(lane, 8)",
    f"{PANELS}, cache(1, panel, k, lane), parallel(panel), vectorize(lane, 8)",
    "cache(0, m, k), parallel(m)",
    f"{CHUNKS}, chunk(chunks, panel)",
    f"{CHUNKS}, pack(1, panel, chunks, part, lane), vectorize(lane, 8), chunk(chunks, panel)",
    f"{CHUNKS}, parallel(panel), chunk(chunks, panel)",
    f"{CHUNKS}, vectorize(lane, 8), spill(part, panel)",
]

ILLEGAL = {
    "tile(m, 4)": "the primitives are",
    "split(m, 4)": "expected split(axis, factor, outer, inner)",
    "split(m, a, b, c)": "expected split(",
    "split(z, 4, a, b)": "there is no axis z",
    "split(m, 0, a, b)": "the factor must be positive",
    "split(m, 4, n, b)": "exists already",
    "split(m, 4, a, a)": "exists already",
    "unroll(m), split(m, 2, a, b)": "m is marked unroll",
    "overlap(m, 8, a, b)": "must hold one full tile",
    "overlap(k, 4, a, b)": "cannot safely run twice",
    "clamp(k, 4, 2, a, b)": "cannot safely run twice",
    "clamp(m, 4, 5, a, b)": "between 1 and the factor",
    "trim(k)": "known to add nothing",
    "merge(n, m, flat)": "must be neighbours",
    "merge(n, k, flat)": "must be neighbours",
    "split(m, 4, a, b), merge(b, n, flat)": "must not depend on other axes",
    "reorder(k, m)": "name axes of one loop, once",
    "reorder(m, m)": "name axes of one loop, once",
    "split(m, 4, a, b), reorder(b, a)": "the schedule is illegal",
    "parallel(n)": "must lead an outermost loop",
    "parallel(k)": "the schedule is illegal",
    "split(m, 4, a, b), unroll(a)": "varies within a register tile",
    "vectorize(n, 3)": "a power of two",
    "vectorize(n, 4), vectorize(k, 4)": "lies inside another",
    "pack(0, m, k)": "not a constant",
    "pack(2, m, n)": "the argument is written",
    "pack(3, m)": "there is no argument 3",
    "pack(1, n)": "list every axis",
    "pack(1, n, k), pack(1, k, n)": "packed already",
    "cache(1, k, n)": "inside a reduction",
    "cache(0, m, n)": "exactly one load must use these axes",
    "cache(1, m, k)": "the schedule is illegal",
    "spill(k, n)": "the loops do not nest so",
    "spill(n, m)": "not an axis of a reduction",
    "chunk(k, m)": "must lead a deeper reduction",
    "split(k, 4, a, b), chunk(a, n)": "the loops do not nest so",
    "prefetch(1, m)": "m does not step over panels",
}


@pytest.mark.parametrize("rows", [M, "@m"])
@pytest.mark.parametrize("schedule", LEGAL)
def test_legal_schedule_keeps_the_values(schedule, rows):
    module = optimized(product(schedule, rows), "apply-schedules")
    assert kernels(module)[0].scheduled.text == f"[{schedule}]"
    model = nnopt.compile(module, 0, threads=2)
    for count in [M] if rows == M else [0, 1, 4, 12, 103]:
        x = normal(count, K)
        assert_close(model(x), np.maximum(x.astype(float) @ WEIGHTS, 0))


@pytest.mark.parametrize("schedule", ILLEGAL)
def test_illegal_schedule_is_refused(schedule):
    with pytest.raises(nnopt.Error, match=f"@k: .*{re.escape(ILLEGAL[schedule])}"):
        optimized(product(schedule), "apply-schedules")


def test_every_primitive_has_a_legal_case():
    general = {name for name, step in PRIMITIVES.items() if step.__module__.endswith(".primitives")}
    assert set(re.findall(r"(\w+)\(", " ".join(LEGAL))) >= general


def running_sum(schedule):
    body = """
        %first = loop.load %x[0]
        loop.store %first, %out[0]
        loop.for [i < 9 ordered] {
          %before = loop.load %out[i]
          %term = loop.load %x[i + 1]
          %sum = loop.compute add %before, %term : f32
          loop.store %sum, %out[i + 1]
        }"""
    return one_kernel(["%x: f32[10]", "%out: f32[10]"], body, schedule)


@pytest.mark.parametrize("schedule", ["parallel(i)", "vectorize(i, 4)", "unroll(i)"])
def test_an_ordered_axis_cannot_run_side_by_side(schedule):
    with pytest.raises(nnopt.Error, match="i is marked ordered"):
        optimized(running_sum(schedule), "apply-schedules")


def test_the_rules_leave_an_ordered_axis_in_order():
    assert_close(nnopt.compile(running_sum(None), 2)(normal(10)), np.cumsum(normal(10)))


def test_an_update_in_place_cannot_overlap():
    body = """
        loop.for [i < 10] {
          %old = loop.load %out[i]
          %new = loop.compute neg %old : f32
          loop.store %new, %out[i]
        }"""
    with pytest.raises(nnopt.Error, match="cannot safely run twice"):
        optimized(one_kernel(["%out: f32[10]"], body, "overlap(i, 4, a, b)"), "apply-schedules")


@pytest.mark.parametrize("schedule", ["split(i, 4, a, b), vectorize(b, 4)", "cache(0, j, i)"])
def test_padding_survives(schedule):
    body = """
        loop.for [j < 3, i < 11] {
          %value = loop.load %x[j - 1 ?, i - 2 ?] else -1.5
          loop.store %value, %out[j, i]
        }"""
    module, x = one_kernel(["%x: f32[2, 6]", "%out: f32[3, 11]"], body, schedule), normal(2, 6)
    expected = np.pad(x, [(1, 0), (2, 3)], constant_values=-1.5)
    np.testing.assert_array_equal(nnopt.compile(module, 0)(x), expected)


def test_a_load_outside_a_loop_is_not_cached_inside_it():
    body = "%v = loop.load %x[0] loop.for [i < 4] { loop.store %v, %out[i] }"
    module = one_kernel(["%x: f32[1]", "%out: f32[4]"], body, "cache(0, i)")
    with pytest.raises(nnopt.ModelError, match="the load must lie inside i"):
        nnopt.compile(module)
