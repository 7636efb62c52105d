"""Running an exported graph on weights that may change, or belong to another instance of a module.

Weights are compiled in as constants, which lets them be folded and packed. So there is one program
for each set of weights. Those that keep changing become inputs, so that compiling comes to an end.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nnopt.compat.pytorch.weights import WeightWatch
from nnopt.compilation import compile_model
from nnopt.importers.pytorch.library import exclusively
from nnopt.importers.pytorch.tensors import on_cuda, read_only_array, to_array
from nnopt.options import Options
from nnopt.runtime.callable import Model
from nnopt.sources import TorchGraph
from nnopt.sources.resolved import resolve

WORTHWHILE_CALLS = 100
"""Compiling was wasted if the weights change before this many calls."""

MAX_WASTED = 2
"""After this many wasted compilations, the weights that change next become inputs."""

MAX_INSTANCES = 64
"""So do those that differ between more instances than this."""

_address = torch.Tensor.const_data_ptr


@dataclass
class _Instance:
    watch: WeightWatch
    digests: list[str]
    """These describe the weights that `model` has."""
    model: Model | None = None
    calls: int = 0


class Executable:
    """Takes all of a graph's operands at each call, and ignores those that have no name.

    `weights` are the positions of the operands that are expected to stay the same.
    """

    def __init__(
        self,
        onnx: bytes,
        names: Sequence[str],
        weights: Iterable[int],
        options: Options,
        conditions: tuple[str, ...] = (),
    ) -> None:
        self._onnx, self._names, self._conditions = onnx, names, conditions
        self._options, self._weights = options, tuple(weights)
        self._variant = _Variant(self._weights, names)
        self._wasted = 0

    def prepare(self, operands: Sequence[Any]) -> tuple[Model, dict[str, Any]]:
        """Give the program for the present values of the weights, and its inputs."""
        variant = self._variant
        weights = [operands[position] for position in variant.constants]
        instance = variant.instances.get(tuple(map(_address, weights)))
        # `_update` withdraws a model before it refreshes the watch, so this order is safe.
        if not (instance and instance.watch.is_fresh(weights) and (model := instance.model)):
            with exclusively():
                variant, instance, model = self._update(operands)
        instance.calls += 1
        inputs = ((name, operands[position]) for name, position in variant.inputs)
        return model, {k: self._shared(x) if isinstance(x, torch.Tensor) else x for k, x in inputs}

    def _shared(self, tensor: torch.Tensor) -> object:
        if tensor.is_cuda and self._options.target.name.startswith("cuda"):
            return on_cuda(tensor)
        return to_array(tensor)

    def frozen(self, operands: Sequence[Any]) -> Model:
        """Give a program that holds all the weights, even those that keep changing."""
        fresh = self
        if self._variant.constants != self._weights:
            fresh = Executable(
                self._onnx, self._names, self._weights, self._options, self._conditions
            )
        model = fresh.prepare(operands)[0]
        return model if fresh._variant.constants == self._weights else self.frozen(operands)

    def _update(self, operands: Sequence[Any]) -> tuple[_Variant, _Instance, Model]:
        variant = self._variant
        weights = [operands[position] for position in variant.constants]
        instance, earlier = variant.find(weights, self._options.threads)
        model, instance.model = instance.model, None
        instance.watch.refresh(weights)
        digests = instance.watch.digests
        if earlier and earlier.digests != digests:
            self._wasted += earlier.calls < WORTHWHILE_CALLS
            if self._wasted > MAX_WASTED or len(variant.instances) > MAX_INSTANCES:
                kept = zip(variant.constants, earlier.digests, digests, strict=True)
                self._variant = _Variant([n for n, old, new in kept if old == new], self._names)
                return self._update(operands)
            model, instance.calls = None, 0
        model = model or self._compile(variant.constants, weights, digests)
        instance.model, instance.digests = model, digests
        return variant, instance, model

    def _compile(
        self, positions: Sequence[int], weights: Sequence[torch.Tensor], digests: Sequence[str]
    ) -> Model:
        names = [self._names[position] for position in positions]
        arrays = dict(zip(names, map(read_only_array, weights), strict=True))
        digest = hashlib.sha256(self._onnx + ascii((names, digests, self._conditions)).encode())
        graph = TorchGraph(self._onnx, arrays, self._conditions, digest.hexdigest())
        return compile_model(resolve(graph, self._options.threads), self._options)


class _Variant:
    """One choice of the operands that are constants, with a program for each set of them."""

    def __init__(self, constants: Sequence[int], names: Sequence[str]) -> None:
        self.constants = tuple(constants)
        others = sorted(set(range(len(names))) - set(constants))
        self.inputs = [(names[position], position) for position in others if names[position]]
        self.instances: dict[tuple[int, ...], _Instance] = {}
        self._released: _Instance | None = None

    def find(
        self, weights: Sequence[torch.Tensor], threads: int
    ) -> tuple[_Instance, _Instance | None]:
        """Give the weights' instance, and the one that it takes the place of."""
        key = tuple(map(_address, weights))
        if instance := self.instances.get(key):
            return instance, instance
        earlier, self._released = self._released, None
        if earlier is None and len(self.instances) >= MAX_INSTANCES:
            earlier = next(iter(self.instances.values()))
        watch = WeightWatch(weights, threads, lambda: self._release(key))
        instance = self.instances[key] = _Instance(watch, watch.digests)
        return instance, earlier

    def _release(self, key: tuple[int, ...]) -> None:
        """A weight is gone, so its program can never run again, and its address may be reused."""
        if instance := self.instances.pop(key, None):
            instance.model, self._released = None, instance
