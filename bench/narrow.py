"""The tables for narrow types: `precision="high"`, dynamic int8, published files and memory.

Every runtime gets the shapes that the file declares, so dynamic sizes stay dynamic.
"""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import nnopt
from bench.comparison import REFERENCE, check_outputs, decibels, empty_compile_cache
from bench.footprint import measure_footprint
from bench.models import MODELS, Arrays
from bench.real_inputs import REAL_INPUTS
from bench.report import markdown_table
from bench.runtimes import (
    LOADERS,
    PEERS,
    BenchError,
    Runner,
    Setup,
    load_onnxruntime,
    load_openvino,
    load_session,
)
from nnopt.reports.timing import paired_rounds, speed_ratio

Row = dict[str, str | int | float | None]

_DEFAULT = "openvino default"
_LENGTHS = (16, 128, 384)
_SAMPLES = range(100, 104)
_MOST_DECIBELS_LOST = 1.5
"""Two right results of a quantized model differ widely, so each is judged against the float one."""


@dataclass(frozen=True)
class Table:
    """`measure` gives the rows of one model. A column called Speed gets a geometric mean."""

    models: Sequence[str]
    measure: Callable[[Setup, int], Iterator[Row]]
    legend: str

    def format(self, rows: Sequence[Row]) -> str:
        lines = [markdown_table([{x: _cell(x, row[x]) for x in row} for row in rows]), ""]
        for threads in dict.fromkeys(row["Threads"] for row in rows if "Speed" in row):
            speeds = [float(row["Speed"] or 0) for row in rows if row["Threads"] == threads]
            mean, least = statistics.geometric_mean(speeds), min(speeds)
            lines.append(f"Speed, threads={threads}: geometric mean {mean:.2f}, least {least:.2f}.")
        return "\n".join([*lines, self.legend])


def _cell(heading: str, figure: str | int | float | None) -> str:
    if not isinstance(figure, float):
        return "-" if figure is None else str(figure)
    return f"{figure:.1f}" if heading.endswith(("dB", "MiB")) else f"{figure:.2f}"


def _high_precision(setup: Setup, rounds: int) -> Iterator[Row]:
    inputs = setup.model.inputs()
    runners = {"nnopt": load_session(setup, precision="high")}
    runners |= {peer: LOADERS[peer](setup) for peer in PEERS}
    runners[_DEFAULT] = load_openvino(setup, precision=None)
    results = {name: run(inputs) for name, run in runners.items()}
    expected = results[REFERENCE]
    # OpenVINO keeps the outputs' order, but may give one the name of an earlier tensor.
    results = {x: dict(zip(expected, y.values(), strict=True)) for x, y in results.items()}
    for peer in PEERS:
        check_outputs(peer, results[peer], expected)
    times = _timed(runners, inputs, rounds)
    yield {
        "Model": setup.model.name,
        "Threads": setup.threads,
        **_milliseconds(times),
        "Speed": min(speed_ratio(times["nnopt"], times[peer]) for peer in PEERS),
        "Over default": speed_ratio(times["nnopt"], times[_DEFAULT]),
        **{f"{x} dB": decibels([results[x]], [expected]) for x in ("nnopt", _DEFAULT)},
    }


def _published(setup: Setup, rounds: int) -> Iterator[Row]:
    model = setup.model
    assert model.original is not None
    original = MODELS[model.original]
    runners = {"nnopt": load_session(setup), REFERENCE: load_onnxruntime(setup)}
    exact = load_onnxruntime(replace(setup, model=original.with_open_shapes()))
    for length in _LENGTHS:
        sized = replace(original, shapes=dict.fromkeys(original.shapes, (1, length)))
        samples = [*map(sized.inputs, _SAMPLES)]
        expected = [*map(exact, samples)]
        kept = {name: decibels([*map(run, samples)], expected) for name, run in runners.items()}
        if not kept["nnopt"] >= kept[REFERENCE] - _MOST_DECIBELS_LOST:
            raise BenchError(
                f"on {length} tokens nnopt keeps {kept['nnopt']:.1f} dB of the float model's "
                f"outputs, but {REFERENCE} {kept[REFERENCE]:.1f} dB"
            )
        times = _timed(runners, samples[0], rounds)
        yield {
            "Model": model.name,
            "Threads": setup.threads,
            "Tokens": length,
            **_milliseconds(times),
            "Speed": speed_ratio(times["nnopt"], times[REFERENCE]),
            **{f"{name} dB": figure for name, figure in kept.items()},
        }


def _sample_free(setup: Setup, rounds: int) -> Iterator[Row]:
    name = setup.model.name
    samples = REAL_INPUTS[name]()
    expected = [*map(load_onnxruntime(setup), samples)]
    runners = {
        "nnopt": nnopt.compile(nnopt.quantize(setup.model.path()), threads=setup.threads).run,
        REFERENCE: load_onnxruntime(
            replace(setup, model=MODELS[f"{name}-dynamic"].with_open_shapes())
        ),
    }
    results = {runtime: [*map(run, samples)] for runtime, run in runners.items()}
    times = _timed(runners, samples[0], rounds)
    yield {
        "Model": name,
        "Threads": setup.threads,
        **_milliseconds(times),
        "Speed": speed_ratio(times["nnopt"], times[REFERENCE]),
        **{f"{runtime} dB": decibels(outputs, expected) for runtime, outputs in results.items()},
        "Worst dB": min(
            decibels([x], [y]) for x, y in zip(results["nnopt"], expected, strict=True)
        ),
    }


def _memory(setup: Setup, rounds: int) -> Iterator[Row]:
    with empty_compile_cache():
        compiled = nnopt.compile(setup.model.path(), threads=setup.threads)
        resident = {x: measure_footprint(x, setup).running_bytes for x in ("nnopt", REFERENCE)}
    sizes = {
        "File": setup.model.path().stat().st_size,
        "Weights": getattr(compiled, "weight_bytes", None),
        **resident,
    }
    yield {
        "Model": setup.model.name,
        "Threads": setup.threads,
        **{f"{name} MiB": size and size / 2**20 for name, size in sizes.items()},
    }


def _timed(runners: Mapping[str, Runner], inputs: Arrays, rounds: int) -> dict[str, list[float]]:
    return paired_rounds({name: partial(run, inputs) for name, run in runners.items()}, rounds)


def _milliseconds(times: Mapping[str, Sequence[float]]) -> Row:
    return {f"{name} ms": 1e3 * statistics.median(seconds) for name, seconds in times.items()}


TABLES = {
    "precision": Table(
        ("minilm", "vit", "whisper-encoder", "distilgpt2", "resnet50"),
        _high_precision,
        'nnopt runs with precision="high". Speed is over the faster peer in float32.\n'
        "OpenVINO's default precision is bfloat16 wherever the processor has it.\n"
        f"dB is the signal-to-noise ratio of the outputs against {REFERENCE}'s in float32.",
    ),
    "sample-free": Table(
        tuple(REAL_INPUTS),
        _sample_free,
        f"nnopt.quantize with no samples, beside {REFERENCE}'s quantize_dynamic at its defaults.\n"
        "The times are for 128 tokens, or one photograph.\n"
        "dB is the signal-to-noise ratio against the float32 model, over some real inputs.\n"
        "Worst is nnopt's on the one that suffers most.",
    ),
    "published": Table(
        ("minilm-int8", "minilm-uint8", "minilm-fp16", "minilm-q4f16"),
        _published,
        f"Both run through InferenceSession. Speed is over {REFERENCE} at its defaults.\n"
        "dB is the signal-to-noise ratio of the outputs against the float32 model's.\n"
        f"The int8 file is the published one. {REFERENCE}'s tools make the others.",
    ),
    "memory": Table(
        ("minilm", "minilm-fp16", "minilm-q4f16"),
        _memory,
        "Weights are what nnopt's compiled model holds in memory.\n"
        "The last two are the resident size of a fresh process after a few runs.\n"
        "nnopt finds the model in its compile cache.",
    ),
}
