"""The Fourier transform, the operators on its complex results, and TensorFlow's speech ops."""

from __future__ import annotations

from nnopt.dialects.nn.builder import Tensor
from nnopt.importers.tensorflow.registry import COMPLEX_FORMS as TENSORFLOW_FORMS
from nnopt.importers.tflite.model import CUSTOM
from nnopt.importers.tflite.registry import COMPLEX_FORMS, TFLiteNode, converts

_INHERITED = {
    "CAST": "Cast",
    "COMPLEX_ABS": "ComplexAbs",
    "IMAG": "Imag",
    "MUL": "Mul",
    "REAL": "Real",
    "RFFT2D": "RFFT2D",
}
for _name, _op in _INHERITED.items():
    COMPLEX_FORMS.register(_name)(TENSORFLOW_FORMS[_op].function)


@converts(f"{CUSTOM}AudioSpectrogram")
def spectrogram(
    node: TFLiteNode,
    audio: Tensor,
    *,
    window_size: int,
    stride: int,
    magnitude_squared: bool = False,
) -> list[Tensor]:
    options = {"window_size": window_size, "stride": stride, "magnitude_squared": magnitude_squared}
    return node.as_in_tensorflow("AudioSpectrogram", audio, **options)


@converts(f"{CUSTOM}Mfcc")
def mfcc(
    node: TFLiteNode,
    power: Tensor,
    sample_rate: Tensor,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> list[Tensor]:
    """LiteRT reads the limits as integers."""
    return node.as_in_tensorflow(
        "Mfcc",
        power,
        sample_rate,
        upper_frequency_limit=int(upper_frequency_limit),
        lower_frequency_limit=int(lower_frequency_limit),
        filterbank_channel_count=filterbank_channel_count,
        dct_coefficient_count=dct_coefficient_count,
    )
