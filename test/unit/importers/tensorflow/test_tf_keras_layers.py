"""Each standard Keras layer without a loop, at a symbolic batch size."""

import numpy as np
import pytest
from engines import ENGINES
from ir_text import normal
from tensorflow_graph import check, tf, traced

import nnopt

L = tf.keras.layers
ROWS, IMAGE, VOLUME = normal(2, 6, 4), normal(2, 6, 8, 4), normal(2, 4, 4, 6, 2)
TOKENS = np.int32([[1, 4, 2, 0], [3, 0, 0, 0]])
RGB = np.abs(normal(2, 6, 8, 3)) * 80
ACTIVATIONS = """celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu log_sigmoid log_softmax mish relu6 selu soft_shrink softplus softsign sparse_plus
    sparsemax squareplus tanh_shrink"""


def twice(layer, **options):
    return lambda x: layer([x, x[:, ::-1] + 1], **options)


def attending(layer, **options):
    return lambda x: layer(x, x[:, ::-1], **options)


def masked_attention(x):
    embedded = L.Embedding(5, 4, mask_zero=True)(x)
    return L.GlobalAveragePooling1D()(L.MultiHeadAttention(2, 3)(embedded, embedded))


LAYERS = {
    "activations": (ROWS, lambda: [L.Activation(name) for name in ACTIVATIONS.split()]),
    "rectifiers": (
        IMAGE,
        lambda: [L.PReLU(), L.ReLU(2, 0.1, 0.5), L.ELU(0.3), L.Softmax(1), L.Softmax([1, 2])],
    ),
    "one axis": (
        ROWS,
        lambda: [
            L.Conv1D(3, 2, padding="causal", dilation_rate=2),
            L.Conv1DTranspose(3, 3, 2),
            L.SeparableConv1D(3, 2, 2),
            L.DepthwiseConv1D(3, dilation_rate=2, padding="same"),
            L.AveragePooling1D(3, 2, "same"),
            L.UpSampling1D(3),
            L.Cropping1D(),
            L.ZeroPadding1D((1, 2)),
            L.GlobalMaxPooling1D(),
            L.TimeDistributed(L.Dense(3)),
            L.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="e"),
        ],
    ),
    "two axes": (
        IMAGE,
        lambda: [
            L.Conv2D(4, 3, groups=2),
            L.Conv2DTranspose(3, 3, 2, "same"),
            L.Conv2DTranspose(3, 2, dilation_rate=2),
            L.SeparableConv2D(3, 2, dilation_rate=2, depth_multiplier=2),
            L.Cropping2D(((1, 0), (2, 1))),
            L.Permute((3, 1, 2)),
            L.Flatten("channels_first"),
            L.Reshape((-1, 3)),
            L.MaxPooling2D(data_format="channels_first"),
            L.AdaptiveAveragePooling2D(3),
            L.AdaptiveMaxPooling2D(3),
        ],
    ),
    "three axes": (
        VOLUME,
        lambda: [
            L.Conv3D(3, 2, dilation_rate=2, padding="same"),
            L.Conv3DTranspose(2, 2, 2),
            L.AveragePooling3D(2),
            L.UpSampling3D(),
            L.ZeroPadding3D(),
            L.GlobalAveragePooling3D(),
        ],
    ),
    "resizing": (
        IMAGE,
        lambda: [
            *(
                L.UpSampling2D(interpolation=name)
                for name in ("nearest", "bilinear", "bicubic", "lanczos3")
            ),
            L.Resizing(5, 5, crop_to_aspect_ratio=True),
            L.Resizing(5, 9, pad_to_aspect_ratio=True),
            L.CenterCrop(3, 3),
        ],
    ),
    "norms": (
        IMAGE,
        lambda: [
            L.BatchNormalization(axis=1),
            L.LayerNormalization([1, 2]),
            L.GroupNormalization(2),
            L.RMSNormalization(),
            L.UnitNormalization(),
            L.Normalization(mean=1.0, variance=2.0),
            L.Rescaling(2, 1),
        ],
    ),
    "merging": (
        ROWS,
        lambda: [
            twice(layer)
            for layer in (
                L.Average(),
                L.Maximum(),
                L.Multiply(),
                L.Subtract(),
                L.Concatenate(1),
                L.Dot(2, normalize=True),
            )
        ],
    ),
    "attention": (
        ROWS,
        lambda: [
            twice(L.Attention(True), use_causal_mask=True),
            twice(L.AdditiveAttention()),
            attending(L.MultiHeadAttention(2, 3), use_causal_mask=True),
            attending(L.GroupQueryAttention(3, 4, 2)),
        ],
    ),
    "attention over images": (IMAGE, lambda: [attending(L.MultiHeadAttention(2, 3))]),
    "tokens": (
        TOKENS,
        lambda: [
            masked_attention,
            L.RepeatVector(2),
            *(L.CategoryEncoding(5, mode) for mode in ("one_hot", "multi_hot", "count")),
        ],
    ),
    "idle in inference": (
        RGB,
        lambda: [
            L.Dropout(0.5),
            L.GaussianNoise(1),
            L.SpatialDropout2D(0.5),
            L.RandomFlip(),
            L.RandomRotation(0.1),
            L.RandomZoom(0.1),
            L.RandomCrop(4, 4),
            L.RandomContrast(0.1),
        ],
    ),
    "preprocessing": (
        RGB,
        lambda: [L.Discretization([20.0, 90.0]), L.AutoContrast(), L.Masking()],
    ),
}


@pytest.mark.parametrize("engine", ["evaluate", pytest.param("O3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", LAYERS)
def test_matches_tensorflow(family, engine):
    x, make = LAYERS[family]
    given = tf.keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = tf.keras.Model(given, [layer(given) for layer in make()])
    for seed, weight in enumerate(model.trainable_weights):
        weight.assign(normal(*weight.shape, seed=seed) / 2)
    graph = traced(lambda x: model(x, training=False), x, shapes=[(None, *x.shape[1:])])
    check(ENGINES[engine], graph, [x], [x[:1]])


class Centred(L.Layer):
    """Mixes the examples of a batch, so time cannot be merged into that."""

    def call(self, x):
        return x - tf.reduce_mean(x, 0)

    def compute_output_shape(self, shape):
        return shape


def nested(x):
    step = tf.keras.Input((3, 4))
    inner = tf.keras.Model(step, L.TimeDistributed(L.Dense(2, "tanh"))(step))
    return tf.keras.Sequential([L.TimeDistributed(inner), L.Softmax()])(x)


OVER_TIME = {
    "dense": lambda x: L.TimeDistributed(L.Dense(5))(x),
    "twice": lambda x: L.TimeDistributed(L.TimeDistributed(L.Dense(5)))(x),
    "nested models": nested,
    "mask": lambda x: L.TimeDistributed(L.GlobalAveragePooling1D())(L.Masking()(x)),
    "custom layer": lambda x: L.TimeDistributed(Centred())(x),
    "across the batch": lambda x: L.TimeDistributed(L.Softmax(0))(x),
    "across the batch, from the end": lambda x: L.TimeDistributed(L.Softmax(-3))(x),
    "custom activation": lambda x: L.TimeDistributed(L.Dense(2, lambda y: y - tf.reduce_mean(y)))(
        x
    ),
}


@pytest.mark.parametrize(
    ("name", "suffix"), [*((x, None) for x in OVER_TIME), ("twice", "keras"), ("dense", "h5")]
)
def test_time_distributed_over_a_dynamic_axis(name, suffix, tmp_path):
    given = tf.keras.Input((None, 3, 4))
    source = model = tf.keras.Model(given, OVER_TIME[name](given))
    if suffix:
        model.save(source := tmp_path / f"model.{suffix}")
    compiled = nnopt.compile(source)
    for batch, steps in [(2, 5), (3, 1)]:
        x = normal(batch, steps, 3, 4)
        x[0, :, 2] = 0
        np.testing.assert_allclose(compiled(x), model(x).numpy(), 1e-4, 1e-5, strict=True)
