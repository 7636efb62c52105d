"""Quantize a model to int8 or int4, with or without sample inputs to calibrate it on."""

from __future__ import annotations

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nnopt.cli.choices import add_model, chosen_options, chosen_source, note
from nnopt.errors import UsageError
from nnopt.quantization.settings import (
    ACTIVATIONS,
    IO_TYPES,
    METHODS,
    PERCENTILE,
    WEIGHT_TYPES,
    Settings,
)
from nnopt.reports.terminal import fitted
from nnopt.support.progress import Progress, progress_display
from nnopt.support.serialization import to_json

_SECONDS_PER_LINE = 5


def grammar(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument_group("quantization").add_argument
    add(
        "--calibration",
        type=Path,
        metavar="PATH",
        help="sample inputs: an .npz or .npy file, or a folder of them; "
        "with none, scales are found at run time and errors measured on synthetic inputs",
    )
    add("-o", "--output", type=Path, required=True, metavar="FILE", help=".mlir or .onnx")
    add("--weights", choices=WEIGHT_TYPES, default="int8", help="the type of dense layers' weights")
    add(
        "--activations",
        choices=ACTIVATIONS,
        default="auto",
        help="scales from calibration, or found at run time (default: static, "
        "except without samples and in a transformer's dense layers)",
    )
    add("--method", choices=METHODS, help="how ranges are chosen (default: minmax)")
    add("--percentile", type=float, metavar="P", help=f"for that method (default {PERCENTILE})")
    add(
        "--per-tensor",
        action="store_true",
        help="one scale for a layer's weights, not one a channel",
    )
    add("--equalize", action="store_true", help="even out the channels' ranges across layers first")
    add("--no-balance", action="store_true", help="do not amplify the quiet channels")
    add("--no-bias-correction", action="store_true", help="leave the drift from rounding weights")
    add(
        "--keep-float",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="NAME,NAME",
        help="layers to leave in float; * matches any text",
    )
    add(
        "--min-snr",
        type=float,
        metavar="DB",
        help="an error budget: keep layers in float to meet it",
    )
    add("--integer-only", action="store_true", help="for processors without floating point")
    add("--io", choices=IO_TYPES, default="float", help="the type of inputs and outputs")
    add("--json", action="store_true", help="print the report as JSON")


def main(arguments: Namespace) -> None:
    from nnopt.compilation import modules
    from nnopt.quantization.quantizer import quantize

    output: Path = arguments.output
    suffix, settings = output.suffix.lower(), _settings(arguments)
    if suffix not in (".mlir", ".onnx"):
        raise UsageError(f"the output is an .mlir or .onnx file, not {output.name}")
    if suffix == ".onnx" and settings.integer_only:
        raise UsageError(
            "QDQ ONNX has no fixed-point multipliers; write an integer-only model as .mlir"
        )
    fixed = chosen_options(arguments).fixed
    if arguments.level is not None or arguments.passes or arguments.target:
        note("-O, -p and --target apply when the quantized model is compiled, and not here")
    with progress_display("quantizing") as display:
        progress = display if sys.stderr.isatty() else _logging()
        result = quantize(
            modules.load(chosen_source(arguments), fixed), arguments.calibration, settings, progress
        )
        modules.save(result.pairs if suffix == ".onnx" else result.module, output)
    print(
        json.dumps(to_json(result.report))
        if arguments.json
        else fitted(result.report.text().splitlines())
    )


def _logging() -> Progress:
    """Off a terminal, each step gets a line, and a step that counts one every few seconds."""
    last_step, last_time = "", 0.0

    def log(text: str) -> None:
        nonlocal last_step, last_time
        step = text.partition(":")[0]
        if step != last_step or time.monotonic() - last_time > _SECONDS_PER_LINE:
            print(text, file=sys.stderr)
            last_step, last_time = step, time.monotonic()

    return log


def _settings(arguments: Namespace) -> Settings:
    has_percentile = arguments.percentile is not None
    if has_percentile and arguments.method not in (None, "percentile"):
        raise UsageError(f"--percentile does not go with --method {arguments.method}")
    return Settings(
        weights=arguments.weights,
        activations=arguments.activations,
        method=arguments.method or ("percentile" if has_percentile else "minmax"),
        percentile=arguments.percentile if has_percentile else PERCENTILE,
        per_channel=not arguments.per_tensor,
        equalize=arguments.equalize,
        balance=not arguments.no_balance,
        correct_bias=not arguments.no_bias_correction,
        keep_float=tuple(arguments.keep_float),
        min_snr=arguments.min_snr,
        integer_only=arguments.integer_only,
        io=arguments.io,
    )
