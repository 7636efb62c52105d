"""Defining a schedule primitive outside nnopt."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from xdsl.utils.exceptions import VerifyException

from nnopt.errors import ModelError, UsageError
from nnopt.lowering.schedules.primitives.core import PRIMITIVES, ScheduleState, parameters_of
from nnopt.support import plugins

Function = TypeVar("Function", bound=Callable[..., None])


def define_primitive(function: Function) -> Function:
    """Let schedules name a function, which takes a `ScheduleState` and then axes and numbers."""
    _check_signature(function)
    name = function.__name__
    if name in PRIMITIVES:
        raise UsageError(f"the primitive name '{name}' is built in")

    @wraps(function)
    def checked(state: ScheduleState, *args: Any) -> None:
        try:
            function(state, *args)
        except MemoryError:
            raise
        except Exception as error:
            raise ModelError(plugins.explain(error)) from error
        try:
            state.kernel.verify()
        except (VerifyException, ValueError) as error:
            reason = str(error).partition("\n")[0]
            place = plugins.place_of(function)
            raise ModelError(f"it leaves an invalid kernel: {reason} ({place})") from error

    plugins.registry().define("primitive", name).primitives[name] = checked
    return function


def _check_signature(function: object) -> None:
    """A schedule gives only names and whole numbers, and gives them by position."""
    usage = "a primitive is a function such as `def name(state, axis: str, factor: int)`"
    if not inspect.isfunction(function) or not function.__name__.isidentifier():
        raise UsageError(f"{usage}, not {function!r}")
    signature, types = parameters_of(function)
    if not signature.parameters:
        raise UsageError(usage)
    for x in list(signature.parameters.values())[1:]:
        if types.get(x.name) not in (str, int) or x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD):
            raise UsageError(f"{usage}: '{x.name}' must be positional, and annotated str or int")
