"""A local copy of what a bucket holds, for the commands that read it. Parts come only as far as they are read."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from marey._buckets.parts import LazyParts
from marey._buckets.sending import CAPTURE_REQUEST, Sender, files_of, sending_order
from marey._buckets.spool import spools_left
from marey._buckets.store import PARALLEL_REQUESTS, Stamp, Store
from marey._common.bucket_urls import Address
from marey._common.progress import ProgressBar
from marey._native import TRACE_FOLDERS, Error, RemoteFolder

_LEAST_BYTES_FOR_A_BAR = 50_000_000


class Mirror:
    def __init__(self, address: Address, parent: str) -> None:
        self._store = Store(address)
        # It has the source's own name, which messages and imports show.
        self.path = Path(parent, address.path.rpartition("/")[2])
        self._fetched: dict[str, Stamp] = {}
        self._parts = LazyParts(self._store, self.path)
        self._registration = RemoteFolder(self.path, self._parts.fetch)

    def fetch_source(self) -> None:
        """A trace of marey's, or else another profiler's file, or the JSON files of a folder."""
        if self._fetch_descriptions():
            self._fetch_rows()
            return
        files = {name: stamp for name, stamp in self._store.list(recursive=False).items() if ".json" in name}
        if files:
            self._fetch(files)
        elif not self._store.download("", self.path):
            raise self._no_trace()

    def fetch_processes(self) -> None:
        if not self._fetch_descriptions():
            raise self._no_trace()

    def refresh(self) -> None:
        """Fetches what is new. Descriptions go first: a process that is closed by then has all its parts in place."""
        self.fetch_processes()
        self._fetch_rows()

    def complete(self) -> None:
        """Fetches all of every part, for whoever takes the files without marey's reader in this process."""
        self._parts.fetch_all()

    def send_capture_request(self) -> None:
        self._store.upload(CAPTURE_REQUEST, (self.path / CAPTURE_REQUEST).read_bytes())

    @contextlib.contextmanager
    def sending_changes(self) -> Iterator[None]:
        before = files_of(self.path)
        yield
        after = files_of(self.path)
        for name in sorted(after, key=sending_order):
            if after[name] != before.get(name):
                self._store.upload(name, (self.path / name).read_bytes())
        for name in before.keys() - after.keys():
            self._store.delete(name)

    def _fetch_descriptions(self) -> bool:
        descriptions = self._store.list("processes", recursive=False)
        self._fetch(descriptions)
        return bool(descriptions)

    def _fetch_rows(self) -> None:
        listed = self._store.list()
        folders = set(TRACE_FOLDERS) - {"processes"}
        rows = {name: stamp for name, stamp in listed.items() if os.path.dirname(name) in folders}
        for name, stamp in rows.items():
            if name.endswith(".parquet") and self._fetched.get(name) != stamp:
                self._parts.add(name, stamp.size_bytes)
                self._fetched[name] = stamp
        self._fetch(rows)
        for name in self._fetched.keys() - listed.keys():
            (self.path / name).unlink(missing_ok=True)
            self._parts.remove(name)
            del self._fetched[name]

    def _fetch(self, files: dict[str, Stamp]) -> None:
        new = {name: stamp for name, stamp in files.items() if self._fetched.get(name) != stamp}
        needed_bytes = sum(stamp.size_bytes for stamp in new.values())
        if needed_bytes > shutil.disk_usage(self.path.parent).free:
            raise Error(
                f"{self._store.address} holds {needed_bytes / 1e9:.1f} GB, more than is free in the temporary folder; "
                "set TMPDIR to a larger one"
            )
        for folder in {os.path.dirname(name) for name in new}:
            (self.path / folder).mkdir(parents=True, exist_ok=True)
        pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        try:
            with contextlib.closing(ProgressBar("Fetching")) as bar:
                done_bytes = 0
                downloads = pool.map(lambda name: self._store.download(name, self.path / name), new)
                for name, _ in zip(new, downloads, strict=True):
                    self._fetched[name] = new[name]
                    done_bytes += new[name].size_bytes
                    if needed_bytes >= _LEAST_BYTES_FOR_A_BAR:
                        bar.show(done_bytes / needed_bytes)
        finally:
            pool.shutdown(cancel_futures=True)

    def _no_trace(self) -> Error:
        return Error(f"{self._store.address} holds no trace; check the bucket's name and the path in it")


def send_what_is_left(address: Address) -> None:
    """Empties the spools that ended recordings have left on this machine."""
    for spool in spools_left(address, os.environ.get("MAREY_SPOOL")):
        Sender(spool).send_changes(Store(address), is_over=True)
        spool.remove()
