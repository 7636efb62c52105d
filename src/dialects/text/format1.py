"""Migration from format 1, whose `llvm` stage had ops of nnopt's own, to upstream's ops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from xdsl.context import Context
from xdsl.dialects import gpu, llvm
from xdsl.dialects.builtin import (
    FloatAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    UnitAttr,
    i64,
)
from xdsl.ir import Attribute, Dialect, Operation
from xdsl.irdl import (
    IRDLOperation,
    base,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    var_operand_def,
    var_result_def,
)
from xdsl.rewriter import Rewriter

from nnopt.dialects import gpux, llvmx, nvvmx
from nnopt.dialects.diagnostics import Diagnostic, DiagnosticError
from nnopt.dialects.dots import DotFunction
from nnopt.dialects.stages import Stage

_DIALECTS = ("llvmx", "nvvmx")
_TYPED = "attr-dict `:` functional-type(operands, results)"


def register_dialects(context: Context) -> None:
    """The old ops are defined only if a file has one."""
    for name in _DIALECTS:
        context.register_dialect(name, lambda name=name: _dialect(name))  # type: ignore[misc]


@cache
def _dialect(name: str) -> Dialect:
    text, number = prop_def(StringAttr), prop_def(base(IntegerAttr) | base(FloatAttr))
    ops: dict[str, tuple[str, dict[str, object]]] = {
        "llvmx.fcmp": (f"$predicate operands {_TYPED}", {"predicate": text}),
        "llvmx.select": (f"operands {_TYPED}", {}),
        "llvmx.uitofp": ("operands attr-dict `:` type(operands) `to` type(results)", {}),
        "llvmx.extractelement": (f"operands {_TYPED}", {}),
        "llvmx.lane_pointers": (f"$element_type operands {_TYPED}", {"element_type": prop_def()}),
        "llvmx.dot": (
            f"$factors (`short_pairs` $short_pairs^)? operands {_TYPED}",
            {"factors": text, "short_pairs": opt_prop_def(UnitAttr)},
        ),
        "llvmx.call_indirect": (f"$callee `(` $args `)` {_TYPED}", {"callee": operand_def()}),
        "llvmx.filled": (
            "$sym_name `,` $count `,` $value attr-dict",
            {"sym_name": text, "count": prop_def(IntegerAttr), "value": number},
        ),
        "nvvmx.shared": (
            "$global_name `,` qualified($array) attr-dict `:` type(results)",
            {"global_name": text, "array": prop_def(llvm.LLVMArrayType)},
        ),
        "nvvmx.cmpxchg": (f"operands {_TYPED}", {}),
    }

    def define(op: str, syntax: str, fields: dict[str, object]) -> type[Operation]:
        fields |= {"args": var_operand_def()} if "operands" in syntax else {}
        fields |= {"outputs": var_result_def()} if "results" in syntax else {}
        members = {"name": op, "assembly_format": syntax, **fields}
        return irdl_op_definition(type(op, (IRDLOperation,), members))

    return Dialect(name, [define(op, *parts) for op, parts in ops.items() if op.startswith(name)])


def upgrade(module: ModuleOp) -> None:
    """A module that has nothing of format 1 stays as it is."""
    if Stage.of(module) < Stage.GPU:
        return
    definitions: dict[str, Operation] = {}
    for op in list(module.walk()):
        if isinstance(op, gpu.FuncOp) and op.properties.pop("kernel", None) is not None:
            op.attributes[gpux.KERNEL_ATTRIBUTE] = UnitAttr()
        elif isinstance(op, llvm.FuncOp):
            if isinstance(threads := op.attributes.get(nvvmx.BLOCK_SIZE), IntegerAttr):
                nvvmx.mark_as_kernel(op, threads.value.data)
        elif op.dialect_name() in _DIALECTS:
            try:
                op.verify()
                Rewriter.replace_op(op, _upgraded(op, definitions))
            except Exception as error:
                raise DiagnosticError(Diagnostic.about(op, "is damaged")) from error
    module.body.block.add_ops(definitions.values())


def _upgraded(op: Any, definitions: dict[str, Operation]) -> Operation | Sequence[Operation]:
    def same(kind: type[Operation], **properties: Attribute) -> Operation:
        return kind.create(
            operands=op.operands, result_types=op.result_types, properties=properties
        )

    match op.name.partition(".")[2]:
        case "fcmp":
            code = llvm.FCmpPredicateFlag(op.predicate.data).to_int()
            return same(llvmx.FCmpOp, predicate=IntegerAttr(code, i64))
        case "select":
            return same(llvmx.SelectOp)
        case "uitofp":
            return same(llvmx.UIToFPOp)
        case "extractelement":
            return same(llvmx.ExtractElementOp)
        case "lane_pointers":
            indices = llvmx.GEPOp.BY_ONE_OPERAND
            return same(llvmx.GEPOp, elem_type=op.element_type, rawConstantIndices=indices)
        case "dot":  # A declaration is enough, as `select-dots` replaces every call.
            dot = DotFunction(tuple(op.factors.data.split()), op.short_pairs is not None)
            name, result = (
                dot.symbol(*map(llvmx.type_suffix, op.operand_types[:2])),
                op.result_types[0],
            )
            signature = llvm.LLVMFunctionType(op.operand_types, result)
            definitions[name] = llvm.FuncOp(name, signature, llvm.LinkageAttr("external"))
            return llvm.CallOp(name, *op.operands, return_type=result)
        case "call_indirect":
            return llvmx.call_pointer(op.callee, op.args, op.result_types[0])
        case "filled":
            return llvmx.filled_array(op.sym_name.data, op.value, op.count.value.data)
        case "shared":
            name = op.global_name.data
            definitions[name], pointer = nvvmx.shared_array(name, op.array)
            return pointer
    return llvmx.CompareExchangeOp.of(op.operands)
