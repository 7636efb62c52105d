"""Random weights and images under which a Keras model's outputs depend on its inputs.

With the weights that Keras starts from, the signal fades to nothing in a deep model, and a wrong
compiler would still give the right output.
"""

import math
from typing import Any

import keras
import numpy as np

from bench.graph_builder import Floats

CALIBRATION_IMAGES = 8


def random_images(count: int, size: int, seed: int) -> Floats:
    """Pixels from 0 to 255. Plain noise would look the same in every image once it is pooled."""
    rng = np.random.default_rng(seed)
    ramp = np.linspace(0, 1, size)
    across, down, phase = rng.uniform(-20, 20, (3, count, 1, 1, 3))
    waves = np.sin(across * ramp[:, None] + down * ramp[:, None, None] + phase)
    colour, noise = rng.uniform(100, 155, (count, 1, 1, 3)), rng.uniform(-40, 40, waves.shape)
    return (colour + 60 * waves + noise).astype(np.float32)


def classifier(name: str, size: int) -> Any:
    """A model of `keras.applications` that gives logits."""
    build = getattr(keras.applications, name)
    model = build(weights=None, input_shape=(size, size, 3), classifier_activation=None)
    randomize(model)
    calibrate(model, random_images(CALIBRATION_IMAGES, size, seed=0))
    return model


def randomize(model: Any, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        shape = tuple(weight.shape)
        if len(shape) > 1:
            values = rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[:-1]))
        elif weight.name == "gamma":
            values = rng.uniform(0.5, 1.5, shape)
        elif weight.name == "beta":
            # A positive shift keeps most units active. Centred on zero, a deep untrained network
            # amplifies rounding errors until correct runtimes disagree.
            values = rng.uniform(0.0, 1.5, shape)
        else:
            values = rng.normal(0, 0.1, shape)
        weight.assign(values.astype(np.float32))


def calibrate(model: Any, batch: Floats) -> None:
    """Give each batch norm the statistics of what reaches it from one batch."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
        elif isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    model(batch, training=True)
