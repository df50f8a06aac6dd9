"""Other profilers' files, as a folder in marey's format."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from marey import _native
from marey._analysis.ray_engine import Engine
from marey._common import files as _files

if TYPE_CHECKING:
    from rich.progress import Progress

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Stored:
    """A trace's folder. If it is a temporary import, it lasts as long as this object."""

    def __init__(self, folder: str, sources: list[str]) -> None:
        self.folder = folder
        # The working directory may change before an output is checked against them.
        self.sources = [os.path.abspath(source) for source in sources]

    @classmethod
    def of(cls, sources: Sources, engine: Engine | None) -> Stored:
        paths = paths_of(sources)
        if _is_mareys(paths):
            return cls(paths[0], paths)
        try:
            temporary = tempfile.mkdtemp(prefix="marey-")
        except OSError as error:
            raise _native.Error(f"an import needs a temporary folder; set TMPDIR to one ({error})") from None
        stored = cls(os.path.join(temporary, "trace"), paths)
        remove = weakref.finalize(stored, _remove, temporary, os.getpid())
        try:
            import_into(paths, stored.folder, engine)
        except BaseException:
            remove()
            raise
        return stored


def import_into(sources: Sources, folder: str | os.PathLike[str], engine: Engine | None) -> None:
    paths = paths_of(sources)
    with _files.drafting_folder(folder) as draft:
        if _is_mareys(paths):
            _native.copy_trace(paths[0], draft)
        else:
            with contextlib.closing(ProgressBar("Importing")) as bar:
                _native.import_trace(paths, draft, bar.show, engine)


def paths_of(sources: Sources) -> list[str]:
    listed = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    if not listed or not all(isinstance(path, str | bytes | os.PathLike) and os.fspath(path) for path in listed):
        raise _native.Error(f"{sources!r} is not a trace: give a file, a folder, a pattern or a list of those")
    return [_files.local_path(path) for path in listed]


def _is_mareys(paths: list[str]) -> bool:
    return len(paths) == 1 and os.path.isdir(os.path.join(paths[0], "processes"))


def _remove(folder: str, owner: int) -> None:
    # A forked child has the object too.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class ProgressBar:
    """It appears at the first report, so a quick import neither shows it nor loads rich."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: Progress | None = None

    def show(self, fraction: float) -> None:
        if self._bar is None and sys.stderr is not None and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task(self._label, total=1)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=fraction)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
