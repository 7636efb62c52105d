"""Small seeded decoders as GGUF files, and their logits in NumPy from `gguf`'s own decoders."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format

_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
"""The package cannot make K-quants. Any bytes are valid, if the floats at these offsets are."""


def encode(values: np.ndarray, format: str, rng: np.random.Generator) -> np.ndarray:
    """Give stored values. In a K-quant they are unrelated to `values`, but about as large."""
    if format not in _SCALES_AT:
        return gguf.quantize(values, Format[format])
    elements, size = gguf.GGML_QUANT_SIZES[Format[format]]
    blocks = rng.integers(0, 256, (values.size // elements, size), np.uint8)
    floats = [blocks[:, offset : offset + 2].view(np.float16) for offset in _SCALES_AT[format]]
    mean_value = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}.get(format, 0)
    for target, scale in zip(floats, (1, mean_value), strict=False):
        target[:] = scale * rng.uniform(0.5, 1.5, target.shape)
    factor = values.std() / gguf.dequantize(blocks, Format[format]).std()
    for target in floats:
        target *= factor
    return blocks.reshape(len(values), -1)


@dataclass
class Decoder:
    """After it is made, a test may change `metadata` and `tensors` before writing them."""

    architecture: str = "llama"
    format: str = "F32"
    layers: int = 2
    width: int = 64
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    feed_forward: int = 96
    vocabulary: int = 50
    tied: bool = True
    biased: tuple[str, ...] = ()
    settings: dict = field(default_factory=dict)
    """These keys lack the architecture's prefix."""
    formats: dict = field(default_factory=dict)
    """The matrices whose names hold these words have other formats."""

    def __post_init__(self):
        self._rng, self.tensors = np.random.default_rng(0), {}
        settings = {
            "block_count": self.layers,
            "context_length": 256,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "vocab_size": self.vocabulary,
        } | self.settings
        self.metadata = {f"{self.architecture}.{key}": value for key, value in settings.items()}
        self.metadata["tokenizer.ggml.model"] = "none"
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        self._matrix("token_embd", self.vocabulary, self.width, deviation=0.3)
        for block in (f"blk.{n}" for n in range(self.layers)):
            for name, rows, columns in (
                ("attn_q", queries, self.width),
                ("attn_k", keys, self.width),
                ("attn_v", keys, self.width),
                ("attn_output", self.width, queries),
                ("ffn_gate", self.feed_forward, self.width),
                ("ffn_up", self.feed_forward, self.width),
                ("ffn_down", self.width, self.feed_forward),
            ):
                self._matrix(f"{block}.{name}", rows, columns, columns**-0.5)
                if name in self.biased:
                    self.vector(f"{block}.{name}.bias", self._rng.normal(0, 0.5, rows))
            self._norm(f"{block}.attn_norm", self.width)
            self._norm(f"{block}.ffn_norm", self.width)
            for name in ("attn_q_norm", "attn_k_norm") * (self.architecture == "qwen3"):
                self._norm(f"{block}.{name}", self.head_size)
        self._norm("output_norm", self.width)
        if not self.tied:
            self._matrix("output", self.vocabulary, self.width, deviation=0.3)

    def vector(self, name, values):
        self.tensors[name] = np.asarray(values, np.float32), "F32"

    def _norm(self, name, length):
        self.vector(f"{name}.weight", self._rng.uniform(0.5, 1.5, length))

    def _matrix(self, name, rows, columns, deviation):
        format = next((x for word, x in self.formats.items() if word in name), self.format)
        values = self._rng.normal(0, deviation, (rows, columns)).astype(np.float32)
        self.tensors[f"{name}.weight"] = encode(values, format, self._rng), format

    def write(self, path: Path, **options) -> Path:
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in self.metadata.items():
            adders[type(value)](key, value)
        for name, (stored, format) in self.tensors.items():
            writer.add_tensor(name, stored, raw_dtype=Format[format])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def values(self, name: str) -> np.ndarray:
        stored, format = self.tensors[name]
        return gguf.dequantize(stored, Format[format]).astype(np.float64)

    def logits(self, ids) -> np.ndarray:
        """Give every position's logits, in float64 but for what llama.cpp rounds too."""
        x = self.values("token_embd.weight")[ids]
        for n, block in enumerate(f"blk.{n}" for n in range(self.layers)):
            normed = self._normed(f"{block}.attn_norm", x)
            q, k, v = (
                self._linear(f"{block}.attn_{role}", normed).reshape(len(ids), -1, self.head_size)
                for role in "qkv"
            )
            if self.architecture == "qwen3":
                q, k = (self._normed(f"{block}.attn_{r}_norm", y) for r, y in (("q", q), ("k", k)))
            if self.architecture != "smollm3" or n % 4 != 3:
                q, k = self._rotated(q), self._rotated(k)
            k, v = (y.astype(np.float16).repeat(self.heads // self.kv_heads, 1) for y in (k, v))
            weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / self.head_size**0.5))
            mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
            x = x + self._linear(f"{block}.attn_output", mixed.reshape(len(ids), -1))
            normed = self._normed(f"{block}.ffn_norm", x)
            gate, up = (self._linear(f"{block}.ffn_{role}", normed) for role in ("gate", "up"))
            x = x + self._linear(f"{block}.ffn_down", gate / (1 + np.exp(-gate)) * up)
        return self._linear("token_embd" if self.tied else "output", self._normed("output_norm", x))

    def _normed(self, name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.values(f"{name}.weight")

    def _linear(self, name, x):
        if (format := self.tensors[f"{name}.weight"][1]).startswith("Q"):
            blocks = x.reshape(-1, 16 if format in ("Q2_K", "Q3_K", "Q6_K") else 32)
            steps = np.abs(blocks).max(-1, keepdims=True, initial=1e-30) / 127
            x = (np.round(blocks / steps) * steps).reshape(x.shape)
        bias = self.values(f"{name}.bias") if f"{name}.bias" in self.tensors else 0
        return x @ self.values(f"{name}.weight").T + bias

    def _rotated(self, x):
        """Treat each pair as a complex number. Scalings are left to the tests against peers."""
        half = self.head_size // 2
        base = self.settings.get("rope.freq_base", 10000.0)
        angles = np.arange(len(x))[:, None, None] * base ** -(np.arange(half) / half)
        if "rope_freqs.weight" in self.tensors:
            angles /= self.values("rope_freqs.weight")
        angles /= self.settings.get("rope.scaling.factor", 1)
        if self.architecture.startswith("qwen"):
            turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
            return np.concatenate([turned.real, turned.imag], -1)
        return (x.view(np.complex128) * np.exp(1j * angles)).view(np.float64)
