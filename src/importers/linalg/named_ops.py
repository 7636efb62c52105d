"""Linalg's named ops as what they stand for: the indexing maps and the body of a generic op."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, widened
from nnopt.dialects.formula import Scalar
from nnopt.dialects.index import Index
from nnopt.errors import UnsupportedError
from nnopt.importers.linalg.scalars import compute, convert, literal
from nnopt.importers.linalg.tree import AffineMap, Op

Payload = Callable[..., Scalar]
"""Takes an element of each operand, the last of which is the output's, and gives the new one."""

_CONTRACTIONS = {
    "dot": "k,k,",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "matmul": "mk,kn,mn",
    "matmul_transpose_a": "km,kn,mn",
    "matmul_transpose_b": "mk,nk,mn",
    "mmt4d": "mkxz,nkyz,mnxy",
    "quantized_matmul": "mk,kn,,,mn",
    "batch_matvec": "bmk,bk,bm",
    "batch_vecmat": "bk,bkn,bn",
    "batch_matmul": "bmk,bkn,bmn",
    "batch_matmul_transpose_a": "bkm,bkn,bmn",
    "batch_matmul_transpose_b": "bmk,bnk,bmn",
    "batch_mmt4d": "bmkxz,bnkyz,bmnxy",
    "batch_reduce_matmul": "bmk,bkn,mn",
    "quantized_batch_matmul": "bmk,bkn,,,bmn",
    "contract": "",
}
"""The axes of each operand, as in einsum. An `indexing_maps` attribute takes their place."""

_CONVOLUTION = re.compile(r"(depthwise_)?conv_([123])d(?:_([ndhwgc]+)_([fgcmdhw]+))?(_q)?")
_POOL = re.compile(r"pooling_([ndhwc]+)_(sum|max|min)(_unsigned)?")
_SPACE = "dhw"

_OF_FLOATS = {
    **{name: f"math.{name}" for name in ("exp", "log", "ceil", "floor", "round", "sqrt", "rsqrt")},
    **{name: f"math.{name}" for name in ("tanh", "erf", "powf")},
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "div")},
    "abs": "math.absf",
    "negf": "arith.negf",
    "select": "arith.select",
    "max": "arith.maximumf",
    "min": "arith.minimumf",
}
_OF_INTEGERS = {"div": "arith.divsi", "max": "arith.maxsi", "min": "arith.minsi"}
_OF_INTEGERS |= {f"{name}_unsigned": f"arith.{name}ui" for name in ("div", "max", "min")}
_OF_BOOLEANS = {"add": "arith.ori", "mul": "arith.andi"}
_ELEMENTWISE = (*_OF_FLOATS, "div_unsigned", "square", "reciprocal", "elementwise")

_CONVOLUTIONS = (
    *("1d", "1d_ncw_fcw", "1d_nwc_wcf", "2d", "3d", "3d_ncdhw_fcdhw", "3d_ndhwc_dhwcf"),
    *("2d_nchw_fchw", "2d_nhwc_fhwc", "2d_nhwc_hwcf"),
    *("2d_ngchw_fgchw", "2d_ngchw_gfchw", "2d_nhwgc_gfhwc"),
)
_DEPTHWISE = (
    *("1d_ncw_cw", "1d_nwc_wc", "1d_nwc_wcm", "2d_nchw_chw", "2d_nhwc_hwc", "2d_nhwc_hwcm"),
    *("3d_ncdhw_cdhw", "3d_ndhwc_dhwc", "3d_ndhwc_dhwcm"),
)
_KINDS = (
    *("generic", "map", "reduce", "fill", "copy", "transpose", "broadcast"),
    *_CONTRACTIONS,
    *_ELEMENTWISE,
    *(f"conv_{layouts}{suffix}" for layouts in _CONVOLUTIONS for suffix in ("", "_q")),
    *(f"depthwise_conv_{layouts}{suffix}" for layouts in _DEPTHWISE for suffix in ("", "_q")),
    *(
        f"pooling_{layout}_{function}"
        for layout in ("ncw", "nwc", "nchw", "nhwc", "ndhwc")
        for function in ("sum", "max", "min", "max_unsigned", "min_unsigned")
    ),
)
STRUCTURED_OPS = tuple(f"linalg.{kind}" for kind in _KINDS)


@dataclass(frozen=True)
class Definition:
    maps: Sequence[AffineMap]
    payload: Payload | None
    """It is None for an op that always has a region."""


def definition(op: Op, ranks: Sequence[int]) -> Definition:
    """Describe a structured op whose operands have these ranks. A scalar's rank is 0."""
    found = _default_definition(op, op.name.removeprefix("linalg."), ranks)
    return Definition(op.attributes.get("indexing_maps", found.maps), found.payload)


def _default_definition(op: Op, kind: str, ranks: Sequence[int]) -> Definition:
    is_signed = op.attributes.get("cast") != "cast_unsigned"
    if kind in _CONTRACTIONS:
        return Definition(_maps(_CONTRACTIONS[kind].split(",")), partial(_multiply_add, is_signed))
    if found := _CONVOLUTION.fullmatch(kind):
        return _convolution(op, bool(found[1]), int(found[2]), found[3], found[4], bool(found[5]))
    if found := _POOL.fullmatch(kind):
        window = "".join(x for x in found[1] if x in _SPACE)
        function = found[2].replace("sum", "add") + (found[3] or "")
        return Definition(
            _maps([found[1], window.upper(), found[1]], op),
            lambda x, _, out: _apply(function, out, convert(x, out.dtype, not found[3])),
        )
    rank = max(ranks)
    whole = AffineMap.picking(rank, range(rank))
    maps = [whole if own else AffineMap(rank, ()) for own in ranks]
    if kind == "transpose":
        order = op.integers("permutation")
        maps[0] = AffineMap.picking(rank, map(order.index, range(rank)))
    elif kind in ("broadcast", "reduce"):
        kept = AffineMap.picking(rank, sorted({*range(rank)} - {*op.integers("dimensions")}))
        maps = [whole if own == rank else kept for own in ranks]
    if kind in ("fill", "copy", "transpose", "broadcast"):
        return Definition(maps, lambda x, out: convert(x, out.dtype, is_signed))
    if kind not in _ELEMENTWISE:
        return Definition(maps, None)
    function = str(op["kind"]).removesuffix("_signed") if kind == "elementwise" else kind
    return Definition(maps, lambda *args: _apply(function, *args[:-1]))


def _convolution(
    op: Op, is_depthwise: bool, rank: int, image: str | None, filters: str | None, has_zeros: bool
) -> Definition:
    image, filters = image or _SPACE[-rank:], filters or _SPACE[-rank:]
    result = image + "m" * ("m" in filters) if is_depthwise else image.replace("c", "f")
    window = "".join(x.upper() if x in _SPACE else x for x in filters)
    maps = _maps([image, window, *[""] * (2 * has_zeros), result], op)
    return Definition(maps, partial(_multiply_add, True))


def _maps(operands: Sequence[str], sliding: Op | None = None) -> list[AffineMap]:
    """Each letter is a loop. With `sliding`, the first operand's `h` becomes `h * stride + H`."""
    letters = list(dict.fromkeys(operands[-1] + "".join(operands)))
    loops: dict[str, Index] = {x: index.variable(f"d{n}") for n, x in enumerate(letters)}
    first = dict(loops)
    if sliding is not None:
        space = [x for x in operands[0] if x in _SPACE]
        steps = (sliding.integers(name, [1] * len(space)) for name in ("strides", "dilations"))
        for x, stride, dilation in zip(space, *steps, strict=True):
            first[x] = loops[x] * stride + loops[x.upper()] * dilation
    return [
        AffineMap(len(letters), tuple((loops if number else first)[x] for x in operand))
        for number, operand in enumerate(operands)
    ]


def _multiply_add(is_signed: bool, *args: Scalar) -> Scalar:
    """The two factors may be followed by their zero points."""
    a, b, *zeros, out = (convert(x, args[-1].dtype, is_signed) for x in args)
    if zeros:
        a, b = _apply("sub", a, zeros[0]), _apply("sub", b, zeros[1])
    return _apply("add", out, _apply("mul", a, b))


def _apply(function: str, *args: Scalar) -> Scalar:
    dtype = args[-1].dtype
    if function == "square":
        return _apply("mul", *args, *args)
    if function == "reciprocal":
        return _apply("div", literal(1, dtype), *args)
    names = _OF_FLOATS | ({} if widened(dtype).kind == "f" else _OF_INTEGERS)
    names |= _OF_BOOLEANS if dtype == BOOL else {}
    if (name := names.get(function) or names.get(function.removesuffix("_unsigned"))) is None:
        raise UnsupportedError(f"the function '{function}' is not supported")
    return compute(name, *args)
