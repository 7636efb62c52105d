"""Runs a function on tensors with upstream's passes and `mlir-runner`, and none of nnopt's code."""

import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
from upstream import call, mlir_opt, tool

TO_LLVM = (
    "--convert-elementwise-to-linalg",
    "--one-shot-bufferize=bufferize-function-boundaries allow-return-allocs-from-loops "
    "function-boundary-type-conversion=identity-layout-map",
    "--convert-linalg-to-loops",
    "--memref-expand",
    "--expand-strided-metadata",
    "--lower-affine",
    "--arith-expand",
    "--convert-scf-to-cf",
    "--convert-math-to-llvm",
    "--convert-math-to-libm",
    "--convert-vector-to-llvm",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
)

_DTYPES = {
    "i1": np.bool_,
    "bf16": ml_dtypes.bfloat16,
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_TENSOR = re.compile(r"tensor<((?:[\d?]+x)*)(\w+)>")


def signature(text):
    """The types of @main's inputs and outputs, each as (text, sizes, element type)."""
    header = re.sub(r'"[^"]*"', "", re.search(r"func\.func @main\(.*", text)[0])
    return [
        [(x[0], x[1].split("x")[:-1], x[2]) for x in _TENSOR.finditer(side)]
        for side in header.split("->")
    ]


def random_inputs(text, dynamic=3, seed=0):
    """Values of both signs for each input. Every dynamic size is `dynamic`."""
    rng, arrays = np.random.default_rng(seed), []
    for _, sizes, element in signature(text)[0]:
        shape = [dynamic if size == "?" else int(size) for size in sizes]
        is_float = "f" in element
        values = rng.standard_normal(shape) if is_float else rng.integers(-100, 100, shape)
        arrays.append(np.asarray(values > 0 if element == "i1" else values, _DTYPES[element]))
    return arrays


def run_upstream(text, arrays):
    """The outputs of @main. Integers come back signed, as upstream's have no sign."""
    inputs, outputs = signature(text)
    lines = [
        x
        for n, (array, kind) in enumerate(zip(arrays, inputs, strict=True))
        for x in _argument(n, array, kind)
    ]
    args, results = (
        ", ".join(f"%{stem}{n}" for n in range(len(kinds)))
        for stem, kinds in (("x", inputs), ("y", outputs))
    )
    given, returned = (", ".join(kind[0] for kind in kinds) for kinds in (inputs, outputs))
    lines.append(f"{results} = func.call @main({args}) : ({given}) -> ({returned})")
    lines += [x for n, kind in enumerate(outputs) for x in _printing(n, *kind)]
    harness = "\n".join(["func.func @harness() {", *lines, "return", "}", ""])
    whole = text.replace("func.func @main(", harness + "func.func @main(", 1)
    libraries = Path(tool("mlir-runner")).resolve().parents[1] / "lib"
    runtime = next(libraries.glob("libmlir_c_runner_utils.so*"))
    options = ("-e", "harness", "--entry-point-result=void", f"--shared-libs={runtime}")
    numbers = iter(map(int, call("mlir-runner", *options, text=mlir_opt(whole, *TO_LLVM)).split()))
    found = []
    for _, sizes, element in outputs:
        shape, dtype = [next(numbers) for _ in sizes], np.dtype(_DTYPES[element])
        bits = np.array([next(numbers) for _ in range(math.prod(shape))], np.int64)
        found.append(bits.astype(f"u{dtype.itemsize}").view(dtype).reshape(shape))
    return found


def _argument(n, array, kind):
    fixed = f"tensor<{''.join(f'{size}x' for size in array.shape)}{kind[2]}>"
    data = str(array.tolist()).lower() if array.dtype == bool else f'"0x{array.tobytes().hex()}"'
    yield f"%c{n} = arith.constant dense<{data if array.size else ''}> : {fixed}"
    yield f"%x{n} = tensor.cast %c{n} : {fixed} to {kind[0]}"


def _printing(n, tensor, sizes, element):
    """Prints an output's shape, and then the bits of each element."""
    yield f"%zero{n} = arith.constant 0 : index"
    yield f"%one{n} = arith.constant 1 : index"
    for axis in range(len(sizes)):
        yield f"%axis{n}_{axis} = arith.constant {axis} : index"
        yield f"%size{n}_{axis} = tensor.dim %y{n}, %axis{n}_{axis} : {tensor}"
        yield f"vector.print %size{n}_{axis} : index"
    for axis in range(len(sizes)):
        yield f"scf.for %i{n}_{axis} = %zero{n} to %size{n}_{axis} step %one{n} {{"
    at, whole = (
        ", ".join(f"%i{n}_{axis}" for axis in range(len(sizes))),
        re.sub(r"\D+", "i", element),
    )
    yield f"%element{n} = tensor.extract %y{n}[{at}] : {tensor}"
    yield f"%bits{n} = arith.bitcast %element{n} : {element} to {whole}"
    yield f"%wide{n} = arith.{'bitcast' if whole == 'i64' else 'extui'} %bits{n} : {whole} to i64"
    yield f"vector.print %wide{n} : i64"
    yield "}" * len(sizes)
