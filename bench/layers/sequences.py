"""Recurrent layers and Fourier transforms."""

from typing import Any

import numpy as np

from bench.layers.cases import add, single
from bench.layers.graph import Graph


def recurrent(
    g: Graph,
    op: str,
    batch: int,
    steps: int,
    width: int,
    direction: str = "forward",
    **attributes: Any,
) -> str:
    gates = {"LSTM": 4, "GRU": 3}[op] * width
    sides = 2 if direction == "bidirectional" else 1
    weights = [np.stack([g.weight(gates, width)] * sides) for _ in range(2)]
    x = g.input(f"length={steps}", f"batch={batch}", width)
    bias = g.weight(sides, 2 * gates)
    return g.node(op, x, *weights, bias, hidden_size=width, direction=direction, **attributes)


add("lstm_batch1", recurrent, "LSTM", 1, 100, 256)
add("lstm_batch16", recurrent, "LSTM", 16, 50, 256)
add("lstm_bidirectional", recurrent, "LSTM", 1, 200, 64, "bidirectional")
add("gru_batch1", recurrent, "GRU", 1, 100, 256, linear_before_reset=1)
add("gru_batch16", recurrent, "GRU", 16, 50, 256, linear_before_reset=1)


def stft(g: Graph, frame: int) -> str:
    return g.STFT(g.input("batch=1", "length=16000", 1), 160, g.floats(np.hanning(frame)), frame)


add("stft_512", stft, 512)
add("stft_400", stft, 400, tolerance=1e-3)
add("dft_1024", single, "DFT", ["batch=64", 1024, 2])
