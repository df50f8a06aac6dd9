"""Keeping torch.compile away from the hooks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def hide_from_compiler(function: Function, *, with_callees: bool = True) -> Function:
    """Keep torch.compile from compiling a hook, or what it calls, when eager code under a compiled frame runs it.

    `torch.compiler.disable` would do, but it imports the compiler, which takes seconds.
    """
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        frames: Any = sys.modules["torch"]._C._dynamo.eval_frame
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function
