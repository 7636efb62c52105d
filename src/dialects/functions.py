"""Modules with several functions.

A model is one function, with the attributes of its module. So a pass sees each function in a module
of its own, and lowering gives each public function a nested module that has its name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop, nn
from nnopt.dialects.diagnostics import Diagnostic, DiagnosticError, inherit_position, position_of
from nnopt.dialects.stages import Stage
from nnopt.errors import ModelError, UsageError

MAIN = "main"

MAX_INLINED_OPS = 1_000_000

Function = func.FuncOp | ModuleOp


def functions_of(module: ModuleOp) -> dict[str, Function]:
    """List the functions that have a body, and the nested modules, by their names."""
    found: dict[str, Function] = {}
    for op in module.ops:
        if isinstance(op, ModuleOp) or (isinstance(op, func.FuncOp) and op.body.blocks):
            found[op.sym_name.data if op.sym_name else str(len(found))] = op
    return found


def modules_in(module: ModuleOp) -> list[ModuleOp]:
    """List a module and all that are nested in it."""
    nested = (x for op in module.ops if isinstance(op, ModuleOp) for x in modules_in(op))
    return [module, *nested]


def is_one_model(module: ModuleOp) -> bool:
    """Whether passes and code generators can take the module as it is."""
    if any(isinstance(op, ModuleOp) for op in module.ops):
        return False
    count = sum(isinstance(op, func.FuncOp) for op in module.ops)
    return count == len(functions_of(module)) == 1 if count else Stage.of(module) > Stage.NN


def _public(functions: Mapping[str, Function]) -> list[str]:
    """`@main` always counts, so that it is the one that runs both before and after lowering."""
    private = StringAttr("private")
    hidden = {x for x, op in functions.items() if op.properties.get("sym_visibility") == private}
    return [x for x in functions if x not in hidden or x == MAIN] or list(functions)


def keep_one(module: ModuleOp, name: str | None = None) -> None:
    """Reduce a module to one model: the named function, or `@main`, or the only public one."""
    functions = functions_of(module)
    public = _public(functions)
    if name is None and not functions:
        return
    if name is None and MAIN not in functions and len(public) > 1:
        raise UsageError(
            f"the module has the functions {_listed(public)}, and none is called @{MAIN}; "
            "choose one with --signature NAME"
        )
    name = (MAIN if MAIN in functions else public[0]) if name is None else name.removeprefix("@")
    if name not in functions:
        others = f"it has {_listed(list(functions))}" if functions else "it has been lowered"
        raise UsageError(f"the module has no function @{name} to choose; {others}")
    if isinstance(chosen := functions[name], func.FuncOp):
        _inline_calls(chosen, functions)
    for op in list(module.ops):
        if isinstance(op, Function) and op is not chosen:
            module.body.block.erase_op(op)
    if isinstance(chosen, ModuleOp):
        module.attributes |= chosen.attributes
        Rewriter.inline_block(chosen.body.block, InsertPoint.before(chosen))
        module.body.block.erase_op(chosen)
        keep_one(module)


def _listed(names: list[str]) -> str:
    return ", ".join(f"@{name}" for name in names)


def separate(module: ModuleOp) -> None:
    """Prepare for lowering: inline calls, and nest each public function if there are several."""
    functions = functions_of(module)
    public = _public(functions)
    if len(public) == 1 and not isinstance(functions[public[0]], ModuleOp):
        keep_one(module, public[0])
        return
    for function in map(functions.get, public):
        if isinstance(function, ModuleOp):
            separate(function)
        elif function is not None:
            _inline_calls(function, functions)
    for op in [x for x in module.ops if isinstance(x, func.FuncOp)]:
        if op.sym_name.data in public:
            nested = ModuleOp([], module.attributes, op.sym_name)
            module.body.block.insert_op_before(nested, op)
            nested.body.block.add_op(module.body.block.detach_op(op))
        else:
            module.body.block.erase_op(op)


def for_each(module: ModuleOp, action: Callable[[ModuleOp], object]) -> None:
    """Call `action` with each model in a module that is, for the time being, outermost."""
    if is_one_model(module):
        action(module)
        return
    for name, function in functions_of(module).items():
        position = position_of(function)
        try:
            with _apart(function, module) as alone:
                for_each(alone, action) if alone is function else action(alone)
                for program in (x for x in alone.ops if isinstance(x, loop.ProgramOp)):
                    program.sym_name = StringAttr(name)
        except DiagnosticError:
            raise
        except ModelError as error:
            raise DiagnosticError(Diagnostic("error", f"in @{name}: {error}", position)) from error


@contextmanager
def _apart(function: Function, module: ModuleOp) -> Iterator[ModuleOp]:
    """A function takes along declarations of those that it calls, so that it still verifies."""
    following = function.next_op
    place = InsertPoint.before(following) if following else InsertPoint.at_end(module.body.block)
    module.body.block.detach_op(function)
    if isinstance(function, ModuleOp):
        alone = function
    else:
        called = {op.callee.string_value() for op in _calls_in(function)}
        callees = (
            x for x in module.ops if isinstance(x, func.FuncOp) and x.sym_name.data in called
        )
        declared = [func.FuncOp(x.sym_name.data, x.function_type, Region()) for x in callees]
        alone = ModuleOp([function, *declared], module.attributes)
    try:
        yield alone
    finally:
        # A pass may have put another function in its place.
        kept = [alone] if alone is function else functions_of(alone).values()
        for op in kept:
            Rewriter.insert_op(op if op is alone else alone.body.block.detach_op(op), place)


def _calls_in(op: Operation) -> list[func.CallOp]:
    return [inner for inner in op.walk() if isinstance(inner, func.CallOp)]


def _inline_calls(function: func.FuncOp, functions: Mapping[str, Function]) -> None:
    pending = [(call, [function]) for call in _calls_in(function)]
    bound = nn.symbols_bound_in(function)
    inputs = (x.type for x in function.args if isinstance(x.type, nn.TensorType))
    bound |= index.symbols(*(size for tensor in inputs for size in tensor.shape))
    budget = MAX_INLINED_OPS
    while pending:
        call, callers = pending.pop()
        callee = functions.get(call.callee.string_value())
        if not isinstance(callee, func.FuncOp) or len(callee.body.blocks) != 1:
            raise _refusal(call, "which needs a body of one block")
        if callee in callers:
            raise _refusal(call, "which is recursive; write a loop with nn.for or nn.while")
        values: dict[SSAValue, SSAValue] = dict(zip(callee.args, call.arguments, strict=True))
        *body, last = callee.body.block.ops
        copies = [op.clone(values) for op in body]
        for original, copy in zip(_within(body), _within(copies), strict=True):
            inherit_position(copy, [original])
            if isinstance(copy, func.CallOp):
                pending.append((copy, [*callers, callee]))
            for symbol in nn.symbols_bound(copy):
                if symbol in bound:
                    size = index.symbol(symbol)
                    raise _refusal(call, f"which would bind the size {size} a second time")
                bound.add(symbol)
            budget -= 1
        if budget < 0:
            raise _refusal(call, f"which takes the model past {MAX_INLINED_OPS:,} ops")
        Rewriter.replace_op(call, copies, [values[x] for x in last.operands])


def _within(ops: list[Operation]) -> Iterator[Operation]:
    return (inner for op in ops for inner in op.walk())


def _refusal(call: func.CallOp, reason: str) -> DiagnosticError:
    return DiagnosticError(Diagnostic.about(call, f"cannot inline {call.callee}, {reason}"))
