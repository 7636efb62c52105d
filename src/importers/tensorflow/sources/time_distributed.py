"""Tracing Keras's TimeDistributed when its time axis is dynamic.

Keras 3 then traces as many steps as the batch has examples. Called on real sizes, it is right.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nnopt.importers.tensorflow.library import keras, quietly, tensorflow


@contextmanager
def tracing_every_time_step() -> Iterator[None]:
    """Replace the method on the class, so that subclasses and nested layers are covered too."""
    kind = keras().layers.TimeDistributed

    def call(self: Any, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if inputs.shape[1] is not None:
            return original(self, inputs, training, mask)

        def apply(x: Any, *masks: Any) -> Any:
            options = {"training": training} if self.layer._call_has_training_arg else {}
            return self.layer.call(x, **options, **({"mask": masks[0]} if masks else {}))

        tensors = [inputs, mask] if mask is not None and self.layer._call_has_mask_arg else [inputs]
        return (all_at_once if _keeps_examples_apart(self.layer) else _one_by_one)(apply, tensors)

    with quietly():  # It lets one thread in at a time.
        original, kind.call = kind.call, call
        try:
            yield
        finally:
            kind.call = original


def all_at_once(apply: Any, tensors: list[Any]) -> Any:
    """Merge time into the batch, so that the layer runs once, with no loop."""
    ops = keras().ops
    batch, steps = ops.shape(tensors[0])[:2]
    y = apply(*(ops.reshape(x, (batch * steps, *ops.shape(x)[2:])) for x in tensors))
    return ops.reshape(y, (batch, steps, *ops.shape(y)[1:]))


def _one_by_one(apply: Any, tensors: list[Any]) -> Any:
    tf, ops = tensorflow(), keras().ops
    first = apply(*(x[:, 0] for x in tensors))  # It tells the type, and is then left unused.
    by_step = [ops.swapaxes(x, 0, 1) for x in tensors]
    signature = tf.TensorSpec(first.shape, first.dtype)
    steps = tf.map_fn(lambda step: apply(*step), by_step, fn_output_signature=signature)
    return ops.swapaxes(steps, 0, 1)


def _keeps_examples_apart(layer: Any) -> bool:
    """Tells whether each example's result is independent of the rest of its batch."""
    if isinstance(layer, keras().Function):  # A functional model may hold bare ops too.
        return all(map(_keeps_examples_apart, layer.operations))
    if not isinstance(layer, keras().Layer) or isinstance(layer, keras().layers.Lambda):
        return False
    activations = (getattr(layer, name, None) for name in ("activation", "recurrent_activation"))
    code = [type(layer), *filter(callable, activations)]
    if not all(getattr(x, "__module__", "").startswith("keras.") for x in code):
        return False
    axes = tensorflow().nest.flatten(getattr(layer, "axis", ()))
    inner = layer._flatten_layers(include_self=False, recursive=False)
    # Counted from the end, any axis but the last may be the batch.
    spares_batch = all(axis is not None and (axis > 0 or axis == -1) for axis in axes)
    return spares_batch and all(map(_keeps_examples_apart, inner))
