"""Notes that DeepSpeed trains the model, since its collectives are changed in its settings and not in code.

An import shows nothing: other libraries import DeepSpeed wherever it is installed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from marey._record.session import Session

_ENGINE_MODULE = "deepspeed.runtime.engine"


def attach(session: Session) -> None:
    is_noted = False

    def around_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_noted
        if not is_noted and session.is_recording:
            is_noted = True
            with session.sparing_the_job("DeepSpeed's version"):
                session.native.add_version("deepspeed", str(sys.modules["deepspeed"].__version__))
        return step(*args, **kwargs)

    session.when_imported(
        _ENGINE_MODULE, lambda: session.wrap(sys.modules[_ENGINE_MODULE].DeepSpeedEngine, "step", around_step)
    )
