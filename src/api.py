"""The functions that `nnopt` exports. Each loads the compiler only once it needs it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnopt import compilation
from nnopt.abi import StateRequest
from nnopt.errors import UsageError
from nnopt.options import Fixed, Options, choose_target
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import seeded_inputs
from nnopt.sources import Source, is_torch_module
from nnopt.sources.resolved import resolve
from nnopt.sources.sniff import Format
from nnopt.support.api_calls import api_call

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from nnopt.compilation.c_library import CLibrary


@api_call()
def load(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    state: StateRequest | None = None,
    typical: Mapping[str, int] | None = None,
    rounding: str | None = None,
) -> ModuleOp:
    """Read a model into a new module in the `nn` dialect.

    `shapes` fixes the shapes of inputs, and `dims` fixes dimensions by name. `outputs` chooses
    the tensors to compute; in an ONNX or TensorFlow model they may be any of its tensors.
    `signature` chooses one function of a SavedModel or of MLIR. `state`, `typical` and
    `rounding` are as for `compile`.
    """
    from nnopt.compilation import modules

    fixed = Fixed.checked(shapes, dims, outputs, signature, state, typical, rounding)
    return modules.load(resolve(source), fixed, reading=modules.Reading(every_function=True))


@api_call()
def save(module: ModuleOp, path: str | os.PathLike[str]) -> None:
    """Write a module as .mlir, with its weights in a file beside it, or as .onnx."""
    from nnopt.compilation import modules

    modules.save(module, Path(path))


@api_call()
def optimize(
    module: ModuleOp,
    passes: str | Sequence[object],
    *,
    target: str = "cpu",
    summary: bool = False,
    precision: str = "highest",
) -> list[dict[str, Any]] | None:
    """Run passes on a module in place. With `summary`, give each one's time and changes.

    They are names with commas between, or a list of names, passes and rewrites.
    """
    from nnopt.compilation import modules

    return modules.optimize(module, passes, choose_target(target, None, precision), summary)


@api_call()
def evaluate(
    module: Source,
    inputs: Mapping[str, object],
    *,
    signature: str | None = None,
    state: StateRequest | None = None,
    rounding: str | None = None,
) -> dict[str, Any]:
    """Run a model with NumPy, op by op, generating no code: the reference for compiled models.

    Of a model with state, this is the first call.
    """
    from nnopt.compilation import modules

    fixed = Fixed.checked(signature=signature, state=state, rounding=rounding)
    return modules.reference_model(resolve(module), fixed).run(inputs)


@api_call()
def compile(
    source: Source,
    opt_level: int = 3,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    passes: str | Sequence[object] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    signature: str | None = None,
    tune: float = 0,
    schedules: Mapping[str, str] | None = None,
    profile: bool = False,
    memory: str | Mapping[str, int | str] | None = None,
    state: StateRequest | None = None,
    typical: Mapping[str, int] | None = None,
    rounding: str | None = None,
    precision: str = "highest",
    example_inputs: object = None,
    dynamic_shapes: object = None,
) -> Model:
    """Compile a model to native code, or find it in the cache.

    `passes`, if given, takes the place of `opt_level`. `tune` is a number of seconds to spend
    searching for faster schedules. `schedules` overrides those of single kernels, each given
    by its name or by a source node's. With `profile`, the model has timers for `nnopt.profile`.
    `memory` is as for `build_c`. `state` maps outputs to the inputs that they feed in the next
    call, and "auto" pairs them by their names. `typical` gives the usual values of dynamic
    dimensions, as hints and never as limits. With `precision="high"`, float32 products may be as
    coarse as TF32's. `rounding` says whose integer results a `.tflite` model gives: "litert", the
    default, or "tflite-micro". A PyTorch module needs `example_inputs`, a tuple of its arguments
    or a dict of them by name, and takes `dynamic_shapes` as `torch.export` does.
    """
    if is_torch_module(source) and not isinstance(opt_level, Integral):
        raise UsageError(
            "the second argument is opt_level, a whole number; give a module's examples by name, "
            "as in nnopt.compile(module, example_inputs=(x,))"
        )
    fixed = Fixed.checked(shapes, dims, outputs, signature, state, typical, rounding)
    options = Options.checked(
        opt_level, passes, target, threads, fixed, tune, schedules or {}, precision
    )
    options = replace(options.within(memory), timed=bool(profile))
    if example_inputs is None or not is_torch_module(source):
        resolved = resolve(source, options.threads)
        if example_inputs is not None or dynamic_shapes is not None:
            raise UsageError("example_inputs and dynamic_shapes are only for a torch.nn.Module")
        is_flat = resolved.path and (fixed.outputs or fixed.state)
        if resolved.format != Format.PYTORCH or is_flat:
            return compilation.compile_model(resolved, options)

    from nnopt.importers.pytorch.library import require

    torch = require("torch")
    from nnopt.compat.pytorch.model import compile_pytorch

    if threads is None and memory is None and not options.target.has_own_cores:
        options = replace(options, target=options.target.with_threads(torch.get_num_threads()))
    return compile_pytorch(source, example_inputs, dynamic_shapes, options)


@api_call()
def load_compiled(
    path: str | os.PathLike[str], *, threads: int | None = None, mmap: bool = False
) -> Model:
    """Load an `.nnx` file. It is executable code, so trust it as you would a shared library.

    `threads` defaults to the number that it was built for, or to the usable cores if fewer.
    With `mmap`, processes share one copy of the weights, but the file must not be written to.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load_compiled takes a path, not {type(path).__name__}")
    return compilation.load_compiled(resolve(path), threads, mmap)


@api_call()
def build_c(
    source: Source,
    folder: str | os.PathLike[str],
    opt_level: int = 3,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    passes: str | Sequence[object] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    signature: str | None = None,
    tune: float = 0,
    schedules: Mapping[str, str] | None = None,
    name: str | None = None,
    profile: bool = False,
    self_test: bool = False,
    inputs: Mapping[str, object] | None = None,
    memory: str | Mapping[str, int | str] | None = None,
    state: StateRequest | None = None,
    typical: Mapping[str, int] | None = None,
    rounding: str | None = None,
    precision: str = "highest",
) -> CLibrary:
    """Write a library for C programs, with its header, an example and a Makefile.

    `name` begins each of its symbols. `inputs` are those of the self-test. With `memory`, such as
    `"l1=64K,l2=512K"`, kernels work on tiles in L1 and the activations must fit in L2. The other
    options are those of `compile`.
    """
    from nnopt.compilation import c_library

    fixed = Fixed.checked(shapes, dims, outputs, signature, state, typical, rounding)
    options = Options.checked(
        opt_level, passes, target, threads, fixed, tune, schedules or {}, precision
    )
    return c_library.build_c(
        resolve(source, options.threads),
        Path(folder),
        options.within(memory),
        name=name,
        profile=profile,
        self_test=self_test,
        golden_inputs=seeded_inputs if inputs is None else lambda specs: inputs,
    )
