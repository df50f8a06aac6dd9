"""Brings a bucket up to date with a spool, in an order that leaves a readable trace wherever it stops."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import NamedTuple

from marey._buckets.spool import Spool
from marey._buckets.store import Store

CAPTURE_REQUEST = "capture.json"
# `marey.stragglers()` reads the latest steps from the spool, so parts stay there for a while after they are sent.
_KEPT_SECONDS = 600
_MOST_BYTES = 2 << 30
_ENDINGS = (".parquet", ".arrows", ".json")


class Version(NamedTuple):
    size_bytes: int
    modified_ns: int


def files_of(trace: Path) -> dict[str, Version]:
    """The finished files in a trace's folders, by their names in a bucket."""
    versions = {}
    for file in trace.glob("*/*"):
        if file.name.endswith(_ENDINGS) and not file.name.startswith("."):
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                versions[f"{file.parent.name}/{file.name}"] = Version(status.st_size, status.st_mtime_ns)
    return versions


def sending_order(name: str) -> tuple[bool, str, bool]:
    """A step's row follows its detail, and a process's description follows all that it speaks of."""
    return name.startswith("processes/"), name.rpartition("/")[2], name.startswith("steps/")


class Sender:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._sent: dict[str, Version] = {}

    def send_changes(self, store: Store, *, is_over: bool) -> None:
        trace = self._spool.trace
        # Descriptions are read before parts are listed: a process that is closed by then has all its parts in place.
        descriptions = {}
        for name, version in files_of(trace).items():
            if name.startswith("processes/") and (is_over or self._sent.get(name) != version):
                with contextlib.suppress(FileNotFoundError):
                    descriptions[name] = version, _for_the_bucket((trace / name).read_bytes(), is_over)
        present = files_of(trace)
        for name in sorted(present, key=sending_order):
            if not name.startswith("processes/") and self._sent.get(name) != present[name]:
                self._send(store, name, present[name])
        if is_over:
            # A killed process leaves its last rows in journals, which every reader takes as they are.
            for journal in self._spool.journals.glob("*.arrows"):
                store.upload(f"journals/{journal.name}", journal.read_bytes())
                self._sent.pop(f"journals/{journal.name}", None)
        for name, (version, content) in descriptions.items():
            store.upload(name, content)
            self._sent[name] = version
        # The recorder has deleted these: copies of journals, parts past its limit, or a discarded recording.
        for name in sorted(self._sent.keys() - present.keys(), key=sending_order, reverse=True):
            store.delete(name)
            del self._sent[name]

    def _send(self, store: Store, name: str, version: Version) -> None:
        with contextlib.suppress(FileNotFoundError):  # the recorder has deleted it since the listing
            store.upload(name, (self._spool.trace / name).read_bytes())
            self._sent[name] = version

    def make_room(self) -> int:
        """Deletes parts that were sent long ago, and others past the limit. Returns how many were unsent."""
        parts = {name: version for name, version in files_of(self._spool.trace).items() if name.endswith(".parquet")}
        excess_bytes = sum(version.size_bytes for version in parts.values()) - _MOST_BYTES
        long_ago_ns = time.time_ns() - _KEPT_SECONDS * 10**9
        lost = 0

        def worth(name: str) -> tuple[bool, bool, int]:
            return name not in self._sent, name.startswith("steps/"), parts[name].modified_ns

        for name in sorted(parts, key=worth):
            is_sent = name in self._sent
            if excess_bytes > 0 or (is_sent and parts[name].modified_ns < long_ago_ns):
                (self._spool.trace / name).unlink(missing_ok=True)
                self._sent.pop(name, None)
                excess_bytes -= parts[name].size_bytes
                lost += not is_sent
        return lost


def _for_the_bucket(description: bytes, is_over: bool) -> bytes:
    """With no spool's folder, even a reader on this machine keeps to the bucket, and so sees no gap in the parts."""
    process = json.loads(description)
    if process.get("spool") is not None:
        process["spool"] = None if is_over else {**process["spool"], "folder": ""}
    return json.dumps(process).encode()
