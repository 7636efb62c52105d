"""Build a model with no source file, then compile, verify and save it in the current folder."""

import numpy as np

import nnopt
from nnopt.extend import build, build_model, named, nn

random = np.random.default_rng(0)
weights = random.normal(size=(16, 64)).astype(np.float32)


def forward(x):
    with named("project"):
        value, gate = (x @ weights).split(2, axis=-1)
    with named("gate"):
        hidden = value * build(nn.SigmoidOp, gate)
    return {"mean": hidden.reduce("mean", 1).squeeze([1]), "last": hidden[:, -1]}


module = build_model(forward, {"x": ("float32", ["batch", "length", 16])})

inputs = {"x": random.normal(size=(2, 5, 16)).astype(np.float32)}
outputs = nnopt.compile(module).run(inputs)
assert nnopt.verify(module, inputs)["ok"]
nnopt.save(module, "gated.mlir")
nnopt.save(module, "gated.onnx")

print({name: array.shape for name, array in outputs.items()})
