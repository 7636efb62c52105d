"""Loads a model into nnopt, onnxruntime or OpenVINO on equal terms: shapes, threads and precision.

Each loader imports its own runtime, so that a process measured for one holds none of the others.
"""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bench.models import Arrays, Model

Runner = Callable[[Arrays], Arrays]


class BenchError(Exception):
    """A reason why a measurement cannot be made or trusted."""


@dataclass(frozen=True)
class Setup:
    """What is measured. Only nnopt has a target; its peers always run on the CPU."""

    model: Model
    threads: int
    target: str = "cpu"


def load_nnopt(setup: Setup) -> Runner:
    import nnopt

    model = setup.model
    compiled = nnopt.compile(
        model.path(), threads=setup.threads, shapes=dict(model.shapes), target=setup.target
    )
    runner: Runner = compiled.run
    return runner


def load_session(setup: Setup, precision: str = "highest") -> Runner:
    """Load the model into nnopt as a user of onnxruntime would."""
    import nnopt

    options = _configured(nnopt.SessionOptions(), setup)
    return _session_runner(nnopt.InferenceSession(setup.model.path(), options, precision=precision))


def load_onnxruntime(setup: Setup, settings: Mapping[str, str] | None = None) -> Runner:
    import onnxruntime

    from nnopt.support.real_onnxruntime import real_session

    options = _configured(onnxruntime.SessionOptions(), setup)
    options.inter_op_num_threads = 1
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    session = real_session(setup.model.path(), options, providers=["CPUExecutionProvider"])
    for declared in session.get_inputs() if setup.model.shapes else ():
        if tuple(declared.shape) != setup.model.shapes[declared.name]:
            raise BenchError(
                f"onnxruntime sees '{declared.name}' as {declared.shape}; "
                "name its free dimensions in the model's `dimensions`"
            )
    return _session_runner(session)


def _configured(options: Any, setup: Setup) -> Any:
    options.intra_op_num_threads = setup.threads
    # With its dimensions fixed, a session can fold the shape arithmetic as the others do.
    for name, size in setup.model.dimensions.items():
        options.add_free_dimension_override_by_name(name, size)
    return options


def _session_runner(session: Any) -> Runner:
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def load_openvino(setup: Setup, precision: str | None = "f32") -> Runner:
    """With no `precision` it takes its default, which is bfloat16 if the processor has that."""
    refuse_telemetry()
    import openvino  # type: ignore[import-untyped, import-not-found, unused-ignore]

    core = openvino.Core()
    graph = core.read_model(setup.model.path())
    if setup.model.shapes:
        graph.reshape({name: list(shape) for name, shape in setup.model.shapes.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        **({"INFERENCE_PRECISION_HINT": precision} if precision else {}),
        "INFERENCE_NUM_THREADS": setup.threads,
        # Otherwise it takes one thread per physical core, however many were asked for.
        "ENABLE_HYPER_THREADING": True,
        # Pinning also binds the calling thread, which the other contenders share.
        "ENABLE_CPU_PINNING": False,
    }
    compiled = core.compile_model(graph, "CPU", settings)
    request = compiled.create_infer_request()
    names = [output.any_name for output in compiled.outputs]
    # Like the others, it reads the inputs in place and returns outputs that the caller owns.
    return lambda inputs: dict(
        zip(names, request.infer(inputs, share_inputs=True).to_tuple(), strict=True)
    )


# The keys are also the names of the runtimes' packages.
LOADERS: dict[str, Callable[[Setup], Runner]] = {
    "nnopt": load_nnopt,
    "onnxruntime": load_onnxruntime,
    "openvino": load_openvino,
}
PEERS = ("onnxruntime", "openvino")


def check_installation() -> None:
    """Fails before any slow work if a runtime is missing or must not be imported."""
    for package in LOADERS:
        if importlib.util.find_spec(package) is None:
            raise BenchError(f"{package} is not installed; run \"pip install -e '.[bench]'\"")
    refuse_telemetry()


def refuse_telemetry() -> None:
    if importlib.util.find_spec("openvino_telemetry") is not None:
        raise BenchError(
            "openvino-telemetry is installed, so importing OpenVINO could send usage data; "
            "run 'pip uninstall openvino-telemetry' (OpenVINO works without it)"
        )
