"""Fourier transforms, complex numbers and audio front ends, against TensorFlow and LiteRT."""

import numpy as np
import pytest
from engines import ENGINES
from oracles import assert_same
from tensorflow_graph import built, check, check_function, feeds_of, tf
from tflite_models import compiled, evaluated, litert

import nnopt

RNG = np.random.default_rng(0)
EVALUATE = ENGINES["evaluate"]


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def parts(z):
    return tf.math.real(z), tf.math.imag(z)


@pytest.mark.parametrize("name", ["fft", "ifft", "fft2d", "ifft2d", "fft3d", "ifft3d"])
def test_complex_transforms(name):
    def function(a, b):
        return parts(getattr(tf.signal, name)(tf.complex(a, b)))

    check_function(EVALUATE, function, normal(2, 3, 5, 6), normal(2, 3, 5, 6))


@pytest.mark.parametrize("lengths", [[8], [5], [12], [4, 9], [6, 4], [2, 5, 6]], ids=str)
def test_real_transforms_crop_and_pad(lengths):
    suffix = f"{len(lengths)}d" * (len(lengths) > 1)

    def function(a, b):
        spectrum = getattr(tf.signal, f"rfft{suffix}")(a, lengths)
        return *parts(spectrum), getattr(tf.signal, f"irfft{suffix}")(tf.complex(a, b), lengths)

    check_function(EVALUATE, function, normal(2, 3, 5, 8), normal(2, 3, 5, 8))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [400, 131, 2 * 257, 20_000])
def test_long_transforms_keep_the_precision_of_their_type(length, dtype):
    x = normal(2, length, dtype=dtype)
    got = EVALUATE(built(lambda x: parts(tf.signal.rfft(x)), x).module())({"x0": x})
    exact = np.fft.rfft(x.astype(np.float64))
    error = np.linalg.norm(got["y0"] + 1j * got["y1"] - exact) / np.linalg.norm(exact)
    assert error < 10 * np.finfo(dtype).eps


def test_one_program_transforms_every_length():
    graph = built(lambda x: parts(tf.signal.rfft(x)), normal(2, 9), shapes=[(None, None)])
    cases = ([normal(2, length)] for length in (1, 2, 7, 64, 1001))
    check(ENGINES["O3"], graph, *cases, atol=1e-4)


TURN = np.exp(1j * np.arange(4)).astype(np.complex64)

ARITHMETIC = {
    "linear": lambda a, b: -(a + b) - tf.reduce_mean(b, 0) + tf.cumsum(a),
    "products": lambda a, b: tf.square(a) * tf.math.conj(b) * TURN * 2j,
    "quotients": lambda a, b: a / b + tf.math.reciprocal(a) + tf.math.divide_no_nan(a, b - b),
    "curves": lambda a, b: tf.exp(a) + tf.math.log(b) + tf.sqrt(a) + tf.sign(b),
    "polar": lambda a, b: tf.complex(tf.abs(a * 1e30) / 1e30, tf.math.angle(b)),
    "matrices": lambda a, b: tf.matmul(a, b, adjoint_b=True) + tf.matmul(a[None], b, False, True),
    "movement": lambda a, b: tf.pad(
        tf.concat([a[:, ::-2], tf.signal.fftshift(b)], 1), [[1, 0]] * 2
    ),
    "choices": lambda a, b: tf.where(tf.equal(a, a * [1, 2, 1, 1]), tf.ones_like(a), b),
    "casts": lambda a, b: tf.cast(tf.cast(a, tf.float32), tf.complex128),
    "masks": lambda a, b: tf.boolean_mask(a, tf.math.real(b) > 0),
}


@pytest.mark.parametrize("function", ARITHMETIC.values(), ids=ARITHMETIC.keys())
def test_complex_arithmetic(function):
    def on_reals(x):
        return parts(function(tf.complex(x[0], x[1]), tf.complex(x[2], x[3])))

    check_function(EVALUATE, on_reals, normal(4, 3, 4))


def mel_cepstrum(audio):
    magnitudes = tf.abs(tf.signal.stft(audio, 200, 80))
    mels = tf.tensordot(magnitudes, tf.signal.linear_to_mel_weight_matrix(12, 129), 1)
    return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mels + 1e-6))[..., :8]


def filtered(audio):
    spectrum = tf.signal.stft(audio, 32, 8)
    return tf.signal.inverse_stft(spectrum * tf.cast(tf.abs(spectrum) ** 0.5, tf.complex64), 32, 8)


@pytest.mark.parametrize("function", [mel_cepstrum, filtered])
def test_front_ends_take_audio_of_any_length(function):
    graph = built(function, normal(1, 400), shapes=[(None, None)])
    check(ENGINES["O3"], graph, [normal(1, 400)], [normal(2, 731)], atol=1e-4)


def speech_features(audio):
    power = tf.raw_ops.AudioSpectrogram(
        input=audio, window_size=200, stride=80, magnitude_squared=True
    )
    return power, tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000)


def test_the_ops_of_speech_commands():
    check_function(EVALUATE, speech_features, normal(700, 2), atol=1e-4)


def power_spectrum(x):
    real, imag = parts(tf.signal.rfft(x))
    return tf.square(real) + tf.square(imag)


def converted(function, x):
    concrete = tf.function(
        function, [tf.TensorSpec(x.shape)], autograph=False
    ).get_concrete_function()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    converter.allow_custom_ops = True
    return converter.convert()


@pytest.mark.parametrize("level", range(4))
def test_a_power_spectrum_at_every_level(level):
    x = normal(3, 16)
    graph = built(power_spectrum, x)
    got = nnopt.compile(graph.module(), level).run(feeds_of([x]))
    assert_same(got, graph.expected(feeds_of([x])), atol=1e-4)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (power_spectrum, (3, 16)),
        (lambda x: tf.abs(tf.signal.stft(x, 200, 80)), (2, 500)),
        (lambda x: parts(tf.signal.rfft2d(x, [8, 4]) * TURN[:3]), (2, 6, 5)),
        (speech_features, (700, 2)),
    ],
    ids=["power", "stft", "images", "speech"],
)
def test_converted_models_match_litert(function, shape):
    data = converted(function, x := normal(*shape))
    for run in (evaluated, compiled):
        for got, expected in zip(run(data, [x]), litert(data, [x]), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (tf.signal.rfft, "pass their real and imaginary parts"),
        (lambda x: parts(tf.tanh(tf.signal.rfft(x))), r"\(Tanh\): it is not supported on complex"),
    ],
)
def test_what_complex_numbers_cannot_do_is_named(function, message):
    with pytest.raises(nnopt.UnsupportedError, match=message):
        built(function, normal(8)).module()
