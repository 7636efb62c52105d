"""Valid random ONNX models."""

from onnx_graphs import control, elementwise, layers, views
from onnx_graphs.graph import OnnxDraft

_STEPS = [
    step
    for module in (elementwise, views, layers, control)
    for step, weight in module.STEPS.items()
    for _ in range(weight)
]


def random_case(choose, max_steps):
    return OnnxDraft(choose).grown(_STEPS, max_steps)
