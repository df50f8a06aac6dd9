"""Other profilers' files, as a folder in marey's format."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from marey import _native
from marey._analysis.engine import Engine
from marey._common import outputs
from marey._common.bucket_urls import bucket_address
from marey._common.paths import local_path
from marey._common.progress import ProgressBar
from marey._common.scratch import scratch_folder, temporary_folder

if TYPE_CHECKING:
    from marey._buckets.mirror import Mirror

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# An import that nobody asked to save stays in memory if its rows take less than this, as those of 1 GB of JSON do.
MEMORY_BUDGET_BYTES = 320 << 20


class TraceFolder:
    """A folder in marey's format. If it is a temporary import or a bucket's copy, it lasts as long as this object."""

    def __init__(self, path: str, sources: list[str]) -> None:
        self.path = path
        # The working directory may change before an output is checked against the sources.
        self.sources = [os.path.abspath(source) for source in sources]
        self.mirrors: list[Mirror] = []
        self.held: _native.HeldRows | None = None
        self._writing = threading.Lock()

    def write_held_rows(self) -> None:
        """For what reads the folder itself, and not the trace that was opened with it."""
        with self._writing:
            if self.held is not None:
                self.held.write(self.path)
                self.held = None

    def complete(self) -> None:
        """Writes what is still only in memory, and fetches what is still only in a bucket."""
        self.write_held_rows()
        for mirror in self.mirrors:
            mirror.complete()


def find_or_import(sources: Sources, engine: Engine | None) -> TraceFolder:
    """A folder of marey's as it is, and anything else after an import into a temporary folder."""
    given = source_paths(sources)
    if _is_mareys(given):
        return TraceFolder(given[0], given)
    temporary = temporary_folder()
    folder = TraceFolder(os.path.join(temporary, "trace"), given)
    remove = weakref.finalize(folder, _remove, temporary, os.getpid())
    try:
        paths, folder.mirrors = _on_disk(given, temporary)
        if _is_mareys(paths):
            folder.path = paths[0]
            # Another process cannot fetch what it lacks.
            if engine is not None:
                folder.complete()
        else:
            os.mkdir(folder.path)
            folder.held = _convert(paths, folder.path, engine, MEMORY_BUDGET_BYTES)
    except BaseException:
        remove()
        raise
    return folder


def import_into(sources: Sources, folder: str | os.PathLike[str], engine: Engine | None) -> None:
    paths = source_paths(sources)
    with outputs.drafting_folder(folder) as draft, contextlib.ExitStack() as copies:
        if any(map(bucket_address, paths)):
            paths, mirrors = _on_disk(paths, copies.enter_context(scratch_folder()))
            for mirror in mirrors:
                mirror.complete()
        if _is_mareys(paths):
            _native.copy_trace(paths[0], draft)
        else:
            _convert(paths, draft, engine, memory_bytes=0)


def _convert(paths: list[str], folder: str, engine: Engine | None, memory_bytes: int) -> _native.HeldRows:
    with contextlib.closing(ProgressBar("Importing")) as bar:
        return _native.import_trace(paths, folder, bar.show, engine, memory_bytes)


def source_paths(sources: Sources) -> list[str]:
    """Local paths, and buckets' URLs."""
    listed = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    unusable = [path for path in listed if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path)]
    if unusable or not listed:
        given = unusable[0] if unusable else sources
        raise _native.Error(f"{given!r} is not a trace: give a file, a folder, a pattern or a list of those")
    return [str(bucket_address(path) or local_path(path)) for path in listed]


def _on_disk(sources: list[str], temporary: str) -> tuple[list[str], list[Mirror]]:
    """The sources, with copies in place of those that are in buckets, and what makes those copies."""
    paths, mirrors = list(sources), []
    for position, address in enumerate(map(bucket_address, sources)):
        if address is not None:
            from marey._buckets.mirror import Mirror

            mirror = Mirror(address, tempfile.mkdtemp(dir=temporary))
            mirror.fetch_source()
            paths[position] = str(mirror.path)
            mirrors.append(mirror)
    return paths, mirrors


def _is_mareys(paths: list[str]) -> bool:
    return len(paths) == 1 and bucket_address(paths[0]) is None and os.path.isdir(os.path.join(paths[0], "processes"))


def _remove(folder: str, owner_pid: int) -> None:
    # A forked child has the object too.
    if os.getpid() == owner_pid:
        shutil.rmtree(folder, ignore_errors=True)
