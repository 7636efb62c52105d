"""Trains a small convolutional network on handwritten digits in NumPy, and writes it as ONNX.

It writes digits.onnx and digits_test.npz, the held-out images, beside this file. It needs NumPy,
onnx and scikit-learn.

The 1,797 images are scikit-learn's copy of the test set of the UCI data set "Optical Recognition
of Handwritten Digits", created by E. Alpaydin in July 1998. See C. Kaynak (1995), "Methods of
Combining Multiple Classifiers and Their Applications to Handwritten Digit Recognition", MSc
thesis, Bogazici University, and E. Alpaydin and C. Kaynak (1998), "Cascading Classifiers",
Kybernetika.
"""

from abc import ABC, abstractmethod
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from sklearn import datasets  # type: ignore[import-untyped, import-not-found, unused-ignore]

Array = NDArray[Any]

HELD_OUT = 360
EPOCHS = 20
BATCH = 32
LEARNING_RATE = 0.02
MOMENTUM = 0.9
EPSILON = 1e-5


class Layer(ABC):
    """One ONNX node that can be trained. Images are laid out as batch, channel, row, column."""

    def __init__(self, op: str, **attributes: Any) -> None:
        self.op = op
        self.attributes = attributes
        # In the order of the node's inputs. Training changes those that have a gradient.
        self.weights: dict[str, Array] = {}
        self.gradients: dict[str, Array] = {}

    @abstractmethod
    def forward(self, x: Array, training: bool) -> Array: ...

    @abstractmethod
    def backward(self, dy: Array) -> Array:
        """Turns the gradient of the last output into that of its input, and fills `gradients`."""


class Conv(Layer):
    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        super().__init__("Conv", kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        self.weights["weight"] = rng.normal(0, (2 / (9 * inputs)) ** 0.5, (outputs, inputs, 3, 3))

    def forward(self, x: Array, training: bool) -> Array:
        self.windows = self._windows(x)
        return contract("nchwij,ocij->nohw", self.windows, self.weights["weight"])

    def backward(self, dy: Array) -> Array:
        self.gradients["weight"] = contract("nchwij,nohw->ocij", self.windows, dy)
        flipped = self.weights["weight"][:, :, ::-1, ::-1]
        return contract("nohwij,ocij->nchw", self._windows(dy), flipped)

    @staticmethod
    def _windows(x: Array) -> Array:
        return sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), (2, 3))


class BatchNorm(Layer):
    AXES = (0, 2, 3)

    def __init__(self, channels: int) -> None:
        super().__init__("BatchNormalization", epsilon=EPSILON)
        for name, value in (("scale", 1.0), ("bias", 0.0), ("mean", 0.0), ("variance", 1.0)):
            self.weights[name] = np.full(channels, value)

    def forward(self, x: Array, training: bool) -> Array:
        scale, bias, mean, variance = (w.reshape(1, -1, 1, 1) for w in self.weights.values())
        if training:
            mean, variance = x.mean(self.AXES, keepdims=True), x.var(self.AXES, keepdims=True)
            for name, seen in (("mean", mean), ("variance", variance)):
                self.weights[name] += 0.1 * (seen.ravel() - self.weights[name])
        deviation = np.sqrt(variance + EPSILON)
        self.normalised = (x - mean) / deviation
        self.gain = scale / deviation
        y: Array = self.normalised * scale + bias
        return y

    def backward(self, dy: Array) -> Array:
        weighted = dy * self.normalised
        self.gradients = {"scale": weighted.sum(self.AXES), "bias": dy.sum(self.AXES)}
        # The batch's mean and variance depend on the input too.
        through_mean = dy.mean(self.AXES, keepdims=True)
        through_variance = self.normalised * weighted.mean(self.AXES, keepdims=True)
        dx: Array = self.gain * (dy - through_mean - through_variance)
        return dx


class Relu(Layer):
    def __init__(self) -> None:
        super().__init__("Relu")

    def forward(self, x: Array, training: bool) -> Array:
        self.active = x > 0
        return np.where(self.active, x, 0)

    def backward(self, dy: Array) -> Array:
        return np.where(self.active, dy, 0)


class MaxPool(Layer):
    def __init__(self) -> None:
        super().__init__("MaxPool", kernel_shape=[2, 2], strides=[2, 2])

    def forward(self, x: Array, training: bool) -> Array:
        corners = np.stack([x[:, :, i::2, j::2] for i, j in product(range(2), repeat=2)])
        self.shape, self.winner = x.shape, corners.argmax(0)
        y: Array = corners.max(0)
        return y

    def backward(self, dy: Array) -> Array:
        dx = np.zeros(self.shape)
        for corner, (i, j) in enumerate(product(range(2), repeat=2)):
            dx[:, :, i::2, j::2] = np.where(self.winner == corner, dy, 0)
        return dx


class Flatten(Layer):
    def __init__(self) -> None:
        super().__init__("Flatten", axis=1)

    def forward(self, x: Array, training: bool) -> Array:
        self.shape = x.shape
        return x.reshape(len(x), -1)

    def backward(self, dy: Array) -> Array:
        return dy.reshape(self.shape)


class Linear(Layer):
    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        super().__init__("Gemm", transB=1)
        self.weights["weight"] = rng.normal(0, inputs**-0.5, (outputs, inputs))
        self.weights["bias"] = np.zeros(outputs)

    def forward(self, x: Array, training: bool) -> Array:
        self.x = x
        y: Array = x @ self.weights["weight"].T + self.weights["bias"]
        return y

    def backward(self, dy: Array) -> Array:
        self.gradients = {"weight": dy.T @ self.x, "bias": dy.sum(0)}
        return contract("no,oi->ni", dy, self.weights["weight"])


Network = dict[str, Layer]


def contract(formula: str, left: Array, right: Array) -> Array:
    result: Array = np.einsum(formula, left, right, optimize=True)
    return result


def build_network(rng: np.random.Generator) -> Network:
    return {
        "conv1": Conv(1, 16, rng),
        "norm1": BatchNorm(16),
        "relu1": Relu(),
        "conv2": Conv(16, 32, rng),
        "norm2": BatchNorm(32),
        "relu2": Relu(),
        "pool": MaxPool(),
        "flatten": Flatten(),
        "classifier": Linear(32 * 4 * 4, 10, rng),
    }


def predict(network: Network, x: Array, training: bool = False) -> Array:
    for layer in network.values():
        x = layer.forward(x, training)
    return x


def cross_entropy_gradient(logits: Array, labels: Array) -> Array:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    gradient: Array = (odds / odds.sum(1, keepdims=True) - np.eye(10)[labels]) / len(labels)
    return gradient


def train(network: Network, images: Array, labels: Array, rng: np.random.Generator) -> None:
    """Stochastic gradient descent with momentum, at a rate that falls towards zero."""
    velocities: dict[tuple[Layer, str], Array] = {}
    for epoch in range(EPOCHS):
        rate = LEARNING_RATE * (1 - epoch / EPOCHS)
        for batch in np.array_split(rng.permutation(len(images)), len(images) // BATCH):
            logits = predict(network, images[batch], training=True)
            dy = cross_entropy_gradient(logits, labels[batch])
            for layer in reversed(network.values()):
                dy = layer.backward(dy)
                for name, gradient in layer.gradients.items():
                    velocity = MOMENTUM * velocities.get((layer, name), 0) + gradient
                    velocities[layer, name] = velocity
                    layer.weights[name] -= rate * velocity


def to_onnx(network: Network) -> onnx.ModelProto:
    nodes, initializers = [], []
    value = "image"
    for name, layer in network.items():
        weights = [
            numpy_helper.from_array(weight.astype(np.float32), f"{name}.{role}")
            for role, weight in layer.weights.items()
        ]
        inputs = [value, *(weight.name for weight in weights)]
        value = f"{name}_out"
        nodes.append(helper.make_node(layer.op, inputs, [value], name, **layer.attributes))
        initializers += weights
    nodes[-1].output[0] = "logits"
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 1, 8, 8])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])],
        initializers,
    )
    # onnx defaults to its newest IR version, which runtimes may not read yet.
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    rng = np.random.default_rng(0)
    digits = datasets.load_digits()
    # A pixel counts the ink in a 4x4 block, from 0 to 16; the network takes it from 0 to 1.
    images = (digits.images[:, np.newaxis] / 16).astype(np.float32)
    labels = digits.target.astype(np.int64)
    held_out, seen = np.split(rng.permutation(len(images)), [HELD_OUT])

    network = build_network(rng)
    train(network, images[seen], labels[seen], rng)
    correct = (predict(network, images[held_out]).argmax(1) == labels[held_out]).sum()
    print(f"held-out accuracy: {correct / HELD_OUT:.1%} ({correct} of {HELD_OUT})")

    folder = Path(__file__).parent
    onnx.save(to_onnx(network), folder / "digits.onnx")
    np.savez_compressed(folder / "digits_test.npz", image=images[held_out], label=labels[held_out])


if __name__ == "__main__":
    main()
