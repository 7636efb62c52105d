"""Matrix products, from a row times a matrix to 4-bit weights."""

import numpy as np

from bench.layers.cases import add, case
from bench.layers.graph import Dims, Graph, image, tokens


def product(g: Graph, left: Dims, right: Dims) -> str:
    return g.MatMul(g.input(*left), g.input(*right))


def dense(g: Graph, rows: int, depth: int, columns: int) -> str:
    return g.MatMul(g.input(f"rows={rows}", depth), g.weight(depth, columns))


def einsum(g: Graph, equation: str, *shapes: Dims) -> str:
    return g.Einsum(*[g.input(*shape) for shape in shapes], equation=equation)


add("matmul_inputs_512", product, ["rows=512", 512], [512, "columns=512"])
add("matmul_inputs_1024", product, ["rows=512", 1024], [1024, "columns=1024"])
add("matmul_inputs_row", product, [1, 2048], [2048, "columns=2048"])
add("matmul_inputs_column", product, ["rows=2048", 2048], [2048, 1])
add("matmul_inputs_deep", product, [32, "depth=32768"], ["depth=32768", 32])
add("matmul_batched_4x4", product, ["batch=16384", 4, 4], ["batch=16384", 4, 4])
add("matmul_batched_49", product, ["batch=192", 49, 32], ["batch=192", 32, 49])
add("dense_square", dense, 256, 768, 768)
add("dense_1_row", dense, 1, 2048, 2048)
add("dense_4_rows", dense, 4, 2048, 2048)
add("dense_1_column", dense, 8192, 256, 1)
add("dense_3_by_3", dense, 200000, 3, 3)
add("dense_float16", dense, 128, 768, 768, dtype=np.float16, tolerance=5e-3)
add("dense_float16_1_row", dense, 1, 2048, 2048, dtype=np.float16, tolerance=5e-3)
add("dense_float64", dense, 128, 768, 768, dtype=np.float64)
HEADS: Dims = ["batch=1", "length=256", 8, 64]
add("einsum_scores", einsum, "bqhd,bkhd->bhqk", HEADS, HEADS)
add("einsum_masks", einsum, "bqc,bchw->bqhw", ["batch=1", 100, 128], image(128, 96))
add(
    "einsum_bilinear", einsum, "bi,oij,bj->bo", ["batch=64", 128], [32, 128, 128], ["batch=64", 128]
)
add("einsum_row_dots", einsum, "nd,nd->n", ["rows=4096", 256], ["rows=4096", 256])


@case
def similarity_search(g: Graph) -> str:
    return g.Gemm(g.input("queries=8", 384), g.input("documents=10000", 384), transB=1)


def four_bits(g: Graph, rows: int, level: int, size: int = 2048, block: int = 32) -> str:
    codes = g.rng.integers(0, 256, (size, size // block, block // 2), np.uint8)
    scales = g.floats(g.rng.uniform(0.005, 0.01, size * size // block))
    layout = {"K": size, "N": size, "bits": 4, "block_size": block, "accuracy_level": level}
    return g.MatMulNBits(
        g.input(*tokens(rows, size)), codes, scales, domain="com.microsoft", **layout
    )


for rows in (1, 128):
    add(f"nbits_rows{rows}_level0", four_bits, rows, 0)
    add(f"nbits_rows{rows}_level4", four_bits, rows, 4, tolerance=2e-2)
