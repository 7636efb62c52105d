"""Valid random TensorFlow graphs."""

from tensorflow_graphs import arithmetic, arrays, control, layers
from tensorflow_graphs.graph import TensorFlowDraft

_STEPS = [
    step
    for module in (arithmetic, arrays, layers, control)
    for step, weight in module.STEPS.items()
    for _ in range(weight)
]


def random_case(choose, max_steps):
    return TensorFlowDraft(choose).grown(_STEPS, max_steps)
