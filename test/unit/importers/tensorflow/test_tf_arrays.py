"""TensorFlow's ops that shape, cut, index and sort tensors."""

import numpy as np
import pytest
from engines import every_engine
from ir_text import normal
from tensorflow_graph import built, feeds_of, tf
from tensorflow_tables import row, table_test

import nnopt

ops = tf.raw_ops
X = normal(3, 4, 5)
ANY_SIZE = {"shapes": [(None, None, 5)], "again": [[normal(4, 7, 5)]]}
TUPLES = np.int32([[2, 1], [0, 3], [2, 1]])
BOXES = np.abs(normal(30, 4))


def slices(x):
    return [
        x[-1, ::-1, 1:],
        x[..., None, ::2],
        x[None, 1, ..., -2],
        x[:, 9:],
        x[-9::-1],
        x[5:-9:-2, 1:-1],
        x[:, -2:0:-1, None],
        x[...],
        x[: tf.shape(x)[0] // 2, tf.shape(x)[1] - 3],
        x[2:1],
    ]


def slices_at(x, i):
    return [
        x[i],
        x[:, i:],
        x[:i],
        x[:, i::-1],
        x[:, :i:-2],
        tf.slice(x, [0, abs(i), 0], [-1, 1, abs(i)]),
    ]


def shape_arithmetic(x):
    batch, length, _ = tf.unstack(tf.shape(x))
    padded = tf.pad(x, [[0, 0], [0, -length % 3], [0, 0]])
    return [
        tf.reshape(padded, [batch, (length + 2) // 3, -1]),
        tf.fill([length, 2], 1.5),
        tf.range(length, 0, -2),
        tf.size(x),
        tf.shape_n([x, padded]),
        tf.broadcast_dynamic_shape([1, length], [batch, 1]),
        tf.ones_like(x),
        tf.tile(x, [1, batch, 2]),
        tf.broadcast_to(x[:, :1], tf.shape(x)),
        tf.eye(length),
        tf.tensordot(x, x, [[2], [2]]),
        tf.repeat(x, 2, 1),
    ]


def scatters(x, at, rows):
    kinds = [getattr(tf, f"tensor_scatter_nd_{kind}") for kind in ("add", "sub", "max", "min")]
    return [
        *(op(x, at, rows) for op in kinds),
        tf.tensor_scatter_nd_update(x, at[:2], rows[:2]),
        tf.scatter_nd(at, rows, [3, 4, 5]),
    ]


def diagonals(x):
    return [
        tf.linalg.band_part(x, 1, -1),
        tf.linalg.band_part(x, -1, 0),
        tf.linalg.diag(x, k=-1, padding_value=9),
        tf.linalg.diag(x[0], k=1, num_cols=8),
        tf.linalg.diag_part(x, k=2),
        tf.linalg.set_diag(x, x[:, 0, :3], k=-1),
        tf.linalg.tensor_diag(x[0]),
        tf.linalg.tensor_diag_part(x[0, :, :4]),
        tf.linalg.det(x[..., :4]),
    ]


def other_versions(x):
    row, image = x[0, 0], x[None]
    return [
        ops.Add(x=x, y=ops.Inv(x=x)),
        ops.Concat(concat_dim=1, values=[x, ops.ZerosLike(x=x)]),
        ops.Rank(input=x),
        ops.Reverse(tensor=x, dims=[True, False, True]),
        ops.BatchMatMul(x=x, y=x, adj_x=True),
        ops.BatchMatMulV3(x=tf.cast(x, tf.int8), y=tf.cast(x, tf.int8), Tout=tf.int32, adj_y=True),
        ops.BiasAddV1(value=x, bias=row),
        ops.BatchToSpace(
            input=ops.SpaceToBatch(input=image, paddings=[[1, 0], [0, 0]], block_size=2),
            crops=[[0, 1], [1, 0]],
            block_size=2,
        ),
        ops.MatrixDiag(diagonal=x),
        ops.MatrixDiagPart(input=x),
        ops.MatrixSetDiag(input=x, diagonal=x[..., 0]),
        ops.Unique(x=tf.round(row)),
        ops.UniqueV2(x=tf.sign(x[0, :, :1]), axis=[0]),
        ops.Bincount(arr=[1, 1, 7], size=3, weights=row[:3]),
        ops.Empty(shape=[2, 1], dtype=tf.int32, init=True),
        ops.NonMaxSuppression(boxes=x[0, :, :4], scores=row[:4], max_output_size=3),
    ]


def suppressions(boxes, scores):
    arguments = {"boxes": boxes, "scores": scores, "max_output_size": 25, "iou_threshold": 0.2}
    return [
        ops.NonMaxSuppressionV2(**arguments),
        tf.image.non_max_suppression(boxes, scores, 4, 0.1, 0.0),
        ops.NonMaxSuppressionV4(**arguments, score_threshold=0.0, pad_to_max_output_size=True),
        tf.image.non_max_suppression_with_scores(**arguments),
    ]


test_matches_tensorflow = table_test(
    {
        "strided slices": row(slices, X),
        "symbolic strided slices": row(slices, X, **ANY_SIZE),
        "bounds that are data": row(slices_at, X, np.int32(1), again=[[X, np.int32(-3)]]),
        "shape arithmetic": row(shape_arithmetic, X, **ANY_SIZE),
        "shapes that are data": row(
            lambda x, n: [
                tf.reshape(x, [n, -1]),
                tf.pad(x, [[n, 0], [0, 1], [0, 0]]),
                tf.split(x, [n, -1], 2),
                tf.one_hot([1, 2], n),
            ],
            X,
            np.int32(2),
            again=[[X, np.int32(3)]],
        ),
        "joining": row(
            lambda x: [
                tf.concat([x, -x, x[:, :0]], 1),
                tf.stack([x, x], -1),
                tf.unstack(x, axis=2),
                tf.split(x, [1, -1, 2], -1),
                tf.split(tf.concat([x, x], 0), 2),
                tf.squeeze(x[:, None], 1),
                tf.transpose(x),
            ],
            X,
            **ANY_SIZE,
        ),
        "empty": row(
            lambda x: [tf.reshape(x, [0, -1]), tf.reshape(x, [-1, 3]), tf.squeeze(x[None])],
            normal(0, 6),
        ),
        "ranges": row(
            lambda a: [
                tf.range(a, 2, 0.3),
                tf.range(0, 0.3, 0.1),
                tf.linspace(a, 1.0, 5),
                ops.LinSpace(start=a, stop=1.0, num=4),
                ops.LinSpace(start=a, stop=1.0, num=1),
            ],
            np.float32(-0.5),
        ),
        "padding": row(
            lambda x: (
                [
                    tf.pad(x, [[1, 0], [2, 1], [0, 3]], mode)
                    for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")
                ]
                + [tf.pad(x, [[1, 1]] * 3, constant_values=v) for v in (-2.0, x[0, 0, 0])]
            ),
            X,
            **ANY_SIZE,
        ),
        "reversing": row(
            lambda x: [
                tf.reverse(x, [0, -1]),
                tf.roll(x, [1, -7], [1, 2]),
                tf.reverse_sequence(x, [0, 1, 3, 2, 3], 0, 2),
            ],
            X,
            **ANY_SIZE,
        ),
        "gather": row(
            lambda x, at: [
                tf.gather(x, at, axis=1),
                ops.GatherV2(params=x, indices=at, axis=2, batch_dims=1),
                ops.GatherV2(params=x, indices=at, axis=1, batch_dims=-1),
                tf.gather_nd(x, at),
                ops.Gather(params=x, indices=[2, 0]),
                tf.one_hot(at - 1, 2, 5.0, -1.0, axis=0),
            ],
            X,
            TUPLES,
        ),
        "scatter": row(scatters, X, TUPLES, normal(3, 5)),
        "diagonals": row(diagonals, X),
        "sorting": row(
            lambda x: [
                tf.argmax(x, 1),
                tf.argmin(x, -1, tf.int32),
                tf.math.top_k(x, 3),
                tf.sort(x, 1),
                tf.argsort(x),
                tf.math.in_top_k([0, 4, 9, 2], x[0], 2),
            ],
            np.round(X),
        ),
        "selection": row(
            lambda x: [
                tf.where(x > 0),
                tf.boolean_mask(x, x[:, 0] > 0),
                tf.unique_with_counts(x[0]),
                tf.dynamic_partition(x, x % 2, 2),
                ops.ListDiff(x=x[0], y=x[1]),
                tf.math.invert_permutation([2, 0, 1]),
                tf.dynamic_stitch([[2], [0, 1]], [x[:1], x]),
            ],
            np.int32([[3, -1, 3, 0], [-2, 0, 5, 1]]),
        ),
        "searching": row(
            lambda x: [
                ops.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5]),
                tf.searchsorted(tf.sort(x), x),
                tf.searchsorted(tf.sort(x), x, "right"),
            ],
            np.round(X),
        ),
        "combined suppression": row(
            lambda boxes, scores: [
                tf.image.combined_non_max_suppression(boxes, scores, 2, 9, 0.1, 0.2),
                tf.image.combined_non_max_suppression(
                    boxes[:, :, :1], scores, 4, 20, 0.3, pad_per_class=True, clip_boxes=False
                ),
            ],
            BOXES.reshape(2, 5, 3, 4),
            normal(2, 5, 3),
        ),
        "miscellany": row(
            lambda x, at: [
                ops.SparseToDense(
                    sparse_indices=at[:2],
                    output_shape=[3, 4],
                    sparse_values=x[0, 0, :2],
                    default_value=7.0,
                    validate_indices=False,
                ),
                tf.unravel_index(at[0] * 5, [3, 4]),
                ops.TensorStridedSliceUpdate(
                    input=x,
                    begin=[1, 0],
                    end=[2, 0],
                    strides=[1, -2],
                    value=x[0, :2],
                    begin_mask=2,
                    end_mask=2,
                    shrink_axis_mask=1,
                ),
                tf.linalg.cross(x[..., :3], x[..., 2:]),
                ops.NthElement(input=x, n=1, reverse=True),
                tf.histogram_fixed_width(x, [-1.0, 1.0], 5),
            ],
            X,
            TUPLES,
        ),
        "other versions": row(other_versions, X),
        "suppression": row(suppressions, BOXES, normal(30)),
    }
)


@every_engine
@pytest.mark.parametrize("position", [-1, 3])
@pytest.mark.parametrize(
    "function",
    [
        tf.gather,
        lambda x, at: tf.gather_nd(x, at[None]),
        lambda x, at: tf.tensor_scatter_nd_add(x, at[None], x[:1]),
    ],
    ids=["gather", "gather_nd", "scatter"],
)
def test_an_index_must_lie_inside_the_axis(engine, function, position):
    arrays = X, np.int32([position])
    with pytest.raises(nnopt.Error, match="out of range"):
        engine(built(function, *arrays).module())(feeds_of(arrays))
