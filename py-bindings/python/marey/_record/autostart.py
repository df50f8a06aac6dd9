"""Under `marey record` or MAREY_RECORD, decides which processes are ranks, and starts recording in those.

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

from marey._native import Error
from marey._record.endings import go_on_in_daemon
from marey._record.failures import reraise_if_the_jobs, tell
from marey._record.import_hooks import when_imported
from marey._record.lineage import join_lineage, name_of_this_process
from marey._record.session import Session
from marey._record.settings import FOLDER_VARIABLE, Settings, is_disabled
from marey._record.targets import Targets

SETTINGS_VARIABLE = "MAREY_SETTINGS"
# Names a process that has joined a group. Its children do not record, but a program that replaces it does.
_RANK_VARIABLE = "MAREY_RANK_PROCESS"

_settings: Settings | None = None
_targets: Targets | None = None
_started_in: int | None = None


def environment_for(settings: Settings) -> dict[str, str]:
    bootstrap = os.path.join(os.path.dirname(__file__), "bootstrap")
    path = os.pathsep.join(filter(None, [bootstrap, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, SETTINGS_VARIABLE: json.dumps(dataclasses.asdict(settings))}
    environment.pop(_RANK_VARIABLE, None)
    return environment


def arm() -> None:
    global _settings, _targets
    if _settings is not None or is_disabled():
        return
    if _RANK_VARIABLE in os.environ and os.environ[_RANK_VARIABLE] != name_of_this_process():
        return
    if SETTINGS_VARIABLE in os.environ:
        _settings = Settings(**json.loads(os.environ[SETTINGS_VARIABLE]))
    elif os.environ.get(FOLDER_VARIABLE):
        try:
            _settings = Settings.from_variables()
        except Error as error:
            tell(f"{FOLDER_VARIABLE} is ignored and the job runs unrecorded, because of a MAREY_ variable: {error}")
            _disarm()
    if _settings is not None:
        join_lineage()
        _targets = Targets(_settings, start)
        when_imported("torch", _watch_torch)


def start() -> None:
    """Does nothing outside `marey record`, or a second time."""
    global _started_in
    go_on_in_daemon()
    if _settings is None or _started_in == os.getpid() or Session.current is not None or _is_helper():
        return
    _started_in = os.getpid()
    try:
        Session(_settings, _report_targets, is_automatic=True)
    except Exception as error:
        reraise_if_the_jobs(error)
        tell(f"the job runs unrecorded: {error}")


def _report_targets(session: Session) -> None:
    if _targets is not None:
        _targets.report_to(session)


def give_way_to(folder: str) -> None:
    """A script that records itself may go on to read its folder, so it must behave as without `marey record`."""
    session = Session.current
    if session is not None and not session.is_automatic:
        return
    settings = _settings if session is None else session.settings
    if settings is not None:
        _disarm()
        if _targets is not None:
            _targets.remove()
        tell(f"the script calls marey.record() itself, so its options apply from here, and its trace is in {folder}")
    if session is not None:
        session.close(discard=not session.has_finished_step)


def _disarm() -> None:
    """For this process and all that it starts."""
    global _settings
    _settings = None
    os.environ.pop(SETTINGS_VARIABLE, None)
    os.environ.pop(FOLDER_VARIABLE, None)


def _is_helper() -> bool:
    """A loader's worker, or a spawned process that is still re-running its parent's top-level code."""
    data, processes = sys.modules.get("torch.utils.data"), sys.modules.get("multiprocessing.process")
    is_worker = data is not None and data.get_worker_info() is not None
    return is_worker or (processes is not None and getattr(processes.current_process(), "_inheriting", False))


def _join_group() -> None:
    global _settings
    start()
    # The children of a rank inherit its number and are no ranks, even the checkpoint writer that has a group.
    if Session.current is not None:
        _settings = None
        os.environ[_RANK_VARIABLE] = name_of_this_process()


def _launch_ranks() -> None:
    """A launcher may have built an optimizer or tried its loader first."""
    global _started_in
    if _settings is not None and (session := Session.current) is not None and session.is_automatic:
        session.close(discard=not session.has_finished_step)
        _started_in = None


def _watch_torch() -> None:
    torch = sys.modules["torch"]
    try:
        _call_before(torch.optim.Optimizer, "__init__", start)
        _call_before(torch.utils.data.DataLoader, "__iter__", start)
        if torch.distributed.is_available():
            # Every way to make a group ends here, however `init_process_group` was imported.
            _call_before(torch.distributed.distributed_c10d, "_new_process_group_helper", _join_group)
        _call_before(torch.multiprocessing.ProcessContext, "__init__", _launch_ranks)
    except AttributeError as error:
        tell(f"this torch may go unrecorded ({error}); use `with marey.record(...)` in the script")


def _call_before(owner: Any, name: str, action: Callable[[], None]) -> None:
    original: Callable[..., Any] = getattr(owner, name)
    is_compiling = sys.modules["torch"].compiler.is_compiling

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            action()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)
