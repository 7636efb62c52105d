"""A list of calls to `tf.raw_ops`, which gives the reference if run eagerly, or else a graph."""

import os
from dataclasses import dataclass

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0", CUDA_VISIBLE_DEVICES="-1")

import numpy as np
import tensorflow as tf

# Kernels then run on the caller's thread, which is the only one that a forked worker has.
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)


@dataclass(frozen=True)
class Name:
    text: str


@dataclass(frozen=True)
class Call:
    result: str
    op: str
    arguments: dict
    output: int = 0
    is_exact: bool = False


@dataclass(frozen=True)
class Block:
    """A branch, or the body of a loop or a function. It may read the names around it."""

    parameters: tuple[str, ...]
    calls: tuple[Call, ...]
    result: str


def run(calls, values, rounding=None):
    values = dict(values)
    for call in calls:
        values[call.result] = run_call(call, values, rounding)
    return values


def run_call(call, values, rounding=None):
    def perturbed(x, hook):
        if rounding is None or call.is_exact or not x.dtype.is_floating:
            return x
        return tf.constant(np.asarray(getattr(rounding, hook)(x.numpy()), x.numpy().dtype))

    def resolve(argument):
        if isinstance(argument, Name):
            return perturbed(tf.convert_to_tensor(values[argument.text]), "relative")
        if isinstance(argument, Block):
            return lambda *args: _run_block(argument, values, args, rounding)
        return list(map(resolve, argument)) if isinstance(argument, list) else argument

    function = _COMPOUND.get(call.op) or getattr(tf.raw_ops, call.op)
    results = function(**{name: resolve(x) for name, x in call.arguments.items()})
    return perturbed(perturbed(tf.nest.flatten(results)[call.output], "relative"), "absolute")


def _run_block(block, values, args, rounding):
    given = dict(zip(block.parameters, args, strict=True))
    return tf.convert_to_tensor(run(block.calls, values | given, rounding)[block.result])


def _call(body, x):
    return body(x) if tf.executing_eagerly() else tf.function(body, autograph=False)(x)


def _scan(body, rows, state, in_reverse, gives_all):
    """Every state that the body reaches, or else the last."""
    count = tf.shape(rows)[0]
    items = tf.TensorArray(rows.dtype, count).unstack(rows)

    def step(number, state, states):
        position = count - 1 - number if in_reverse else number
        state = body(items.read(position), state)
        return number + 1, state, states.write(position, state)

    states = tf.TensorArray(state.dtype, count)
    shapes = (tf.TensorShape(()), tf.TensorShape([None] * state.shape.rank), tf.TensorShape(None))
    _, state, states = tf.while_loop(lambda n, *_: n < count, step, (0, state, states), shapes)
    if gives_all:
        return tf.ensure_shape(states.stack(), rows.shape)
    return tf.ensure_shape(state, rows.shape[1:])


def _repeat_while(body, state, goes_on):
    """At most three times, and for as long as `goes_on` holds."""
    return tf.while_loop(
        lambda number, state: (number < 3) & goes_on(state),
        lambda number, before: (number + 1, tf.ensure_shape(body(before), state.shape)),
        (0, state),
    )[1]


_COMPOUND = {
    "constant": tf.constant,
    "cond": tf.cond,
    "call": _call,
    "scan": _scan,
    "while": _repeat_while,
}
