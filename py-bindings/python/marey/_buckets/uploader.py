"""The process beside a recording to a bucket. It sends the spool's files, and relays requests for captures."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from marey._buckets.sending import CAPTURE_REQUEST, Sender
from marey._buckets.spool import Spool
from marey._buckets.store import Store
from marey._common.bucket_urls import Address
from marey._native import Error

_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 10
# Once the recording is over, a bucket that fails is tried for so long. After that the spool waits for a repair.
_LINGER_SECONDS = 60


def main(scheme: str, path: str, folder: str, is_bounded: str) -> None:
    # A scheduler signals all of a job's processes, and this one must outlast the rank.
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    spool, is_over = Spool(Path(folder)), threading.Event()
    connect = functools.cache(functools.partial(Store, Address(scheme, path)))
    sending = threading.Thread(target=_keep_sending, args=(spool, connect, is_over, is_bounded == "True"), daemon=True)
    sending.start()
    threading.Thread(target=_keep_relaying, args=(spool, connect, is_over), daemon=True).start()
    while spool.is_recording():
        time.sleep(0.1)
    # Whoever reads the job's standard error must not have to wait for this process.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    is_over.set()
    sending.join(_LINGER_SECONDS)
    while sending.is_alive() and not spool.failing.exists() and spool.folder.exists():
        sending.join(_PAUSE_SECONDS)
    # An ordinary exit would wait for requests that are under way.
    os._exit(0)


def _keep_sending(spool: Spool, connect: Callable[[], Store], is_over: threading.Event, is_bounded: bool) -> None:
    sender, pause = Sender(spool), _PAUSE_SECONDS
    has_warned = has_warned_of_loss = False
    while spool.folder.exists():
        is_last = is_over.is_set()
        try:
            if not is_bounded and sender.make_room() and not has_warned_of_loss:
                has_warned_of_loss = True
                _warn(f"{spool.folder} is full, so the oldest parts that wait for the bucket are being dropped")
            sender.send_changes(connect(), is_over=is_last)
            spool.failing.unlink(missing_ok=True)
            if is_last:
                spool.remove()
            pause = _PAUSE_SECONDS
        except (Error, OSError, ValueError) as error:
            with contextlib.suppress(OSError):
                spool.failing.touch()
            if not has_warned:
                has_warned = True
                _warn(f"{error}. The job goes on, and its parts wait in {spool.folder}")
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if is_last:
            time.sleep(_PAUSE_SECONDS)
        else:
            is_over.wait(pause)


def _keep_relaying(spool: Spool, connect: Callable[[], Store], is_over: threading.Event) -> None:
    """The newer request wins, be it the bucket's or this rank's. One from before the start is for an earlier run."""
    ours, theirs = spool.trace / CAPTURE_REQUEST, spool.folder / CAPTURE_REQUEST
    started_ns = spool.owner.stat().st_mtime_ns
    while not is_over.wait(_PAUSE_SECONDS):
        with contextlib.suppress(Error, OSError):  # the sender says what is wrong
            store = connect()
            in_bucket = _issued_ns(theirs) if store.download(CAPTURE_REQUEST, theirs) else 0
            here = _issued_ns(ours)
            if here > in_bucket:
                store.upload(CAPTURE_REQUEST, ours.read_bytes())
            elif in_bucket > max(here, started_ns):
                theirs.replace(ours)


def _issued_ns(request: Path) -> int:
    """0 if there is no request that can be read."""
    try:
        return int(json.loads(request.read_bytes())["issued_ns"])
    except (OSError, ValueError, LookupError, TypeError, OverflowError):
        return 0


def _warn(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"marey: {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
