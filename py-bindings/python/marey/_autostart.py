"""Under `marey record`, decides which processes are ranks, and starts recording in those.

Launchers, loader workers and compile workers import torch too. A rank is a process that joins a process group, builds
an optimizer, iterates a DataLoader or calls `marey.step`; its recording starts there.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from marey._imports import when_imported
from marey._session import Session, tell
from marey._settings import Settings, is_disabled

SETTINGS_VARIABLE = "MAREY_SETTINGS"

_settings: Settings | None = None
_started_in: int | None = None


def environment_for(settings: Settings) -> dict[str, str]:
    bootstrap = os.path.join(os.path.dirname(__file__), "_bootstrap")
    path = os.pathsep.join(filter(None, [bootstrap, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, SETTINGS_VARIABLE: json.dumps(dataclasses.asdict(settings))}


def arm() -> None:
    global _settings
    if SETTINGS_VARIABLE in os.environ and not is_disabled():
        _settings = Settings(**json.loads(os.environ[SETTINGS_VARIABLE]))
        when_imported("torch", _watch_torch)


def start() -> None:
    """Does nothing outside `marey record`, or a second time."""
    global _started_in
    if _settings is None or _started_in == os.getpid() or Session.current is not None or _is_loader_worker():
        return
    _started_in = os.getpid()
    try:
        Session(_settings)
    except Exception as error:
        tell(f"the job runs unrecorded: {error}")


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _watch_torch() -> None:
    torch = sys.modules["torch"]
    try:
        _start_before(torch.optim.Optimizer, "__init__")
        _start_before(torch.utils.data.DataLoader, "__iter__")
        if torch.distributed.is_available():
            # Every way to make a group ends here, however `init_process_group` was imported.
            _start_before(torch.distributed.distributed_c10d, "_new_process_group_helper")
    except AttributeError as error:
        tell(f"this torch may go unrecorded ({error}); use `with marey.record(...)` in the script")


def _start_before(owner: Any, name: str) -> None:
    original: Callable[..., Any] = getattr(owner, name)
    is_compiling = sys.modules["torch"].compiler.is_compiling

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            start()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)
