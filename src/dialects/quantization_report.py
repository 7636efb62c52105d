"""Reports what a quantization did and cost. The module and the compiled model both keep it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nnopt.errors import ModelError
from nnopt.support.serialization import from_json

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

_WIDEST_COLUMN = 64
"""A longer name, such as TFLite gives a fused layer, pushes only its own line to the right."""

REPORT_ATTRIBUTE = "nn.quantization"

DYNAMIC = "dynamic"
"""This is the method of a model in which no scale comes from calibration."""

MAX_SNR = 150.0
"""Decibels. No error at all counts as this, which is beyond the precision of float32."""


def decibels(signal: float, noise: float) -> float:
    """Returns the ratio of two sums of squares, in decibels."""
    if not noise:
        return MAX_SNR
    if not (0 < signal < math.inf and noise < math.inf):
        return -MAX_SNR
    return round(max(-MAX_SNR, min(10 * math.log10(signal / noise), MAX_SNR)), 2)


@dataclass(frozen=True)
class TensorEntry:
    """`low` and `high` are the extremes of the data, or else of the quantized values.

    Weights may have a scale for each channel. A dynamic layer's have their least and greatest.
    """

    name: str
    kind: str
    low: float
    high: float
    scale: float | list[float]
    zero_point: int


@dataclass(frozen=True)
class LayerEntry:
    """`snr_alone` is with exact inputs; `snr_accumulated` includes all the layers before."""

    name: str
    op: str
    snr_alone: float
    snr_accumulated: float


@dataclass(frozen=True)
class FloatEntry:
    name: str
    op: str
    reason: str


@dataclass(frozen=True)
class OutputEntry:
    name: str
    snr: float


@dataclass(frozen=True)
class InterfaceEntry:
    """An input or output that holds quantized values."""

    side: str
    name: str
    codes: str


@dataclass(frozen=True)
class Report:
    """For a model from another tool, the fields from `method` on are empty."""

    products: int
    integer_products: int
    interface: tuple[InterfaceEntry, ...]
    tensors: tuple[TensorEntry, ...]
    float_layers: tuple[FloatEntry, ...]
    method: str = ""
    samples: int = 0
    measured_samples: int = 0
    """The ratios come from so many of the samples, or of synthetic inputs if there were none."""
    unmeasured: str = ""
    """This says how the model failed on synthetic inputs, if it did."""
    dynamic_layers: int = 0
    int4_layers: int = 0
    integer_only: bool = False
    weight_bytes_before: int = 0
    weight_bytes_after: int = 0
    layers: tuple[LayerEntry, ...] = ()
    outputs: tuple[OutputEntry, ...] = ()

    @staticmethod
    def of(module: ModuleOp) -> Report | None:
        record = getattr(module.attributes.get(REPORT_ATTRIBUTE), "value", None)
        return None if record is None else Report.parse(record)

    @staticmethod
    def parse(data: Mapping[str, Any]) -> Report:
        try:
            report = from_json(Report, data)
            report.text()  # This tries the type of each field.
            return report
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError("the model's report of its quantization is damaged") from error

    def with_reasons(self, reasons: Mapping[str, str]) -> Report:
        """Take an importer's word for why the nodes that it names are left in float."""
        entries = (replace(x, reason=reasons.get(x.name, x.reason)) for x in self.float_layers)
        return replace(self, float_layers=tuple(entries))

    def text(self) -> str:
        tensors = (
            (x.name, x.kind, f"{x.low:.4g}", f"{x.high:.4g}", _scales(x.scale), str(x.zero_point))
            for x in self.tensors
        )
        layers = (
            (x.name, x.op, f"{x.snr_alone:.1f}", f"{x.snr_accumulated:.1f}") for x in self.layers
        )
        floats = ((x.name, x.op, x.reason) for x in self.float_layers)
        sections = (
            _table(("tensor", "kind", "min", "max", "scale", "zero point"), tensors, words=2),
            _table(
                (f"{self._integers} layer", "op", "SNR alone (dB)", "accumulated (dB)"),
                layers,
                words=2,
            ),
            _table(("left in float", "op", "reason"), floats, words=3),
            self.summary(),
        )
        return "\n\n".join(filter(None, sections))

    def summary(self) -> str:
        lines = [
            f"{self.integer_products} of {self.products} convolutions and matrix products "
            f"in {self._integers}",
            *(self._measurements() if self.method else ["quantized by another tool"]),
            *(f"{x.side} {_printable(x.name)}: {x.codes}" for x in self.interface),
        ]
        return "\n".join(lines)

    @property
    def _integers(self) -> str:
        return "int8 or int4" if self.int4_layers else "int8"

    def _basis(self) -> str:
        """Say what the scales and the ratios come from."""
        if self.samples:
            samples = _counted(self.samples, "sample")
            if self.method == DYNAMIC:
                return f"not calibrated; ratios measured on {self.measured_samples} of {samples}"
            measured = f"ratios measured on {self.measured_samples} of them"
            return f"calibrated on {samples} by {self.method}; {measured}"
        if self.unmeasured:
            cause = _printable(self.unmeasured)
            return f"no samples, and no ratios, since the model fails on synthetic inputs: {cause}"
        inputs = _counted(self.measured_samples, "synthetic input")
        return f"no samples: ratios measured on {inputs}, and real ones may give others"

    def _measurements(self) -> list[str]:
        count = max(len(self.layers), self.dynamic_layers)
        int4 = f", {self.int4_layers} of them with int4 weights" * bool(self.int4_layers)
        dynamic = f"{_counted(self.dynamic_layers, 'layer')} with dynamic scales{int4}"
        arithmetic = ", with no floating point between them" if self.integer_only else ""
        return [
            f"{_counted(count, 'layer')} in {self._integers}{arithmetic}, "
            f"{len(self.float_layers)} left in float",
            *[dynamic] * bool(self.dynamic_layers),
            self._basis(),
            f"weights: {self.weight_bytes_after:,} bytes, from {self.weight_bytes_before:,}",
            *(f"output {_printable(x.name)}: SNR {x.snr:.1f} dB" for x in self.outputs),
        ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _scales(scale: float | Sequence[float]) -> str:
    if isinstance(scale, Sequence):
        return f"{min(scale):.3g} to {max(scale):.3g}"
    return f"{scale:.4g}"


def _printable(text: str) -> str:
    """A name from a model must not move the terminal's cursor."""
    return text if text.isprintable() else repr(text)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> str:
    """The first `words` columns are text, and the others numbers."""
    lines = [titles, *([*map(_printable, row)] for row in rows)]
    columns = zip(*lines, strict=True)
    widths = [max(len(x) for x in column if len(x) <= _WIDEST_COLUMN) for column in columns]

    def laid_out(line: Sequence[str]) -> str:
        cells = enumerate(zip(line, widths, strict=True))
        return "  ".join(x.ljust(n) if at < words else x.rjust(n) for at, (x, n) in cells).rstrip()

    return "\n".join(map(laid_out, lines)) if len(lines) > 1 else ""
