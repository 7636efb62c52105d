"""TensorFlow's convolutions, pools, normalisations, products and image ops."""

import itertools

import numpy as np
import pytest
from engines import ENGINES, every_engine
from ir_text import assert_close, normal, op_names, optimized
from oracles import assert_same
from tensorflow_graph import built, feeds_of, tf
from tensorflow_tables import row, table_test

import nnopt

ops = tf.raw_ops
X, VOLUME, W = normal(2, 7, 8, 4), normal(2, 4, 5, 6, 2), normal(3, 2, 4, 6)
ANY_SIZE = {"shapes": [(None, None, None, 4)], "again": [[normal(1, 10, 9, 4)]]}
PADDINGS = ("SAME", "VALID")
EXPLICIT = [[0, 0], [2, 0], [1, 1], [0, 0]]
SCALE, OFFSET, MEAN, VARIANCE = normal(4), normal(4, seed=1), normal(4, seed=2), normal(4) ** 2
EMPTY = np.zeros(0, np.float32)


def convolutions(x):
    plain = [tf.nn.conv2d(x, W, [2, 3], padding) for padding in (*PADDINGS, EXPLICIT)]
    depthwise = tf.nn.depthwise_conv2d(x, W[..., :2], [1, 2, 2, 1], "SAME")
    return [
        *plain,
        depthwise,
        tf.nn.conv2d(x, W, 1, "SAME", dilations=[2, 3]),
        tf.nn.conv2d(x, W[:, :, :2], 1, "SAME"),
        tf.nn.conv1d(x[:, 0], W[0], 2, "SAME"),
    ]


def dilated(x):
    planes = [tf.nn.atrous_conv2d(x, W, 2, padding) for padding in PADDINGS]
    depthwise = tf.nn.depthwise_conv2d(x, W, [1] * 4, "SAME", dilations=[3, 2])
    return [
        *planes,
        depthwise,
        tf.compat.v1.nn.convolution(x[:, 0], W[0], "SAME", dilation_rate=[3]),
    ]


def transposed(x):
    batch, height, width, _ = tf.unstack(tf.shape(x))
    w = normal(3, 2, 5, 4)
    return [
        tf.nn.conv2d_transpose(x, w, [batch, 2 * height, 2 * width - 1, 5], 2),
        tf.nn.conv2d_transpose(x, w, [batch, 2 * height + 2, 3 * width + 1, 5], [2, 3], "VALID"),
        tf.nn.conv2d_transpose(x, w, [batch, height, width, 5], 1, dilations=2),
        tf.nn.depthwise_conv2d_backprop_input(
            [batch, height, width, 2], w[:, :, :2, :2], x, [1] * 4, "SAME"
        ),
    ]


def volumes(x):
    w = normal(2, 3, 2, 2, 2)
    return [
        tf.nn.conv3d(x, w, [1, 1, 2, 2, 1], "SAME"),
        tf.nn.conv3d_transpose(x, w, [2, 8, 10, 12, 2], 2),
        tf.nn.max_pool3d(x, 2, 2, "SAME"),
        tf.nn.avg_pool3d(x, 3, 2, "SAME"),
        tf.extract_volume_patches(x, [1, 2, 2, 3, 1], [1, 1, 2, 2, 1], "SAME"),
        ops.Conv(input=x, filter=w[0], strides=[1, 2, 1, 1], padding="SAME", batch_dims=2),
    ]


def pools(x):
    ksize, strides = [1, 3, 2, 1], [1, 2, 3, 1]
    plain = [
        pool(x, ksize, strides, padding)
        for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)
        for padding in PADDINGS
    ]
    return [
        *plain,
        tf.nn.max_pool2d(x, 3, 2, EXPLICIT),
        ops.MaxPoolV2(input=x, ksize=ksize, strides=strides, padding="SAME"),
        tf.nn.max_pool_with_argmax(x, ksize, strides, "SAME", include_batch_in_index=True),
        tf.image.extract_patches(x, ksize, strides, [1, 2, 1, 1], "SAME"),
        tf.nn.dilation2d(x, W[..., 0], strides, "SAME", "NHWC", [1] * 4),
        tf.nn.pool(x, [2, 2], "MAX", dilations=[2, 2]),
    ]


def blocks(x):
    batched = tf.space_to_batch(x, [2, 3], [[1, 0], [2, 2]])
    return [
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x[:, 1:], 2),
        batched,
        tf.batch_to_space(batched, [3, 2], [[0, 1], [2, 0]]),
        tf.batch_to_space(tf.nn.conv2d(batched, W, 1, "SAME"), [2, 3], [[0, 0]] * 2),
    ]


def batch_norm(x, mean=MEAN, variance=VARIANCE, op=ops.FusedBatchNormV3, **attributes):
    return op(
        x=x, scale=SCALE, offset=OFFSET, mean=mean, variance=variance, epsilon=0.01, **attributes
    )


def batch_norms(x, mean):
    versions = (ops.FusedBatchNorm, ops.FusedBatchNormV2, ops.FusedBatchNormV3)
    training = [batch_norm(x, EMPTY, EMPTY, op)[:5] for op in versions]
    return [
        training,
        batch_norm(x, mean, exponential_avg_factor=0.25)[:5],
        batch_norm(x, mean, is_training=False)[:5],
    ]


def resizes(x):
    conventions = ({}, {"align_corners": True}, {"half_pixel_centers": True})
    kinds = (ops.ResizeNearestNeighbor, ops.ResizeBilinear, ops.ResizeBicubic)
    sizes = ([11, 5], [1, 15])
    results = [
        op(images=x, size=size, **how)
        for op, size, how in itertools.product(kinds, sizes, conventions)
    ]
    return results + [ops.ResizeArea(images=x, size=[3, 11], **how) for how in conventions[:2]]


def filtered(x):
    methods = ("bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic")
    shifted = ops.ScaleAndTranslate(
        images=x,
        size=[6, 9],
        scale=[0.7, 1.3],
        translation=[1.5, -2.0],
        kernel_type="box",
        antialias=False,
    )
    return [shifted, *(tf.image.resize(x, [3, 13], method, antialias=True) for method in methods)]


def crops(x, boxes):
    return [
        tf.image.crop_and_resize(x, boxes, [1, 0, 1], size, method, -3.0)
        for size, method in (([4, 5], "bilinear"), ([1, 3], "nearest"))
    ]


def warps(x):
    transforms = [
        [0.93, -0.41, 1.37, 0.33, 1.11, -2.23, 0.01, 0],
        [3.13, 0, -9.21, 0, 2.71, -8.37, 0, 0],
    ]
    modes = itertools.product(("NEAREST", "BILINEAR"), ("CONSTANT", "NEAREST", "REFLECT", "WRAP"))
    return [
        ops.ImageProjectiveTransformV3(
            images=x,
            transforms=transforms,
            output_shape=[9, 8],
            fill_value=2.0,
            interpolation=how,
            fill_mode=mode,
        )
        for how, mode in modes
    ]


test_matches_tensorflow = table_test(
    {
        "convolutions": row(convolutions, X, **ANY_SIZE),
        "dilated": row(dilated, X),
        "symbolic dilated": row(dilated, X, **ANY_SIZE),
        "transposed": row(transposed, X),
        "symbolic transposed": row(transposed, X, **ANY_SIZE),
        "volumes": row(volumes, VOLUME),
        "pools": row(pools, X - 3, **ANY_SIZE),
        "blocks": row(blocks, X),
        "batch norm": row(batch_norms, X * 2 + 3, MEAN, shapes=[(None, 7, 8, 4), (4,)]),
        "local response": row(lambda x: [tf.nn.lrn(x), tf.nn.lrn(x, 1, 2.0, 0.3, 0.6)], X),
        "products": row(
            lambda x: [
                tf.matmul(x[0, 0], x[0, 1], True),
                tf.matmul(x, x[0], adjoint_b=True),
                tf.einsum("abcd,ebcf->afde", x, x),
                tf.nn.bias_add(x, SCALE),
            ],
            X,
            **ANY_SIZE,
        ),
        "losses": row(
            lambda x: [
                tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-x), x),
                ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=[0, 3, 1]),
            ],
            normal(3, 4),
        ),
        "resize": row(resizes, X),
        "symbolic resize": row(
            lambda x: [
                tf.image.resize(x, 2 * tf.shape(x)[1:3], method)
                for method in ("nearest", "bilinear", "area")
            ],
            X,
            **ANY_SIZE,
        ),
        "resize of bytes": row(
            lambda x: [tf.image.resize(x, [5, 9], method) for method in ("nearest", "bilinear")],
            (abs(X) * 50).astype(np.uint8),
        ),
        "filters": row(filtered, X),
        "crops": row(
            crops,
            X,
            np.float32([[0.1, 0.2, 0.8, 0.7], [0.9, 0.95, 0.15, 0], [-0.3, 0.4, 1.2, 1.3]]),
        ),
        "colours": row(
            lambda x: [
                tf.image.rgb_to_hsv(x),
                tf.image.hsv_to_rgb(x),
                tf.image.adjust_hue(x, -0.3),
                tf.image.adjust_saturation(x, 1.7),
                tf.image.adjust_contrast(x, 0.4),
            ],
            np.minimum(abs(X[..., :3]), 1),
        ),
        "warps": row(warps, X),
    }
)


@every_engine
def test_channels_first_matches_channels_last(engine):
    """TensorFlow's own CPU kernels need not take NCHW."""

    def layers(x, data_format):
        how = {"data_format": data_format}
        shape = [2, 14, 16, 3] if data_format == "NHWC" else [2, 3, 14, 16]
        return [
            tf.nn.conv2d(x, W, [2, 1], "SAME", **how),
            tf.nn.depthwise_conv2d(x, W, [1] * 4, "VALID", dilations=[2, 2], **how),
            tf.nn.conv2d_transpose(x, normal(3, 3, 3, 4), shape, 2, **how),
            tf.nn.max_pool2d(x, [3, 2], 2, "SAME", **how),
            tf.nn.avg_pool2d(x, 3, [1, 2], "SAME", **how),
            tf.nn.bias_add(x, SCALE, **how),
            tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2, **how), 2, **how),
            tf.nn.depth_to_space(x, 2, **how),
            batch_norm(x, **how).y,
        ]

    def turned(x):
        return [
            tf.transpose(y, [0, 2, 3, 1]) for y in layers(tf.transpose(x, [0, 3, 1, 2]), "NCHW")
        ]

    expected = built(lambda x: layers(x, "NHWC"), X).expected({"x0": X})
    assert_same(engine(built(turned, X).module())({"x0": X}), expected)


@pytest.mark.parametrize("shape", [X.shape, (None, None, None, 4)])
def test_a_convolution_between_the_batch_ops_becomes_a_dilated_one(shape):
    module = optimized(built(dilated, X, shapes=[shape]).module(), "fold,canonicalize")
    assert op_names(module).count("conv") == 4
    assert "transpose" not in op_names(module)


@every_engine
def test_empty_statistics_in_inference_mode_come_from_the_batch(engine):
    graph = built(lambda x: batch_norm(x, EMPTY, EMPTY, name="norm").y, X)
    (node,) = (node for node in graph.definition.node if node.name == "norm")
    node.attr["is_training"].b = False  # TensorFlow would not build this.
    with pytest.warns(UserWarning, match="node 'norm'.*computed from the batch"):
        module = graph.module()
    training = built(lambda x: batch_norm(x).y, X)
    assert_same(engine(module)({"x0": X}), training.expected({"x0": X}))


def test_training_mode_is_accurate_with_a_large_mean():
    x = X + np.float32(10_000)
    wide = x.astype(np.float64).reshape(-1, 4)
    results = ENGINES["O3"](built(lambda x: batch_norm(x)[:3], x).module())(feeds_of([x]))
    assert_close(results["y0"], (x - wide.mean(0)) / np.sqrt(wide.var(0) + 0.01) * SCALE + OFFSET)
    assert_close(results["y2"], wide.var(0, ddof=1))


def test_an_average_over_a_window_that_is_larger_than_the_image_gives_nothing():
    graph = built(lambda x: tf.nn.avg_pool2d(x, 4, 2, "VALID"), X, shapes=ANY_SIZE["shapes"])
    model = nnopt.compile(graph.definition, 1)
    for x in (X, normal(1, 3, 9, 4), normal(2, 6, 1, 4)):
        assert_same({"y0": model(x)}, graph.expected(feeds_of([x])))
