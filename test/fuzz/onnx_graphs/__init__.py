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
    g = OnnxDraft(choose)
    for _ in range(max_steps):
        g.offer(choose.one_of(_STEPS)(g))
        # Asked after each step, and not once at the start, so that shrinking can drop any step.
        if choose.integer(0, max_steps) == 0:
            break
    return g.finish()
