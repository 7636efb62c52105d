"""Functions in upstream's dialects. Upstream's runner gives the values that they should have."""

import re

CASES = {}
"""Each case's text, and the `nn` ops that importing it must give."""


def t(shape, element="f32"):
    return f"tensor<{shape}{'x' * bool(shape)}{element}>"


def function(inputs, outputs, body):
    """A @main on %a, %b, ... that returns %r0, %r1, ..."""
    args = ", ".join(f"%{name}: {kind}" for name, kind in zip("abcdefgh", inputs, strict=False))
    results, kinds = ", ".join(f"%r{n}" for n in range(len(outputs))), ", ".join(outputs)
    return f"func.func @main({args}) -> ({kinds}) {{\n{body}\nreturn {results} : {kinds}\n}}\n"


def case(name, inputs, outputs, body, raised="", prelude=""):
    CASES[name] = prelude + function(inputs, outputs, body), raised.split()


def maps(loops, *results):
    return f"[{', '.join(f'affine_map<({loops}) -> ({x})>' for x in results)}]"


def generic(loops, results, ins, outs, body, names="%r0"):
    """Capital letters among `loops` are reduced. `ins` and `outs` map values to their types."""
    kinds = ", ".join('"reduction"' if x.isupper() else '"parallel"' for x in loops.split(", "))
    elements = [
        re.search(r"([a-z]+\d+)>", x.replace("x", " "))[1] for x in (*ins.values(), *outs.values())
    ]
    args = ", ".join(f"%e{n}: {kind}" for n, kind in enumerate(elements))
    given, places = (f"{', '.join(x)} : {', '.join(x.values())}" for x in (ins, outs))
    return (
        f"{names} = linalg.generic {{indexing_maps = {maps(loops, *results)}, "
        f"iterator_types = [{kinds}]}} {f'ins({given})' * bool(ins)} outs({places}) {{\n"
        f"^bb0({args}):\n{body}\n}} -> ({', '.join(outs.values())})\n"
    )


def named(op, shapes, raised, attributes="", element="f32", total=None, zeros=False):
    """A named op whose last operand is what it adds to."""
    *ins, out = (t(x, element) for x in shapes.split(" "))
    out = t(shapes.split(" ")[-1], total or element)
    names, kinds = [f"%{x}" for x in "abc"[: len(ins)]], list(ins)
    prelude = "%y = arith.constant -3 : i32\n%z = arith.constant 7 : i32\n" * zeros
    names, kinds = names + ["%y", "%z"] * zeros, kinds + ["i32", "i32"] * zeros
    operands = f"ins({', '.join(names)} : {', '.join(kinds)}) outs(%{'abcd'[len(ins)]} : {out})"
    name = op + "'" * sum(x.rstrip("'") == op for x in CASES)
    case(
        name,
        [*ins, out],
        [out],
        f"{prelude}%r0 = linalg.{op} {attributes} {operands} -> {out}",
        raised,
    )


def steps(strides, dilations):
    kind = f"tensor<{len(strides)}xi64>"
    return f"{{strides = dense<{strides}> : {kind}, dilations = dense<{dilations}> : {kind}}}"


named("matmul", "3x5 5x4 3x4", "matmul")
named("matmul", "?x5 5x? ?x?", "matmul")
named(
    "matmul", "5x3 4x5 3x4", "matmul", "indexing_maps = " + maps("m, n, k", "k, m", "n, k", "m, n")
)
named("matmul", "3x8 8x4 3x4", "matmul", "", "i8", "i32")
named("matmul", "3x8 8x4 3x4", "matmul", "{cast = #linalg.type_fn<cast_unsigned>}", "i8", "i32")
named("matmul", "3x8 8x4 3x4", "matmul", "{vendor.flag}", "f16", "f32")
named(
    "contract",
    "2x5x3 3x4x2 4x5",
    "matmul",
    "indexing_maps = " + maps("m, n, j, k", "j, m, k", "k, n, j", "n, m"),
)
named("batch_matmul", "2x3x5 2x5x4 2x3x4", "matmul")
named("batch_reduce_matmul", "2x3x5 2x5x4 3x4", "matmul")
named("matvec", "3x5 5 3", "matmul")
named("vecmat", "5 5x3 3", "matmul")
named("batch_matvec", "2x3x5 2x5 2x3", "matmul")
named("batch_vecmat", "2x5 2x5x3 2x3", "matmul")
named("dot", "5 5 ", "reduce")
named("mmt4d", "2x3x4x2 5x3x3x2 2x5x4x3", "matmul")
named("quantized_matmul", "3x8 8x4 3x4", "matmul", "", "i8", "i32", zeros=True)
named("conv_1d", "8 3 6", "conv")
named("conv_2d", "6x7 2x3 5x5", "conv")
named("conv_1d_nwc_wcf", "2x9x3 3x3x4 2x4x4", "conv", steps([2], [1]))
named("conv_1d_ncw_fcw", "2x3x9 4x3x3 2x4x5", "conv", steps([1], [2]))
named("conv_2d_nhwc_hwcf", "?x8x7x3 3x2x3x4 ?x3x5x4", "conv", steps([2, 1], [1, 2]))
named("conv_2d_nhwc_fhwc", "1x6x6x3 4x1x1x3 1x3x3x4", "conv", steps([2, 2], [1, 1]))
named("conv_2d_nchw_fchw", "1x3x9x9 4x3x3x3 1x4x5x6", "conv")
named("conv_2d_ngchw_fgchw", "1x2x3x5x5 4x2x3x3x3 1x2x4x3x3", "conv")
named("conv_2d_ngchw_gfchw", "1x2x3x5x5 2x4x3x3x3 1x2x4x3x3", "conv")
named("conv_2d_nhwgc_gfhwc", "1x5x5x2x3 2x4x3x3x3 1x3x3x2x4", "conv")
named("conv_2d_nhwc_hwcf_q", "1x5x5x4 3x3x4x2 1x3x3x2", "conv", "", "i8", "i32", zeros=True)
named("conv_3d_ndhwc_dhwcf", "1x4x4x4x2 2x3x2x2x3 1x3x2x3x3", "conv")
named("depthwise_conv_1d_nwc_wc", "1x7x3 3x3 1x5x3", "conv")
named("depthwise_conv_2d_nchw_chw", "2x3x6x6 3x3x3 2x3x2x2", "conv", steps([2, 2], [1, 1]))
named("depthwise_conv_2d_nhwc_hwcm", "1x5x5x3 3x3x3x2 1x3x3x3x2", "conv")
named("pooling_nhwc_max", "1x6x6x3 3x2 1x2x3x3", "max_pool", steps([2, 2], [1, 1]))
named("pooling_nchw_sum", "2x3x6x6 2x2 2x3x4x4", "conv", steps([1, 1], [2, 2]))
named("pooling_nwc_min", "1x7x3 3 1x5x3", "generic")
named("pooling_nhwc_max_unsigned", "1x4x4x3 2x2 1x3x3x3", "max_pool", "", "i8")
named("add", "3x4 3x4 3x4", "add")
named("div", "3x4 3x4 3x4", "div")
named("max", "3x4 3x4 3x4", "max", "", "i32")
named("square", "3x4 3x4", "mul")
named("round", "3x4 3x4", "floor")
named("copy", "3x4 3x4", "cast", "", "i8", "f32")
named(
    "elementwise",
    "4x3 4 3x4",
    "sub",
    "kind=#linalg.elementwise_kind<sub> indexing_maps = " + maps("i, j", "j, i", "j", "i, j"),
)
named("elementwise", "3x4 3x4", "tanh", "kind=#linalg.elementwise_kind<tanh>")

M, V, W = t("3x4"), t("3"), t("4")
ZERO = """%zero = arith.constant 0.0 : f32
%c0 = arith.constant 0 : index
%c1 = arith.constant 1 : index
"""

case(
    "transpose_broadcast_reduce_map",
    [t("2x3x4"), t("3x4x2"), W, V],
    [t("3x4x2"), t("2x3x4"), V, V, W],
    f"""%r0 = linalg.transpose ins(%a : {t("2x3x4")}) outs(%b : {t("3x4x2")})
      permutation = [1, 2, 0]
    %r1 = linalg.broadcast ins(%d : {V}) outs(%a : {t("2x3x4")}) dimensions = [0, 2]
    %r2 = linalg.reduce {{ arith.maximumf }} ins(%a : {t("2x3x4")}) outs(%d : {V})
      dimensions = [0, 2]
    %r3 = linalg.reduce {{ arith.subf }} ins(%b : {t("3x4x2")}) outs(%d : {V}) dimensions = [1, 2]
    %e = math.exp %c : {W}
    %r4 = linalg.map {{ arith.subf }} ins(%c, %e : {W}, {W}) outs(%c : {W})""",
    "transpose broadcast reduce sub",
)
case(
    "argmax",
    [M],
    [V, t("3", "i32")],
    f"""%low = arith.constant dense<0xFF800000> : {V}
    %none = arith.constant dense<0> : {t("3", "i32")}
    """
    + generic(
        "i, K",
        ["i, K", "i", "i"],
        {"%a": M},
        {"%low": V, "%none": t("3", "i32")},
        """%k = linalg.index 1 : index
        %n = arith.index_cast %k : index to i32
        %m = arith.maximumf %e0, %e1 : f32
        %p = arith.cmpf ogt, %e0, %e1 : f32
        %s = arith.select %p, %n, %e2 : i32
        linalg.yield %m, %s : f32, i32""",
        "%r0, %r1",
    ),
    "reduce for",
)
case(
    "elementwise_beside_a_sum",
    [M, V],
    [M, V],
    generic(
        "i, K",
        ["i, K", "i"],
        {},
        {"%a": M, "%b": V},
        "%p = math.exp %e0 : f32\n%s = arith.addf %p, %e1 : f32\nlinalg.yield %p, %s : f32, f32",
        "%r0, %r1",
    ),
    "exp reduce",
)
case(
    "recurrence",
    [t("?x4"), W],
    [W],
    generic(
        "K, j",
        ["K, j", "j"],
        {"%a": t("?x4")},
        {"%b": W},
        "%m = math.fma %e1, %e0, %e0 : f32\nlinalg.yield %m : f32",
    ),
    "for",
)
case(
    "alternating_sum_over_two_axes",
    [t("?x3x4"), V],
    [V],
    generic(
        "J, i, K",
        ["J, i, K", "i"],
        {"%a": t("?x3x4")},
        {"%b": V},
        "%s = arith.subf %e0, %e1 : f32\nlinalg.yield %s : f32",
    ),
    "for",
)
case(
    "maxnumf_from_nan",
    [t("9x2"), t("9")],
    [t("9"), t("9")],
    f"""%nan = arith.constant dense<0xFFC00000> : {t("9")}
    %x = math.log %a : {t("9x2")}
    %y = math.log %b : {t("9")}
    """
    + "".join(
        f"%r{n} = linalg.reduce {{ arith.maxnumf }} ins(%x : {t('9x2')}) outs({start} : {t('9')})"
        " dimensions = [1]\n"
        for n, start in enumerate(("%nan", "%y"))
    ),
    "reduce",
)
case(
    "indices_that_wrap",
    [t("7"), t("300"), t("300", "i32")],
    [t("300"), t("300", "i32")],
    generic(
        "i",
        "ii",
        {},
        {"%b": t("300"), "%c": t("300", "i32")},
        f"""%i = linalg.index 0 : index
        %n = arith.index_cast %i : index to i32
        %odd = arith.constant 60001 : i32
        %seven = arith.constant 7 : i32
        %square = arith.muli %n, %n : i32
        %hash = arith.muli %square, %odd : i32
        %quotient = arith.floordivsi %hash, %seven : i32
        %rest = arith.remui %hash, %seven : i32
        %at = arith.index_cast %rest : i32 to index
        %x = tensor.extract %a[%at] : {t("7")}
        linalg.yield %x, %quotient : f32, i32""",
        "%r0, %r1",
    ),
)
case(
    "distances",
    [t("3x5"), t("4x5"), M],
    [M],
    generic(
        "i, j, K",
        ["i, K", "j, K", "i, j"],
        {"%a": t("3x5"), "%b": t("4x5")},
        {"%c": M},
        """%d = arith.subf %e0, %e1 : f32
        %m = math.absf %d : f32
        %s = arith.addf %m, %e2 : f32
        linalg.yield %s : f32""",
    ),
    "generic",
)
case(
    "odd_maps",
    [t("4x4"), t("12"), t("2x2"), M],
    [M],
    generic(
        "i, j",
        ["j, j", "i * 4 + j", "i floordiv 2, j mod 2", "i, j"],
        {"%a": t("4x4"), "%b": t("12"), "%c": t("2x2")},
        {"%d": M},
        "%m = math.fma %e0, %e1, %e2 : f32\n%s = arith.addf %m, %e3 : f32\nlinalg.yield %s : f32",
    ),
    "generic",
)
case(
    "gathers",
    [t("5x4"), t("3x4", "i32"), M],
    [M],
    ZERO
    + "%five = arith.constant 5 : i32\n%c3 = arith.constant 3 : index\n"
    + generic(
        "i, j",
        ["i, j", "i, 0", "i, j"],
        {"%b": t("3x4", "i32"), "%b ": t("3x4", "i32")},
        {"%c": M},
        f"""%j = linalg.index 1 : index
        %flipped = arith.subi %c3, %j : index
        %p = arith.remui %e0, %five : i32
        %q = arith.remui %e1, %five : i32
        %each = arith.index_cast %p : i32 to index
        %row = arith.index_cast %q : i32 to index
        %x = tensor.extract %a[%each, %j] : {t("5x4")}
        %y = tensor.extract %a[%row, %flipped] : {t("5x4")}
        %inside = arith.cmpi ugt, %j, %c0 : index
        %z = scf.if %inside -> f32 {{
          %left = arith.subi %j, %c1 : index
          %w = tensor.extract %a[%c1, %left] : {t("5x4")}
          scf.yield %w : f32
        }} else {{
          scf.yield %zero : f32
        }}
        %m = math.fma %x, %y, %z : f32
        linalg.yield %m : f32""",
    ),
    "gather",
)
case(
    "slices",
    [t("?x6"), t("2x2"), t("5x6")],
    [t("?x3"), t("6"), t("5x6"), t("5x6"), t("?x6"), t("5x6"), t("4x5")],
    f"""{ZERO}%n = tensor.dim %a, %c0 : {t("?x6")}
    %m = affine.apply affine_map<()[s0] -> (s0 ceildiv 2)>()[%n]
    %r0 = tensor.extract_slice %a[0, 1] [%m, 3] [2, 2] : {t("?x6")} to {t("?x3")}
    %r1 = tensor.extract_slice %a[%c1, 0] [1, 6] [1, 1] : {t("?x6")} to {t("6")}
    %r2 = tensor.insert_slice %b into %c[1, 3] [2, 2] [1, 1] : {t("2x2")} into {t("5x6")}
    %r3 = tensor.insert_slice %b into %c[0, 1] [2, 2] [3, 2] : {t("2x2")} into {t("5x6")}
    %r4 = tensor.concat dim(0) %c, %a : ({t("5x6")}, {t("?x6")}) -> {t("?x6")}
    %r5 = tensor.insert %zero into %c[%n, %c1] : {t("5x6")}
    %fill = arith.constant dense<2.5> : {t("4x5")}
    %r6 = tensor.insert_slice %b into %fill[1, 2] [2, 2] [1, 1] : {t("2x2")} into {t("4x5")}""",
    "slice concat scatter pad",
)
case(
    "shapes",
    [t("?x6"), t("")],
    [t("?x2x3"), t("?x3"), t("?x?"), t("?x9"), t("?x7"), t("?", "i32"), t("2"), t("?x2")],
    f"""{ZERO}%n = tensor.dim %a, %c0 : {t("?x6")}
    %r0 = tensor.expand_shape %a [[0], [1, 2]] output_shape [%n, 2, 3]
      : {t("?x6")} into {t("?x2x3")}
    %r1 = tensor.collapse_shape %r0 [[0, 1], [2]] : {t("?x2x3")} into {t("?x3")}
    %six = arith.constant 6 : index
    %sizes = tensor.from_elements %six, %n : tensor<2xindex>
    %r2 = tensor.reshape %a(%sizes) : ({t("?x6")}, tensor<2xindex>) -> {t("?x?")}
    %r3 = tensor.pad %a low[%n, 1] high[0, 2] {{
    ^bb0(%i: index, %j: index):
      tensor.yield %zero : f32
    }} : {t("?x6")} to {t("?x9")}
    %v = tensor.extract %b[] : {t("")}
    %r4 = tensor.pad %a nofold low[0, 1] high[1, 0] {{
    ^bb0(%i: index, %j: index):
      tensor.yield %v : f32
    }} : {t("?x6")} to {t("?x7")}
    %r5 = tensor.generate %n {{
    ^bb0(%i: index):
      %square = arith.muli %i, %i : index
      %e = arith.index_cast %square : index to i32
      tensor.yield %e : i32
    }} : {t("?", "i32")}
    %r6 = tensor.from_elements %v, %zero : {t("2")}
    %r7 = tensor.splat %v[%n] : {t("?x2")}""",
    "reshape pad",
)
case(
    "control_flow",
    [t("?x4"), W, t("", "i1")],
    [W, W, t("", "i32"), t("?x4")],
    f"""{ZERO}%n = tensor.dim %a, %c0 : {t("?x4")}
    %sum, %r3 = scf.for %i = %c0 to %n step %c1 iter_args(%x = %b, %rows = %a)
        -> ({W}, {t("?x4")}) {{
      %row = tensor.extract_slice %a[%i, 0] [1, 4] [1, 1] : {t("?x4")} to {W}
      %y = func.call @twice_plus(%x, %row) : ({W}, {W}) -> {W}
      %more = tensor.insert_slice %y into %rows[%i, 0] [1, 4] [1, 1] : {W} into {t("?x4")}
      scf.yield %y, %more : {W}, {t("?x4")}
    }}
    %flag = tensor.extract %c[] : {t("", "i1")}
    %r0 = scf.if %flag -> {W} {{
      scf.yield %sum : {W}
    }} else {{
      %minus = arith.negf %sum : {W}
      scf.yield %minus : {W}
    }}
    %one = arith.constant 1 : i32
    %limit = arith.constant 100.0 : f32
    %w:2 = scf.while (%x = %b, %count = %one) : ({W}, i32) -> ({W}, i32) {{
      %first = tensor.extract %x[%c0] : {W}
      %size = math.absf %first : f32
      %goes = arith.cmpf olt, %size, %limit : f32
      scf.condition(%goes) %x, %count : {W}, i32
    }} do {{
    ^bb0(%x: {W}, %count: i32):
      %y = func.call @twice_plus(%x, %b) : ({W}, {W}) -> {W}
      %next = arith.addi %count, %one : i32
      scf.yield %y, %next : {W}, i32
    }}
    %r1 = tensor.cast %w#0 : {W} to {W}
    %r2 = tensor.from_elements %w#1 : {t("", "i32")}""",
    "for if while",
    f"""func.func private @twice_plus(%x: {W}, %y: {W}) -> {W} {{
      %twice = arith.addf %x, %x : {W}
      %z = arith.addf %twice, %y : {W}
      return %z : {W}
    }}
    """,
)
case(
    "constants",
    [W],
    [W, t("2x3"), t("11", "i1"), t("2", "f16"), t("3", "i8"), t("3", "i32")],
    f"""%k = arith.constant dense_resource<weights> : {W}
    %r0 = arith.mulf %a, %k : {W}
    %r1 = arith.constant dense<[[1.5, -2.0e-3, 0x7F800000], [0x7FC00000, 0.0, -0.0]]> : {t("2x3")}
    %r2 = arith.constant dense<"0x0506"> : {t("11", "i1")}
    %r3 = arith.constant dense<"0x003C"> : {t("2", "f16")}
    %r4 = arith.constant dense<[-128, 255, 3]> : {t("3", "i8")}
    %small = arith.constant dense<[-8, 7, -1]> : {t("3", "i4")}
    %r5 = arith.extui %small : {t("3", "i4")} to {t("3", "i32")}""",
    "mul",
    """{-# dialect_resources: { builtin: {
      weights: "0x040000000000803F000000C0000040400000003F" } } #-}
    """,
)


def scalar_ops(name, element, lines, result=None):
    """One output for each line, which computes %r from the elements %x and %y of two inputs."""
    given, out = t("40", element), t("40", result or element)
    body = ""
    for n, line in enumerate(lines):
        text = re.sub(r"%x\b", "%e0", re.sub(r"%y\b", "%e1", line))
        text = (text if "=" in text else f"%r = {text}") + ("" if ":" in text else f" : {element}")
        body += f"%o{n} = tensor.empty() : {out}\n"
        last = f"\nlinalg.yield %r : {result or element}"
        body += generic(
            "i", "iii", {"%a": given, "%b": given}, {f"%o{n}": out}, text + last, f"%r{n}"
        )
    case(name, [given, given], [out] * len(lines), body)


def binary(dialect, names):
    return [f"{dialect}.{name} %x, %y" for name in names.split()]


def unary(dialect, names):
    return [f"{dialect}.{name} %x" for name in names.split()]


_PREDICATES = [x + y for x in "ou" for y in ("eq", "gt", "ge", "lt", "le", "ne")]
_PREDICATES += ["false", "ord", "uno", "true"]
_ROOT = "%n = math.sqrt %x : f32\n%m = math.log %y : f32\n%r = "  # About half of these are NaN.
scalar_ops(
    "float_ops",
    "f32",
    binary("arith", "addf subf mulf divf remf")
    + binary("math", "powf atan2 copysign")
    + unary("math", "exp2 expm1 log2 log10 log1p rsqrt cbrt erf erfc round roundeven trunc ceil")
    + unary("math", "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh")
    + [f"{_ROOT}arith.{x} %n, %m : f32" for x in ("maximumf", "minimumf", "maxnumf", "minnumf")]
    + [
        f"%z = arith.constant 0.5 : f32\n%n = math.log %x : f32\n%p = arith.cmpf {test} : f32\n"
        f"%r = arith.select %p, {options} : f32"
        for test in ("ugt, %n, %z", "ogt, %n, %z", "ole, %z, %n", "ult, %n, %z")
        for options in ("%n, %z", "%z, %n")
    ],
)
scalar_ops(
    "float_comparisons",
    "f32",
    [f"{_ROOT}arith.cmpf {predicate}, %n, %m : f32" for predicate in _PREDICATES]
    + [f"{_ROOT}math.{name} %m : f32" for name in ("isnan", "isfinite")],
    "i1",
)
_ODD = "%one = arith.constant 1 : i8\n%d = arith.ori %y, %one : i8\n%r = "
_SMALL = "%seven = arith.constant 7 : i8\n%d = arith.andi %y, %seven : i8\n%r = "
scalar_ops(
    "integer_ops",
    "i8",
    binary("arith", "addi subi muli andi ori xori maxsi minsi maxui minui")
    + unary("math", "absi ctpop ctlz cttz")
    + [f"{_ODD}arith.{x} %x, %d : i8" for x in ("divsi", "divui", "remsi", "remui")]
    + [f"{_ODD}arith.{x} %x, %d : i8" for x in ("floordivsi", "ceildivsi", "ceildivui")]
    + [f"{_SMALL}arith.{x} %x, %d : i8" for x in ("shli", "shrsi", "shrui")]
    + [f"%low, %r = arith.{x}_extended %x, %y : i8" for x in ("mulsi", "mului")]
    + [
        f"%p = arith.trunci %x : i8 to {kind}\n%q = math.{name} %p : {kind}\n"
        f"%r = arith.extui %q : {kind} to i8"
        for name in ("ctlz", "cttz")
        for kind in ("i1", "i4")
    ]
    + [
        f"%p = arith.trunci %x : i8 to i1\n%r = arith.{x} %p : i1 to i8" for x in ("extsi", "extui")
    ],
)
scalar_ops(
    "integer_comparisons",
    "i8",
    [f"arith.cmpi {x}, %x, %y" for x in ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "uge")],
    "i1",
)
scalar_ops(
    "conversions",
    "i8",
    [f"arith.{name} %x : i8 to f32" for name in ("sitofp", "uitofp")]
    + [
        "%w = arith.extui %x : i8 to i32\n%r = arith.bitcast %w : i32 to f32",
        "%w = arith.sitofp %x : i8 to f32\n%v = math.sin %w : f32\n"
        "%h = arith.truncf %v : f32 to f16\n%r = arith.extf %h : f16 to f32",
        "%w = arith.sitofp %x : i8 to f16\n%v = arith.mulf %w, %w : f16\n"
        "%r = arith.extf %v : f16 to f32",
        "%w = arith.uitofp %x : i8 to f32\n%v = arith.fptoui %w : f32 to i8\n"
        "%r = arith.sitofp %v : i8 to f32",
    ],
    "f32",
)
