"""`tune`: what a search finds is right, is used, and is remembered."""

from unittest import mock

import numpy as np
import pytest
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.compilation import tuning
from nnopt.lowering.schedules.preferences import Preferences

SHAPES = {"x": (2, 32)}


@pytest.fixture
def searches():
    with mock.patch("nnopt.compilation.tuning.search", wraps=tuning.search) as counter:
        yield counter


def test_a_tuned_model_is_right_and_is_remembered(path, layer, searches):
    feeds = layer().feeds
    for seconds, expected_searches in [(0, 0), (0.2, 1), (0.2, 1), (0, 1), (0.1, 1), (0.3, 2)]:
        model = nnopt.compile(path, shapes=SHAPES, tune=seconds)
        assert searches.call_count == expected_searches
        assert_same(model.run(feeds), run_onnxruntime(path, feeds))


def test_the_ir_shows_the_schedule_that_was_found(cli, path):
    command = [path, "-O3", "--dim", "batch=2", "--emit", "loop"]
    assert "unroll(step)" in cli(*command).out
    found = {"matmul": Preferences(unrolled_fmas=1)}
    with mock.patch("nnopt.compilation.tuning.search", return_value=found):
        assert "unroll(step)" not in cli(*command, "--tune", 1).out
    assert "unroll(step)" not in cli(*command).out


def search_with(path, seconds_of):
    """A search in which the clock says what `seconds_of(model)` does."""
    module = nnopt.load(path, shapes=SHAPES)
    nnopt.optimize(module, "nn-to-loop")
    clock = mock.patch.object(tuning._Judge, "_warm_seconds", seconds_of)
    with clock, mock.patch.object(tuning, "_SECONDS_OF_ROUNDS", 0):
        return tuning.search(module, nnopt.options.choose_target("cpu", 1), 0, lambda _: None)


def faster_matmul(judge, model):
    return [1.0, 1.0] if model is judge.baseline else [0.5, 1.1]


def test_only_the_kernels_that_gain_are_changed(path):
    assert search_with(path, faster_matmul) == {"matmul": Preferences(tile_rank=1)}


def test_a_faster_trial_with_other_outputs_is_rejected(path):
    with mock.patch.object(tuning, "_agree", return_value=False):
        assert search_with(path, faster_matmul) == {}


@pytest.mark.parametrize(
    ("got", "agrees"),
    [([1.00001, np.nan], True), ([1.01, np.nan], False), ([1, 0], False), ([np.nan] * 2, False)],
)
def test_outputs_agree_up_to_rounding(got, agrees):
    assert tuning._agree(np.float32(got), np.float32([1, np.nan])) == agrees


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tune": 1}, "'batch' is dynamic"),
        ({"tune": -1}, "number of seconds"),
        ({"tune": 1, "opt_level": 1, "shapes": SHAPES}, "no schedules"),
    ],
)
def test_what_cannot_be_tuned_is_refused(path, options, cause):
    with pytest.raises(nnopt.UsageError, match=cause):
        nnopt.compile(path, **options)


def test_a_search_for_the_ir_reaches_the_cached_program(cli, path, compilations):
    nnopt.compile(path, dims={"batch": 2})
    with mock.patch(
        "nnopt.compilation.tuning.search", return_value={"matmul": Preferences(tile_rank=1)}
    ):
        cli(path, "-O3", "--dim", "batch=2", "--emit", "loop", "--tune", 1)
    nnopt.compile(path, dims={"batch": 2})
    assert compilations.call_count == 2


def test_a_large_output_hides_no_wrong_small_one():
    assert not tuning._agree(np.float32([1e6, 0.002]), np.float32([1e6, 0.001]))
