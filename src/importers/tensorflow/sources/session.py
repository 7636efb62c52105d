"""Running a frozen graph in TensorFlow, for comparison. No compiled model ever calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnopt.dialects.dtypes import Array
from nnopt.errors import ModelError
from nnopt.importers.tensorflow.library import quietly, tensorflow
from nnopt.importers.tensorflow.sources.frozen import Frozen
from nnopt.importers.tensorflow.sources.messages import cause_of
from nnopt.names import spelled


def session_runner(
    frozen: Frozen, threads: int, inputs: Mapping[str, Array], outputs: Sequence[str]
) -> Callable[[], list[Array]]:
    v1 = tensorflow().compat.v1
    feeds = {_tensor(name, frozen.inputs or {}): array for name, array in inputs.items()}
    fetches = [_tensor(name, frozen.outputs or {}) for name in outputs]
    config = v1.ConfigProto(
        device_count={"GPU": 0},
        allow_soft_placement=True,
        intra_op_parallelism_threads=threads,
        inter_op_parallelism_threads=-1,  # Ops start from the calling thread, one at a time.
    )
    try:
        with quietly(), v1.Graph().as_default():
            v1.import_graph_def(frozen.graph, name="")
            session = v1.Session(config=config)
            session.run(fetches, feeds)
    except Exception as error:  # Its exceptions share no narrower base.
        raise ModelError(f"TensorFlow cannot run the model: {cause_of(error)}") from error
    return lambda: list(map(np.asarray, session.run(fetches, feeds)))


def _tensor(name: str, tensors: Mapping[str, str]) -> str:
    tensor = tensors.get(spelled(name, tensors), name)
    return tensor if ":" in tensor else f"{tensor}:0"
