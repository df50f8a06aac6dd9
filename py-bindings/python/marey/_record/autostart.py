"""Under `marey record` or MAREY_RECORD, decides which processes are ranks, and starts recording in those.

Launchers, loader workers and compile workers import torch too. A rank is a process that joins a process group, builds
an optimizer, iterates a DataLoader or calls `marey.step`; its recording starts there.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from marey._native import Error
from marey._record import injection, patching
from marey._record.failures import tell
from marey._record.forks import go_on_in_daemon
from marey._record.import_hooks import when_imported
from marey._record.lineage import join_lineage, name_of_this_process
from marey._record.session import Session
from marey._record.settings import FOLDER_VARIABLE, Settings, is_disabled, settings_from_variables
from marey._record.sources import start_session
from marey._record.targets import Targets

SETTINGS_VARIABLE = "MAREY_SETTINGS"
# Names a process that has joined a group. Its children do not record, but a program that replaces it does.
_RANK_VARIABLE = "MAREY_RANK_PROCESS"

# None while this process is not to start a recording.
_settings: Settings | None = None
_targets: Targets | None = None
_started_in_pid: int | None = None


def environment_for(settings: Settings) -> dict[str, str]:
    """The environment in which every Python process calls `arm` as it starts, and CUDA loads marey into any other."""
    python_path = os.path.join(os.path.dirname(__file__), "bootstrap")
    if os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + os.environ["PYTHONPATH"]
    environment = {**os.environ, **injection.variables()}
    environment |= {"PYTHONPATH": python_path, SETTINGS_VARIABLE: settings.to_json()}
    environment.pop(_RANK_VARIABLE, None)
    return environment


def arm() -> None:
    """Watches for the signs that this process is a rank."""
    global _settings, _targets
    if _settings is not None or is_disabled() or _is_child_of_a_rank():
        return
    _settings = _settings_in_environment()
    if _settings is not None:
        join_lineage()
        _targets = Targets(_settings, before_step=start)
        when_imported("torch", _watch_torch)


def start() -> None:
    """Starts recording, at a sign that this process is a rank. It does nothing unless armed, or a second time."""
    global _started_in_pid
    go_on_in_daemon()
    if _settings is None or _started_in_pid == os.getpid() or Session.current is not None or _is_helper():
        return
    _started_in_pid = os.getpid()
    start_session(_settings, _attach_targets, is_automatic=True)


def give_way_to(folder: str) -> None:
    """A script that records itself may go on to read its folder, so it must behave as without `marey record`."""
    session = Session.current
    if session is not None and not session.is_automatic:
        return
    if session is None and _settings is None:
        return
    _disarm()
    if _targets is not None:
        _targets.remove()
    tell(f"the script calls marey.record() itself, so its options apply from here, and its trace is in {folder}")
    if session is not None:
        session.close(discard=not session.steps.has_finished_step)


def _settings_in_environment() -> Settings | None:
    if SETTINGS_VARIABLE in os.environ:
        return Settings.from_json(os.environ[SETTINGS_VARIABLE])
    if not os.environ.get(FOLDER_VARIABLE):
        return None
    try:
        return settings_from_variables()
    except Error as error:
        tell(f"{FOLDER_VARIABLE} is ignored and the job runs unrecorded, because of a MAREY_ variable: {error}")
        _disarm()
        return None


def _attach_targets(session: Session) -> None:
    if _targets is not None:
        _targets.report_to(session)


def _disarm() -> None:
    """Keeps this process, and all that it starts, from starting a recording."""
    global _settings
    _settings = None
    os.environ.pop(SETTINGS_VARIABLE, None)
    os.environ.pop(FOLDER_VARIABLE, None)


def _is_child_of_a_rank() -> bool:
    return _RANK_VARIABLE in os.environ and os.environ[_RANK_VARIABLE] != name_of_this_process()


def _is_helper() -> bool:
    """A loader's worker, or a spawned process that is still re-running its parent's top-level code."""
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        return True
    processes = sys.modules.get("multiprocessing.process")
    return processes is not None and getattr(processes.current_process(), "_inheriting", False)


def _watch_torch() -> None:
    torch = sys.modules["torch"]
    injection.withdraw()
    try:
        patching.wrap(torch.optim.Optimizer, "__init__", _calling_first(start))
        patching.wrap(torch.utils.data.DataLoader, "__iter__", _calling_first(start))
        if torch.distributed.is_available():
            # Every way to make a group ends here, however `init_process_group` was imported.
            c10d = torch.distributed.distributed_c10d
            patching.wrap(c10d, "_new_process_group_helper", _calling_first(_on_joining_group))
        patching.wrap(torch.multiprocessing.ProcessContext, "__init__", _calling_first(_on_launching_ranks))
    except AttributeError as error:
        tell(f"this torch may go unrecorded ({error}); use `with marey.record(...)` in the script")


def _calling_first(action: Callable[[], None]) -> patching.Around:
    is_compiling = sys.modules["torch"].compiler.is_compiling

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            action()
        return original(*args, **kwargs)

    return around


def _on_joining_group() -> None:
    global _settings
    start()
    # The children of a rank inherit its number and are no ranks, even the checkpoint writer that has a group.
    if Session.current is not None:
        _settings = None
        os.environ[_RANK_VARIABLE] = name_of_this_process()


def _on_launching_ranks() -> None:
    """A launcher is no rank, though it may have built an optimizer or tried its loader first."""
    global _started_in_pid
    session = Session.current
    if _settings is not None and session is not None and session.is_automatic:
        session.close(discard=not session.steps.has_finished_step)
        _started_in_pid = None
