"""`nnopt.quantize` and `nnopt.quantization_report`, which load the compiler only when called."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from nnopt.abi import StateRequest
from nnopt.dialects.quantization_report import Report
from nnopt.options import Fixed
from nnopt.quantization.samples import Samples
from nnopt.quantization.settings import PERCENTILE, Settings
from nnopt.sources import Source
from nnopt.sources.resolved import resolve
from nnopt.support.api_calls import api_call
from nnopt.support.progress import Progress, progress_display

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


@api_call()
def quantize(
    module: Source,
    samples: Samples | None = None,
    *,
    weights: str = "int8",
    activations: str = "auto",
    method: str = "minmax",
    percentile: float = PERCENTILE,
    per_channel: bool = True,
    equalize: bool = False,
    balance: bool = True,
    correct_bias: bool = True,
    keep_float: str | Iterable[str] = (),
    min_snr: float | None = None,
    integer_only: bool = False,
    io: str = "float",
    shapes: Mapping[str, Sequence[int]] | None = None,
    state: StateRequest | None = None,
    rounding: str | None = None,
    progress: Progress | None = None,
) -> ModuleOp:
    """Return a new module that computes the model in int8. The given one stays as it is.

    `samples` is an iterable of input dicts, which is read once, or a dict of stacked samples, or
    the path of an .npz or .npy file or of a folder of them. With none, the model finds its
    activations' scales at run time, and the report and `min_snr` measure on synthetic inputs.

    `weights="int4"` gives dense layers weights of 4 bits. With samples, `activations` says whether
    scales are "static", from calibration, or "dynamic". By default they are static, except in a
    transformer's dense layers.

    `method` chooses each tensor's range: "minmax", "percentile" or "mse". `per_channel` gives each
    output channel's weights a scale of their own. `equalize` first evens out the channels' ranges
    across layers. `balance` amplifies the quiet channels between convolutions, so that they span
    more steps. `correct_bias` makes up for the mean error of the rounded weights.

    `keep_float` names layers to leave in float. With `min_snr`, in decibels, the noisiest layers
    stay in float until every output is that exact. `integer_only` uses fixed-point multipliers.
    With `io="int8"` the model takes and returns int8. `progress` is called with each step's name.

    `state` and `rounding` are as for `compile`. The samples of a model with state are frames, in
    their order.
    """
    from nnopt.compilation import modules
    from nnopt.quantization import quantizer

    is_list = isinstance(keep_float, Iterable) and not isinstance(keep_float, str)
    settings = Settings(
        weights=weights,
        activations=activations,
        method=method,
        percentile=percentile,
        per_channel=per_channel,
        equalize=bool(equalize),
        balance=bool(balance),
        correct_bias=correct_bias,
        keep_float=tuple(keep_float) if is_list else (str(keep_float),),
        min_snr=min_snr,
        integer_only=bool(integer_only),
        io=io,
    )
    with progress_display("quantizing") as display:
        copy = modules.load(resolve(module), Fixed.checked(shapes, state=state, rounding=rounding))
        return quantizer.quantize(copy, samples, settings, progress or display).module


@api_call()
def quantization_report(module: Source, *, rounding: str | None = None) -> Report | None:
    """Return the report on a quantized model, even another tool's, or None for a float model."""
    from nnopt.compilation import modules

    return Report.of(modules.load(resolve(module), Fixed.checked(rounding=rounding)))
