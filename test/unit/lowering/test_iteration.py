"""`loop.iterate` under every kind of axis, and the checks on positions that it may leave out."""

import numpy as np
import pytest
from gpu_engines import both_engines
from ml_models import MODES, assert_like, expected_of, one_node, random_trees, rows_on_grid

import nnopt
from nnopt.verification.loop_evaluation import evaluate_program

CHASE = """
loop.kernel @chase(%links: ui8[{size}], %out: i64[11]) {{
  %mask = loop.literal 15 : ui8
  loop.for [{axis}] {{
    %start = loop.load %links[i]
    %first = loop.compute and %start, %mask : ui8
    %last = loop.iterate {count} times %at = %first {{
      %wide = loop.compute cast %at : i64
      %place = loop.check %wide < {size}
      %link = loop.load %links[%place]
      %next = loop.compute and %link, %mask : ui8
      %moving = loop.compute lt %next, %at : i1
      loop.advance %next while %moving
    }}
    %result = loop.compute cast %last : i64
    loop.store %result, %out[i]
  }}
}}
loop.program @main(%links: ui8[{size}], %y: i64[11]) inputs ["links"] outputs ["y"] {{
  loop.call @chase(%links, %y)
}}
"""


def chase(tmp_path, axis="i < 11", count=7, size=16):
    (path := tmp_path / "chase.mlir").write_text(CHASE.format(axis=axis, count=count, size=size))
    return nnopt.load(path)


@pytest.mark.parametrize("axis", ["i < 11", "i < 11 unroll", "i < 11 vector 4"])
@pytest.mark.parametrize("count", [0, 2, 5])
def test_it_takes_no_more_steps_than_its_count(tmp_path, axis, count):
    links = np.array([0, 1, 0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14], np.uint8)
    expected = links[:11]
    for _ in range(count):
        expected = links[expected]
    module = chase(tmp_path, axis, count)
    assert evaluate_program(module, [links], {})["y"].tolist() == expected.tolist()
    assert nnopt.compile(module, 0)(links).tolist() == expected.tolist()


def test_a_position_that_the_mask_does_not_bound_is_still_checked(tmp_path):
    with pytest.raises(nnopt.InputError, match="index 15 is out of range"):
        nnopt.compile(chase(tmp_path, size=15), 0)(np.full(15, 15, np.uint8))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("advance %next", "advance %wide", "carries one value, which keeps its type"),
        ("while %moving", "while %next", "the condition must be i1"),
        (
            "      loop.advance",
            "loop.store %wide, %out[i]\nloop.advance",
            "only loads and arithmetic",
        ),
    ],
)
def test_a_wrong_body_is_refused(tmp_path, old, new, message):
    text = CHASE.format(axis="i < 11", count=7, size=16).replace(old, new)
    (path := tmp_path / "wrong.mlir").write_text(text)
    with pytest.raises(nnopt.Error, match=message):
        nnopt.load(path)


def forest():
    x = rows_on_grid(70, 5).astype(np.float32)
    attributes = random_trees(
        "class", 12, 7, lambda rng, _: dict(enumerate(rng.random(3))), modes=MODES
    )
    return one_node("TreeEnsembleClassifier", x, classlabels_int64s=[3, 5, 8], **attributes)


@both_engines
def test_trees_on_a_gpu(engine):
    model, feeds = forest()
    assert_like(engine(nnopt.load(model), 3).run(feeds), expected_of(model, feeds))


def test_trees_in_a_loop_nest_that_numpy_evaluates():
    model, feeds = forest()
    nnopt.optimize(module := nnopt.load(model), "schedule,apply-schedules")
    assert_like(
        evaluate_program(module, [*feeds.values()], {"x0_0": 70}), expected_of(model, feeds)
    )


def test_trees_in_a_small_memory_need_their_nodes_in_l1():
    model, feeds = forest()
    shapes = {"x0": feeds["x0"].shape}
    compiled = nnopt.compile(model, shapes=shapes, memory="l1=24K,l2=256K")
    assert_like(compiled.run(feeds), expected_of(model, feeds))
    with pytest.raises(nnopt.Error, match="tree_ensemble"):
        nnopt.compile(model, shapes=shapes, memory="l1=2K,l2=256K")
