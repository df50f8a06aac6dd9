"""Keeping marey out of sight of torch.compile, torch.export, FX and TorchScript."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def is_compiling() -> bool:
    """Whether Dynamo is reading this code. There marey's calls vanish, rather than break the graph."""
    compiler: Any = sys.modules.get("torch.compiler")
    # Another thread may be halfway through importing that module.
    return hasattr(compiler, "is_dynamo_compiling") and bool(compiler.is_dynamo_compiling())


def is_tracing() -> bool:
    """Whether this thread runs the job's code for any tracer, and not to train."""
    if is_compiling():
        return True
    torch: Any = sys.modules.get("torch")
    try:
        modes = torch._C._TorchDispatchModeKey
        return bool(
            torch._C._is_tracing()
            or torch._C._get_dispatch_mode(modes.PROXY)
            or torch._C._get_dispatch_mode(modes.FAKE)
            or _is_tracing_symbolically()
        )
    except AttributeError:  # torch is not imported, or only halfway
        return False


def _is_tracing_symbolically() -> bool:
    fx: Any = sys.modules.get("torch.fx._symbolic_trace")
    if hasattr(fx, "_get_is_fx_tracing"):
        return bool(fx._get_is_fx_tracing())
    # Older versions keep one flag for all threads.
    return bool(fx._is_fx_tracing_flag)


def disguise(wrapper: Callable[..., Any], function: Function) -> Function:
    """A copy of `wrapper` that tracers take for `function`. The wrapper must use no global names.

    TorchScript and FX look for a function's names in its wrapper's globals. torch.compile keeps its graphs by code
    object, and would take each function that shares one for a recompilation.
    """
    names = getattr(function, "__globals__", wrapper.__globals__)
    copy = types.FunctionType(wrapper.__code__.replace(), names, closure=wrapper.__closure__)
    return cast(Function, functools.wraps(function)(copy))


def scripted_as(replacement: Callable[..., Any]) -> Callable[[Function], Function]:
    """Makes TorchScript compile `replacement` where the job calls the decorated function."""

    def decorate(function: Function) -> Function:
        vars(function)["__prepare_scriptable__"] = lambda: replacement
        return function

    return decorate


def run_by_compiler(function: Function) -> Function:
    """Has torch.compile call a function as it reads the caller, and leave it out of the compiled code.

    This is `torch.compiler.assume_constant_result`, without its import of the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def hide_from_compiler(function: Function, *, with_callees: bool = True) -> Function:
    """Keep torch.compile from compiling a hook, or what it calls, when eager code under a compiled frame runs it.

    `torch.compiler.disable` would do, but it imports the compiler, which takes seconds.
    """
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        frames: Any = sys.modules["torch"]._C._dynamo.eval_frame
        actions = frames._FrameAction
        for_callees = actions.SKIP if with_callees else actions.DEFAULT
        strategy = frames._FrameExecStrategy(actions.SKIP, for_callees)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function
