"""A Ray cluster on this machine, which listens only on loopback and contacts nobody.

Ray takes the settings for that from its environment, and reads some of them when it is imported. The caller may have
imported Ray already, and its environment is not marey's to change. So a process of its own, the driver, starts the
cluster and passes the tasks on.
"""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import os
import signal
import site
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from marey._analysis import ray_tasks
from marey._native import Error

# Its arguments are the connection's descriptor and the caller's `sys.path`.
_DRIVER_CODE = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_STANDARD_ERROR = 2

_lock = threading.Lock()
_driver: _Driver | None = None


def run(is_import: bool, tasks: list[bytes]) -> list[bytes]:
    """The cluster starts at the first call, and stays until this process ends or a call is interrupted."""
    global _driver
    with _lock:
        if _driver is None or not _driver.is_usable():
            _driver = _Driver()
        return _driver.run(is_import, tasks)


class _Driver:
    """The caller's end of the driver process."""

    def __init__(self) -> None:
        self._owner_pid = os.getpid()
        self._connection, drivers_end = multiprocessing.Pipe()
        with drivers_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _DRIVER_CODE, str(drivers_end.fileno()), *map(str, sys.path)],
                pass_fds=[drivers_end.fileno()],
                stdin=subprocess.DEVNULL,
                # Results go to standard output, and Ray's chatter must not.
                stdout=_STANDARD_ERROR,
                # Ctrl-C is for the caller to act on.
                start_new_session=True,
            )
        atexit.register(self._stop_and_wait)

    def is_usable(self) -> bool:
        # A forked child has this object too.
        return self._owner_pid == os.getpid() and not self._connection.closed

    def run(self, is_import: bool, tasks: list[bytes]) -> list[bytes]:
        try:
            self._connection.send((is_import, tasks))
            answer: list[bytes] | Error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._stop()
            raise Error(f"the local Ray cluster has ended, with exit code {self._process.wait()}") from None
        except BaseException:
            # The answer that is still to come would be taken for the next call's.
            self._stop()
            raise
        if isinstance(answer, Error):
            raise answer
        return answer

    def _stop(self) -> None:
        if not self._connection.closed:
            self._process.terminate()
            self._connection.close()

    def _stop_and_wait(self) -> None:
        if self._owner_pid == os.getpid():
            self._stop()
            self._process.wait()


def serve(descriptor: int) -> None:
    """The driver's main function. Ray shuts the cluster down when this process exits."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="marey-ray-") as home, Connection(descriptor) as caller:
        os.environ.update(offline_environment(Path(home)))
        try:
            while True:
                is_import, tasks = caller.recv()
                caller.send(_answer(is_import, tasks))
        except (EOFError, ConnectionError):  # the caller has gone
            return


def offline_environment(home: Path) -> dict[str, str]:
    """The variables that keep Ray to this machine. They must be set before Ray is imported. `home` is a new folder."""
    # Even with no dashboard and no usage reports, a head node asks the clouds' metadata addresses where it is running.
    # No option stops that, but it does not ask if its home has the file that Ray's cluster launcher leaves there.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        # The workers must still find the packages in the real home.
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name this holds on Linux too. Without it, Ray swaps loopback for the machine's own address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _answer(is_import: bool, tasks: list[bytes]) -> list[bytes] | Error:
    try:
        if not ray_tasks.has_joined():
            _start_cluster()
        return ray_tasks.run(is_import, tasks)
    except Error as error:
        return error


def _start_cluster() -> None:
    ray = ray_tasks.import_ray()
    try:
        ray.init(
            "local",
            include_dashboard=False,
            num_gpus=0,
            # A node that finds a TPU asks Google's metadata address about it.
            resources={"TPU": 0},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except Exception as error:
        raise Error(f"cannot start a local Ray cluster: {error}") from None
