"""The local folder in which one recording waits to go to its bucket. This is all of buckets that a job loads."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from marey._common.bucket_urls import Address
from marey._native import Error

# The machine may vanish as soon as the job has ended, so the last parts are worth this much of a wait.
_LAST_UPLOAD_SECONDS = 20


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # The recorder writes these two, as it does for any trace with a spool.
        self.trace = folder / "trace"
        self.journals = folder / "journals"
        # The job and its uploader tell each other by these that the recording is over, and that the bucket fails.
        self.ended = folder / "ended"
        self.failing = folder / "failing"
        self.owner = folder / "owner"

    @classmethod
    def start(cls, address: Address, parent: str | None, *, is_bounded: bool) -> Spool:
        """Makes a private spool, and starts its uploader. A bounded recorder deletes its own parts."""
        try:
            os.makedirs(parent or tempfile.gettempdir(), exist_ok=True)
            spool = cls(Path(tempfile.mkdtemp(prefix=_prefix(address), dir=parent)))
            spool.owner.write_text(_identity(os.getpid()) or "")
            spool._start_uploader(address, is_bounded)
        except (OSError, subprocess.SubprocessError) as error:
            raise Error(f"{address} needs a local spool ({error}); give a folder with --spool") from None
        return spool

    def _start_uploader(self, address: Address, is_bounded: bool) -> None:
        """It is a process of its own, so that it never takes the job's GIL, and outlives a job that is killed."""
        command = [sys.executable, "-m", "marey._buckets.uploader", *address, str(self.folder), str(is_bounded)]
        import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        subprocess.run(
            # The shell leaves at once, so that the job has no child that it never started.
            ["/bin/sh", "-c", '"$@" &', "sh", *command],
            env={**os.environ, "MAREY_DISABLE": "1", "PYTHONPATH": import_path, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )

    def finish(self) -> bool:
        """Tells the uploader that the recording is over. Returns whether all of it reached the bucket."""
        try:
            self.ended.touch()
        except OSError:
            return False
        deadline = time.monotonic() + _LAST_UPLOAD_SECONDS
        while self.ended.exists() and not self.failing.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return not self.ended.exists()

    def is_recording(self) -> bool:
        try:
            owner = self.owner.read_text()
        except FileNotFoundError:
            return False
        return not self.ended.exists() and _identity(int(owner.partition(" ")[0] or 0)) == owner

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def spools_left(address: Address, parent: str | None) -> list[Spool]:
    """This user's spools for that URL whose recordings are over."""
    folders = sorted(Path(parent or tempfile.gettempdir()).glob(_prefix(address) + "*"))
    spools = [Spool(folder) for folder in folders if folder.lstat().st_uid == os.getuid()]
    return [spool for spool in spools if not spool.is_recording()]


def _prefix(address: Address) -> str:
    """With the host's name, since the parent folder may be shared and only this host can tell who still records."""
    return f"marey-spool-{hashlib.sha256(f'{os.uname().nodename} {address}'.encode()).hexdigest()[:16]}-"


def _identity(pid: int) -> str | None:
    """A process's id with its start time, which no later process shares. None if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    thread_count, start_time = int(fields[16]), int(fields[18])
    # A process whose main thread has ended is shown as a zombie too.
    return None if state == b"Z" and thread_count == 1 else f"{pid} {start_time}"
