"""The graph of a Llama-like decoder: token ids and a KV cache in, the next token's logits out."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from nnopt.abi import State
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BY_NAME, F32, I64, Array
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    concat,
    constant,
    iota,
    named,
    size_value,
    where,
)
from nnopt.dialects.nn.state import declare_states
from nnopt.errors import Error, ModelError, UnsupportedError
from nnopt.importers.context import ImportContext
from nnopt.importers.gguf.rotary import Rotary, mirrored_order, rotate
from nnopt.importers.gguf.settings import Settings, Sizes
from nnopt.importers.gguf.weights import Matrix, Weights
from nnopt.sources.gguf_file import GgufFile, read_gguf

_CACHE_TYPE = BY_NAME["f16"]
_LENGTH, _PAST = index.symbol("length"), index.symbol("past")
_EMBEDDINGS, _OUTPUT = "token_embd.weight", "output.weight"


def import_gguf(path: Path) -> ModuleOp:
    model = read_gguf(path)
    try:
        with path.open("rb") as file:
            settings = Settings(model.metadata)
            return _Decoder(settings, Weights(model, file), _vocabulary(model)).module()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except Error as error:
        error.args = (f"{path}: {error}",)
        raise


def _vocabulary(model: GgufFile) -> int:
    if (table := model.tensors.get(_EMBEDDINGS)) is None:
        raise ModelError(f"the tensor '{_EMBEDDINGS}' is missing")
    tokens = model.metadata.get("tokenizer.ggml.tokens")
    return len(tokens) if isinstance(tokens, list) and tokens else table.shape[0]


class _Decoder:
    """Builds the graph. A hidden state has a row for each new token, and no batch axis."""

    def __init__(self, settings: Settings, weights: Weights, vocabulary: int) -> None:
        self._architecture, self._weights = settings.architecture, weights
        self._sizes = sizes = Sizes.of(settings)
        self._vocabulary = settings.count("vocab_size", vocabulary)
        self._epsilon = settings.real("attention.layer_norm_rms_epsilon")
        # A damaged size must not get as far as an allocation.
        weights.check("blk.0.attn_q.weight", (sizes.heads * sizes.key_size, sizes.width))
        self._rotary = Rotary.of(settings, weights, sizes.key_size)
        settings.refuse_unread()
        self._context = ImportContext()
        self._node_names: dict[SSAValue, str] = {}
        self._turns_made: dict[tuple[Index, float], Tensor] = {}
        self._presents: dict[State, Tensor] = {}

    def module(self) -> ModuleOp:
        with self._context.building():
            logits = self._logits(self._context.add_input("input_ids", I64, (1, _LENGTH)))
        for name in self._weights.unread:
            raise UnsupportedError(f"nnopt has no use for the tensor '{name}' in this architecture")
        outputs = {"logits": logits} | {x.output: value for x, value in self._presents.items()}
        makers = {name: self._node_names[x.value] for name, x in outputs.items()}
        module = self._context.module(outputs, makers)
        declare_states(module, self._presents)
        return module

    def _node(self, name: str, op: str, convert: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Build one step under a name, which reports show as they do an ONNX model's nodes."""
        log, names = self._context.log, self._node_names
        log.declare(name, op, [names[x.value] for x in inputs if x.value in names], [name])
        with named(name):
            result = convert(*inputs)
        log.converted(name, inputs, [result])
        names[result.value] = name
        return result

    def _logits(self, ids: Tensor) -> Tensor:
        shape = self._vocabulary, self._sizes.width
        table = self._weights.matrix(_EMBEDDINGS, *shape)
        x = self._node("token_embd", "Embedding", lambda x: table.rows(x.squeeze([0])), ids)
        for layer in range(self._sizes.layers):
            x = self._layer(layer, x)
        if _OUTPUT in self._weights:  # Otherwise the embeddings are tied.
            table = self._weights.matrix(_OUTPUT, *shape)
        logits = self._project("output", table, self._norm("output_norm", x), self._vocabulary)
        return self._node("logits", "Reshape", lambda x: x.unsqueeze([0]), logits)

    def _layer(self, number: int, x: Tensor) -> Tensor:
        block, sizes = f"blk.{number}", self._sizes
        normed = self._norm(f"{block}.attn_norm", x)
        keys = self._heads(number, "k", normed, sizes.kv_heads)
        values = self._linear(f"{block}.attn_v", normed, sizes.kv_heads * sizes.value_size)
        keys = self._append(number, "key", keys, sizes.key_size)
        values = self._append(number, "value", values, sizes.value_size)
        if number == sizes.layers - 1:  # From here on, only the last position reaches an output.
            x = self._node(f"{block}.last_input", "Slice", _last_row, x)
            normed = self._node(f"{block}.last_norm", "Slice", _last_row, normed)
        queries = self._heads(number, "q", normed, sizes.heads)
        mixed = self._node(f"{block}.attn", "Attention", _causal_attention, queries, keys, values)
        update = self._linear(f"{block}.attn_output", mixed, sizes.width)
        x = self._node(f"{block}.attn_residual", "Add", Tensor.__add__, x, update)

        normed = self._norm(f"{block}.ffn_norm", x)
        gate = self._linear(f"{block}.ffn_gate", normed, sizes.feed_forward)
        up = self._linear(f"{block}.ffn_up", normed, sizes.feed_forward)
        hidden = self._node(f"{block}.ffn_swiglu", "SwiGLU", _swiglu, gate, up)
        update = self._linear(f"{block}.ffn_down", hidden, sizes.width)
        return self._node(f"{block}.ffn_residual", "Add", Tensor.__add__, x, update)

    def _heads(self, number: int, role: str, x: Tensor, heads: int) -> Tensor:
        """Give the queries or keys as [position, head, feature], with their rotary embedding."""
        name, size, kind = f"blk.{number}.attn_{role}", self._sizes.key_size, self._architecture
        order = mirrored_order(heads, size, kind.interleaves_pairs)
        x = self._linear(name, x, heads * size, order)
        x = self._node(
            f"{name}_heads", "Reshape", lambda x: x.reshape([x.shape[0], heads, size]), x
        )
        if kind.normalizes_heads:
            x = self._norm(f"{name}_norm", x, order[:size])
        if kind.unrotated_every and (number + 1) % kind.unrotated_every == 0:
            return x
        turns = self._turns(x.shape[0], self._rotary.temperature if role == "q" else 0)
        return self._node(f"{name}_rope", "RotaryEmbedding", rotate, x, turns)

    def _append(self, number: int, role: str, new: Tensor, size: int) -> Tensor:
        """Add the new positions' keys or values to a layer's cache, and give all of it."""
        state = State(f"past_key_values.{number}.{role}", f"present.{number}.{role}")
        heads = self._sizes.kv_heads
        past = self._context.add_input(state.input, _CACHE_TYPE, (1, heads, _PAST, size))

        def append(new: Tensor) -> Tensor:
            rows = new.reshape([1, _LENGTH, heads, size]).move_axis(1, 2)
            return concat([past, rows.cast(_CACHE_TYPE)], axis=2)

        self._presents[state] = self._node(f"blk.{number}.{role}_cache", "Concat", append, new)
        return self._presents[state]

    def _turns(self, count: Index, temperature: float) -> Tensor:
        """Give the rotary embedding of the last `count` positions. All layers share it."""
        if (key := (count, temperature)) not in self._turns_made:
            name = "rope" + "_queries" * bool(temperature) + "_last" * (count == 1)

            def turns() -> Tensor:
                return self._rotary.turns(_positions(count, _PAST + _LENGTH), temperature)

            self._turns_made[key] = self._node(name, "RotaryTable", turns)
        return self._turns_made[key]

    def _norm(self, name: str, x: Tensor, order: Array | None = None) -> Tensor:
        scale = self._vector(f"{name}.weight", index.static_size(x.shape[-1]), order)
        return self._node(
            name, "RMSNorm", lambda x: build(nn.RmsNormOp, x, epsilon=self._epsilon) * scale, x
        )

    def _linear(self, name: str, x: Tensor, features: int, order: Array | None = None) -> Tensor:
        shape = features, index.static_size(x.shape[-1])
        matrix = self._weights.matrix(f"{name}.weight", *shape, order)
        return self._project(name, matrix, x, features, order)

    def _project(
        self, name: str, matrix: Matrix, x: Tensor, features: int, order: Array | None = None
    ) -> Tensor:
        if f"{name}.bias" not in self._weights:
            return self._node(name, "Linear", matrix.apply, x)
        bias = self._vector(f"{name}.bias", features, order)
        return self._node(name, "Linear", lambda x: matrix.apply(x) + bias, x)

    def _vector(self, name: str, length: int, order: Array | None = None) -> Tensor:
        values = self._weights.floats(name, length)
        return constant(values if order is None else values[order], name=name)


def _last_row(x: Tensor) -> Tensor:
    return x.narrow(0, x.shape[0] - 1, 1)


def _positions(count: Index, total: Index) -> Tensor:
    """Number the last `count` of `total` tokens."""
    return iota(count) + size_value(total - count)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate * build(nn.SigmoidOp, gate) * up


def _causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries belong to the last positions of the cache, and each sees the keys up to its own.

    Keys and values broadcast over the heads of their group, which thus share one product.
    """
    (count, heads, size), (_, kv_heads, total, _) = queries.shape, keys.shape
    queries = queries.reshape([count, kv_heads, heads // kv_heads, size]).move_axis(0, 2)
    keys, values = (x.cast(F32).move_axis(0, 1) for x in (keys, values))
    scores = (queries @ keys.move_axis(-1, -2)) * index.static_size(size) ** -0.5
    if count != 1:
        scores = where(iota(total) <= _positions(count, total).along(0, 2), scores, -math.inf)
    mixed = build(nn.SoftmaxOp, scores, axis=3) @ values
    return mixed.move_axis(2, 0).reshape([count, heads * values.shape[-1]])
