"""The benchmark for microcontrollers: its counts, its checks and its cycle model."""

import numpy as np
from int8_layers import conv
from tflite_models import Graph, Op, given, model_of, options, packed, result
from toolchains import require_tools

import nnopt
from bench.microcontrollers.__main__ import run
from bench.microcontrollers.cycles import cycles
from bench.microcontrollers.firmware import Instruction


def saved(folder, op):
    require_tools("cortex-m4")
    (folder / "net.tflite").write_bytes(packed(model_of(Graph([op]))))
    return folder / "net.tflite"


def test_the_plugin_counts_what_the_boards_timer_does(tmp_path):
    layer = conv(np.random.default_rng(0), (1, 8, 8, 16), 16, (3, 3))
    path = saved(tmp_path, layer)
    found, model = run(path, "cortex-m4"), nnopt.compile(path, target="cortex-m4")
    timed = model.measure({model.inputs[0].name: layer.inputs[0].data}).total_count
    assert found.is_exact and not found.firmware.float_routines
    assert abs(found.instructions - timed) < 400  # The timer's run also calls an observer.
    assert found.firmware.flash_bytes > layer.inputs[1].data.nbytes


def test_float_routines_are_noticed(tmp_path):
    x = given(np.zeros(4, np.float32))
    found = run(saved(tmp_path, Op("MUL", [x, x], [result()], options("Mul"))), "cortex-m4")
    assert "__aeabi_fmul" in found.firmware.float_routines


def test_the_cycles_of_a_loop():
    lines = [
        ("ldr", "r0, [r1]", 2),
        ("ldr", "r2, [r1, #4]", 1),  # It overlaps the load before it.
        ("ldr", "r3, [r2]", 2),  # It must wait for its address.
        ("str", "r3, [r4, #8]", 1),
        ("ldmia", "r5!, {r6, r7, r8}", 4),
        ("smlad", "r9, r6, r7, r9", 1),
    ]
    executed = [Instruction(2 * n, "f", *line[:2], runs=10) for n, line in enumerate(lines)]
    executed.append(Instruction(12, "f", "bne.n", "0", runs=10, jumps=9))
    assert list(cycles(executed)) == [*(10 * line[2] for line in lines), 10 + 2 * 9]
