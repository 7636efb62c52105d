"""A product with transposed keys is right in both of its versions."""

from ir_text import assert_close, normal, tensor, traced

import nnopt


def test_any_number_of_queries():
    def scores(q, k):
        return q @ k.transpose([0, 2, 1])

    model = nnopt.compile(traced(scores, tensor(2, "m", 21), tensor(2, "n", 21)), threads=2)
    for queries, keys in (1, 1), (1, 700), (3, 37), (4, 37), (7, 5), (67, 50), (0, 3):
        q, k = normal(2, queries, 21), normal(2, keys, 21)
        assert_close(model(q, k), q.astype(float) @ k.transpose(0, 2, 1))
