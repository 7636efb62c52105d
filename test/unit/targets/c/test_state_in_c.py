"""A C library with state: its interface, its self-test, and the runner under QEMU."""

import subprocess

import numpy as np
import onnx
import pytest

import nnopt

MODEL = """<ir_version: 9, opset_import: ["" : 18]>
sums (uint8[3] state_a, float[batch, 2] x, int64 row, float[?, 2] state_b)
  => (float[?, 2] next_state_b, float[?, 2] y, uint8[3] next_state_a)
  <float[2] gains = {1, 10}, uint8[3] steps = {1, 2, 3}> {
    next_state_a = Add(state_a, steps)
    next_state_b = Add(state_b, x)
    largest = ReduceMax(state_a)
    count = Cast <to = 1> (largest)
    gain = Gather(gains, row)
    scaled = Mul(next_state_b, gain)
    y = Add(scaled, count)
}"""

PROGRAM = """
#include <stdio.h>
#include <string.h>
#include "net.h"

static unsigned char arena[NET_ARENA_BYTES], block[2 * NET_STATE_BYTES + 1];

static void call(void *state, int64_t row) {
    const float x[2] = {1, -2};
    float y[2];
    if (net_run(arena, state, x, &row, y)) printf("failed\\n");
    else printf("%g %g\\n", y[0], y[1]);
    memset(arena, 0xA5, sizeof arena);
}

int main(void) {
    unsigned char *first = block + 1, *second = first + NET_STATE_BYTES;
    memset(block, 0xA5, sizeof block);
    net_reset(first), net_reset(second);
    call(first, 0), call(first, 1), call(second, 0), call(first, 5), call(first, 0);
    net_reset(first);
    call(first, 0);
    return 0;
}
"""

OPTIONS = {"state": "auto", "dims": {"batch": 1}, "threads": 1}


def output_of(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def test_each_state_is_a_stream_of_its_own(tmp_path):
    library = nnopt.build_c(onnx.parser.parse_model(MODEL), tmp_path, name="net", **OPTIONS)
    assert library.state_bytes == 8 + 3 + 7
    (tmp_path / "app.c").write_text(PROGRAM)
    output_of(tmp_path, "cc", "-Wall", "-Werror", "app.c", "net.o", "-lm", "-o", "app")
    lines = ["1 -2", "23 -37", "1 -2", "failed", "9 0", "1 -2"]
    assert output_of(tmp_path, "./app").splitlines() == lines


def test_a_model_without_state_has_no_such_argument(tmp_path):
    model, shapes = onnx.parser.parse_model(MODEL), {"x": (1, 2), "state_b": (1, 2)}
    assert nnopt.build_c(model, tmp_path, name="net", shapes=shapes).state_bytes is None
    header = (tmp_path / "net.h").read_text()
    assert not any(text in header for text in ("NET_STATE_BYTES", "net_reset", "void *state"))


@pytest.mark.parametrize("memory", [None, "l1=1K,l2=4K"])
def test_the_self_test_runs_several_frames(memory, tmp_path):
    model = onnx.parser.parse_model(MODEL)
    built = nnopt.build_c(model, tmp_path, self_test=True, profile=True, memory=memory, **OPTIONS)
    assert "ran to frame 3 of 3\nself-test passed" in output_of(tmp_path, "make", "run")
    if memory:
        assert built.l2_bytes == built.arena_bytes + built.state_bytes + 3 * 8
    source = tmp_path / "selftest.c"
    source.write_text(
        source.read_text().replace(" run_frame();", " model_reset(state), run_frame();")
    )
    output_of(tmp_path, "make", "selftest")
    forgetful = subprocess.run(["./selftest"], cwd=tmp_path, capture_output=True, text=True)
    assert (forgetful.returncode, "stopped in frame 2" in forgetful.stdout) == (1, True)


def test_a_board_keeps_state_between_its_runs():
    model = nnopt.compile(onnx.parser.parse_model(MODEL), target="riscv32", **OPTIONS)
    assert [model(np.float32([[1, -2]]), row).tolist() for row in (0, 1)] == [
        [[1, -2]],
        [[23, -37]],
    ]


def test_a_state_that_grows_is_refused(tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 18]>
    seen (float[1] x, float[n] past) => (float[1] y, float[?] present) {
        present = Concat <axis = 0> (past, x)  y = ReduceSum(present) }"""
    with pytest.raises(nnopt.UnsupportedError, match="the state 'past' grows along 'n'"):
        nnopt.build_c(onnx.parser.parse_model(text), tmp_path, state="auto")
