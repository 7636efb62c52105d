"""A matrix product is right for any number of rows, in each of its versions."""

from operator import matmul

import pytest
from ir_text import assert_close, normal, tensor, traced

import nnopt
from nnopt.dialects.nn.builder import constant


def test_any_number_of_queries():
    def scores(q, k):
        return q @ k.transpose([0, 2, 1])

    model = nnopt.compile(traced(scores, tensor(2, "m", 21), tensor(2, "n", 21)), threads=2)
    for queries, keys in (1, 1), (1, 700), (3, 37), (4, 37), (7, 5), (67, 50), (0, 3):
        q, k = normal(2, queries, 21), normal(2, keys, 21)
        assert_close(model(q, k), q.astype(float) @ k.transpose(0, 2, 1))


@pytest.mark.parametrize("threads", [1, 2])
def test_any_number_of_rows_times_weights(threads):
    weights, bias = normal(64, 70), normal(70)

    def dense(x, residual):
        return x @ constant(weights) + constant(bias) + residual

    types = tensor("b", "m", 64), tensor("b", "m", 70)
    model = nnopt.compile(traced(dense, *types), threads=threads)
    for rows in (1, 1), (2, 1), (1, 3), (2, 2), (5, 1), (2, 3), (1, 7), (9, 11), (0, 3):
        x, residual = normal(*rows, 64), normal(*rows, 70)
        assert_close(model(x, residual), x.astype(float) @ weights + bias + residual)


@pytest.mark.parametrize("rows", [1, "m"])
@pytest.mark.parametrize("depth", [301, 4500])
def test_rows_times_a_wide_input(rows, depth):
    model = nnopt.compile(traced(matmul, tensor(rows, depth), tensor(depth, "n")), threads=2)
    for count in (1, 2, 31) if rows == "m" else (1,):
        for columns in 0, 5, 64, 1100:
            a, b = normal(count, depth) / 16, normal(depth, columns)
            assert_close(model(a, b), a.astype(float) @ b)
