"""LiteRT as a peer to check and measure against."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nnopt.errors import UnsupportedError, UsageError
from nnopt.runtime.inputs import Array
from nnopt.sources import contents_of
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format

if TYPE_CHECKING:
    from nnopt.importers.tflite import Interface


def is_for_litert(against: str | None, source: ResolvedSource) -> bool:
    """Tells whether LiteRT is the peer. "tensorflow" also means it for a TFLite model."""
    if against not in ("litert", "tensorflow"):
        return False
    is_tflite = source.format == Format.TFLITE
    if against == "litert" and not is_tflite:
        raise UsageError("--against litert needs a TFLite model")
    return is_tflite


def litert_runner(
    source: ResolvedSource,
    signature: str | None,
    inputs: Mapping[str, Array],
    outputs: Sequence[str],
    threads: int | None = None,
) -> Callable[..., list[Array]]:
    """Runs LiteRT's fastest kernels if given `threads`, and otherwise its reference kernels.

    The calls share one interpreter, and so its variables. Each may be given other inputs.
    """
    library, interface = _library(), interface_of(source, signature, outputs)
    _check_runnable(interface)
    subgraph, shown = interface.subgraph, list(interface.outputs.values())
    kernels = library.OpResolverType.AUTO if threads else library.OpResolverType.BUILTIN_REF
    with blamed_on("LiteRT"):
        interpreter = library.Interpreter(
            model_content=contents_of(source.given),
            num_threads=threads,
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=not {*shown} <= {*interface.graph.outputs},
        )
        if subgraph:
            call = interpreter.get_signature_runner(interface.signature)
    shapes: dict[int, tuple[int, ...]] = {}

    def run(inputs: Mapping[str, Array] = inputs) -> list[Array]:
        feeds = {number: inputs[name] for name, number in interface.inputs.items()}
        with blamed_on("LiteRT"):
            if subgraph:
                call(**{name: inputs[name] for name in interface.inputs})
            else:
                if not feeds or any(shapes.get(n) != x.shape for n, x in feeds.items()):
                    for number, x in feeds.items():
                        interpreter.resize_tensor_input(number, x.shape)
                        shapes[number] = x.shape
                    interpreter.allocate_tensors()
                for number, x in feeds.items():
                    interpreter.set_tensor(number, x)
                interpreter.invoke()
            return [interpreter.get_tensor(n, subgraph) for n in shown]

    return run


@dataclass(frozen=True)
class Summary:
    """The interface of a `.tflite` file, read before anything is converted."""

    inputs: frozenset[str]
    computed: frozenset[str]
    """The tensors that the main subgraph computes."""
    has_variables: bool


def summary_of(source: ResolvedSource, signature: str | None) -> Summary:
    interface = interface_of(source, signature, None)
    graph = interface.graph
    return Summary(
        frozenset(interface.inputs),
        frozenset(graph.tensors[number].name for number in graph.makers),
        any(x.is_state or x.is_resource for x in graph.tensors),
    )


def interface_of(
    source: ResolvedSource, signature: str | None, outputs: Sequence[str] | None
) -> Interface:
    from nnopt.importers.tflite import Interface, read_model

    return Interface.of(read_model(source.given), signature, outputs)


def _check_runnable(interface: Interface) -> None:
    """LiteRT takes the memory of an integer SVDF for int16, and writes past the end of bytes."""
    graph = interface.graph
    memories = (graph.tensors[x.inputs[-1]] for x in graph.operators if x.op == "SVDF")
    if any(memory.type_name == "i8" for memory in memories):
        raise UnsupportedError(
            "LiteRT cannot run an SVDF with an int8 memory; use --against tflite-micro"
        )


def _library() -> Any:
    for name in ("ai_edge_litert.interpreter", "tensorflow.lite.python.interpreter"):
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    raise UsageError("comparing with LiteRT needs it installed: pip install ai-edge-litert")


@contextmanager
def blamed_on(runtime: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"{runtime} cannot run the model: {error}") from error
