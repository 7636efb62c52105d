"""Each GPU primitive keeps a kernel's values, and refuses where it would not.

A scheduled kernel means the same on a CPU, which is where these run.
"""

import re

import numpy as np
import pytest
from ir_text import assert_close, normal, numpy_softmax, one_kernel, optimized

import nnopt
from nnopt.lowering.schedules.primitives.core import PRIMITIVES

X, Y = normal(18, 20), normal(20, 12)

KERNELS = {
    "product": (
        """loop.for [m < 18, n < 12] {
          %scale = loop.load %x[m, 0]
          %sum = loop.reduce add [k < 20] : f32 {
            %a = loop.load %x[m, k]
            %left = loop.compute mul %a, %scale : f32
            %b = loop.load %y[k, n]
            %term = loop.compute mul %left, %b : f32
            loop.yield %term
          }
          loop.store %sum, %out[m, n]
        }""",
        X * X[:, :1] @ Y,
    ),
    "biased": (
        """loop.for [m < 18, n < 12] {
          %sum = loop.reduce add [k < 20] : f32 { %b = loop.load %y[k, n] loop.yield %b }
          %bias = loop.load %x[m, n]
          %total = loop.compute add %sum, %bias : f32
          loop.store %total, %out[m, n]
        }""",
        Y.sum(0) + X[:, :12],
    ),
    "rows": (
        """loop.for [m < 18] {
          %row = loop.alloc : f32[20]
          loop.for [j < 20] {
            %a = loop.load %x[m, j]
            %power = loop.compute exp %a : f32
            loop.store %power, %row[j]
          }
          %sum = loop.reduce add [k < 20] : f32 { %p = loop.load %row[k] loop.yield %p }
          loop.for [n < 20] {
            %q = loop.load %row[n]
            %share = loop.compute div %q, %sum : f32
            loop.store %share, %out[m, n]
          }
        }""",
        numpy_softmax(X, 1),
    ),
    "total": (
        """%sum = loop.reduce add [m < 18, k < 20] : f32 { %a = loop.load %x[m, k] loop.yield %a }
        loop.store %sum, %out[]""",
        X.sum(dtype=np.float64),
    ),
    "recurrence": (
        """loop.for [first < 20 unroll] {
          %a = loop.load %x[0, first] loop.store %a, %out[0, first]
        }
        loop.for [m < 17 ordered, n < 20] {
          %b = loop.load %out[m, FROM]
          loop.store %b, %out[m + 1, n]
        }""",
        np.broadcast_to(X[0], X.shape),
    ),
}

TILED = """sink(k), pad(m, 16), split(m, 16, band, r), pad(n, 16), split(n, 16, panel, c),
    reorder(band, panel, r, c), block(band, panel), split(k, 8, step, d), chunk(step, panel)"""
STAGED = f"""{TILED}, stage(step, d, r, d, c, 1), in_shared(r_a, 4), in_shared(c_b, 0),
    merge(d_a, r_a, a), spread(a, 32, 1), merge(d_b, c_b, b), spread(b, 32, 4)"""


def everywhere(step):
    return ", ".join(step.format(f"r{end}, c{end}") for end in ("_clear", "", "_finish"))


def spread_rows(*lanes):
    return ", ".join(f"spread({axis}, 4, {n})" for axis, n in zip("jkn", lanes, strict=True))


LEGAL = [
    (
        "product",
        f"{STAGED}, {everywhere('distribute({}, 2, 4)')}, in_registers(r_t), pipeline(step)",
    ),
    (
        "product",
        f"{STAGED}, share_sum(d, 2), in_shared(r_handed, 4), distribute(r_finish, c_finish, 2, 2), "
        + ", ".join(
            f"distribute(r{end}, c{end}, 4, 4), widen(r{end}_group)"
            for end in ("_clear", "", "_handed")
        )
        + ", in_registers(r_t), pipeline(step)",
    ),
    (
        "biased",
        "split(k, 8, step, d), chunk(step, m), thread(n_finish), preload(n_finish, n_clear)",
    ),
    ("product", "versions(m, 4, 18), block(m_case_v1, m_v1), thread(n_v1)"),
    ("product", f"{STAGED}, {everywhere('fragments({}, 1, 1)')}, in_registers(r_t)"),
    ("product", "sink(k), split(k, 7, slice, part), partial(slice), block(slice, m), thread(n)"),
    (
        "rows",
        f"pad(m, 4), split(m, 4, g, r), block(g), team(r), "
        f"{spread_rows(2, 2, 2)}, in_registers(j_t)",
    ),
    ("rows", "recompute(j), block(m), spread(k, 8, 4), spread(n, 64, 1)"),
    ("rows", "expand(m), split(m, 8, g, t), block(g), thread(t)"),
    ("total", "enclose(all), block(all), merge(m, k, cell), spread(cell, 16, 4), lead(all)"),
    ("recurrence", "unmark(), hoist(n), thread(n), thread(first)"),
]

ILLEGAL = [
    ("product", "block(n)", "must lead an outermost loop"),
    ("product", "thread(k)", "axis of a reduction"),
    ("product", "thread(m), spread(k, 4, 1)", "must lie outside thread"),
    ("product", "thread(n), thread(m)", "must lie outside thread"),
    ("product", "team(m)", "must end its loop"),
    ("product", "spread(n, 3, 1)", "power of two"),
    ("product", "spread(m, 4, 4)", "the lanes must divide"),
    ("product", "distribute(m, n, 4, 4)", "must divide the block's"),
    ("product", "fragments(m, n, 1, 1)", "whole fragments"),
    ("product", f"{TILED}, fragments(r, c, 1, 1)", "must be of staged"),
    ("product", "split(k, 7, slice, part), partial(slice)", "uses a value from the loop"),
    ("product", f"{TILED}, stage(step, d, r, r, c, 1)", "axis of a reduction"),
    ("product", f"{TILED}, stage(band, d, r, d, c, 1)", "list every axis"),
    ("product", f"{STAGED}, distribute(r, c, 4, 4), pipeline(step)", "the same threads"),
    ("rows", f"{spread_rows(2, 2, 1)}, in_registers(j_t)", "different threads"),
    ("product", f"{STAGED}, share_sum(d, 3)", "the groups must divide"),
    ("product", f"{STAGED}, reorder(c, r), share_sum(d, 2)", "in the loop's order"),
    ("product", "share_sum(k, 2)", "must be a chunk"),
    ("product", "widen(m)", "a thread axis must follow"),
    ("product", "versions(m, 8, 4)", "must be positive and rise"),
    ("product", "versions(k, 8)", "axis of a reduction"),
    ("rows", "versions(j, 8)", "of an outermost loop"),
    ("rows", "thread(j), preload(j, n)", "must come after that of n"),
    ("rows", "in_registers(j)", "one thread axis"),
    ("rows", "in_shared(n, 0)", "stores to no scratch"),
    ("rows", "recompute(n)", "one store, to scratch"),
    ("rows", "expand(j)", "must lead an outermost loop"),
    ("rows", "sink(k), stage(m, k, j, k, n, 1)", "sum of products"),
    ("total", "enclose(m)", "exists already"),
    ("recurrence", "pad(n, 8)", "cannot safely run twice"),
]


def scheduled(name, schedule, source="n"):
    body, expected = KERNELS[name]
    buffers = ["%x: f32[18, 20]", "%y: f32[20, 12]", f"%out: f32{list(expected.shape)}"]
    return optimized(one_kernel(buffers, body.replace("FROM", source), schedule), "apply-schedules")


@pytest.mark.parametrize(("name", "schedule"), LEGAL, ids=range(len(LEGAL)))
def test_values_are_kept(name, schedule):
    assert_close(nnopt.compile(scheduled(name, schedule), 0)(X, Y), KERNELS[name][1])


def test_every_primitive_has_a_legal_case():
    ours = {name for name, step in PRIMITIVES.items() if ".gpu." in step.__module__}
    assert ours and ours <= set(re.findall(r"(\w+)\(", " ".join(text for _, text in LEGAL)))


@pytest.mark.parametrize(("name", "schedule", "reason"), ILLEGAL, ids=range(len(ILLEGAL)))
def test_an_illegal_step_is_refused(name, schedule, reason):
    with pytest.raises(nnopt.ModelError, match=reason):
        scheduled(name, schedule)


def test_an_axis_that_reads_its_neighbours_stays_inside_the_ordered_one():
    with pytest.raises(nnopt.ModelError, match="may share memory"):
        scheduled("recurrence", "hoist(n)", source="19 - n")
