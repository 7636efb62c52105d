"""Compares int8 models with onnxruntime: speed, error against the float model, and size.

On x86 without VNNI, onnxruntime's default kernels may saturate, so it runs in two modes.
"""

import statistics
from dataclasses import dataclass
from functools import partial

import onnx

import nnopt
from bench.comparison import decibels
from bench.models import MODELS, Model
from bench.runtimes import BenchError, Runner, Setup, load_nnopt, load_onnxruntime
from nnopt.reports.timing import paired_rounds, speed_ratio

EXACT, DEFAULT = "exact", "default"
FLOAT, CONTROL = "float", "control"
_EXACT_SETTINGS = {"session.x64quantprecision": "1"}

# Two right results differ by as much as each differs from the float model, since a value that
# rounds the other way spreads. So each is judged against that model, over several inputs.
_SAMPLES = range(100, 108)
_MOST_DECIBELS_LOST = 1.5


@dataclass(frozen=True)
class Int8Comparison:
    """`speeds` are nnopt's over each mode of onnxruntime's, and over its own on the float model.

    `decibels` is the signal-to-noise ratio of the outputs against the float model's.
    """

    model: str
    threads: int
    seconds: dict[str, float]
    speeds: dict[str, float]
    control: float
    decibels: dict[str, float]
    weight_bytes: int
    float_weight_bytes: int


def compare_int8(setup: Setup, rounds: int) -> Int8Comparison:
    model = setup.model
    assert model.original is not None
    original = Setup(MODELS[model.original], setup.threads, setup.target)
    compiled = nnopt.compile(
        model.path(), threads=setup.threads, shapes=dict(model.shapes), target=setup.target
    )
    runners: dict[str, Runner] = {
        "nnopt": compiled.run,
        EXACT: load_onnxruntime(setup, _EXACT_SETTINGS),
        DEFAULT: load_onnxruntime(setup),
    }
    samples, reference = [model.inputs(seed) for seed in _SAMPLES], load_onnxruntime(original)
    expected = [*map(reference, samples)]
    kept = {name: decibels([*map(run, samples)], expected) for name, run in runners.items()}
    if not kept["nnopt"] >= kept[EXACT] - _MOST_DECIBELS_LOST:
        raise BenchError(
            f"nnopt keeps {kept['nnopt']:.1f} dB of the float model's outputs, "
            f"but onnxruntime {kept[EXACT]:.1f} dB"
        )

    runners |= {FLOAT: load_nnopt(original), CONTROL: load_onnxruntime(setup, _EXACT_SETTINGS)}
    times = paired_rounds({name: partial(run, samples[0]) for name, run in runners.items()}, rounds)
    return Int8Comparison(
        model=model.name,
        threads=setup.threads,
        seconds={name: statistics.median(seconds) for name, seconds in times.items()},
        speeds={name: speed_ratio(times["nnopt"], times[name]) for name in (EXACT, DEFAULT, FLOAT)},
        control=speed_ratio(times[EXACT], times[CONTROL]),
        decibels=kept,
        weight_bytes=getattr(compiled, "weight_bytes", 0),
        float_weight_bytes=_stored_bytes(original.model),
    )


def _stored_bytes(model: Model) -> int:
    tensors = onnx.load(model.path()).graph.initializer
    return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in tensors)
