"""The one way in which an output is written.

An output is written under a hidden name and then renamed, so it appears whole or not at all. It never takes the place
of an input, and it keeps the permissions of what it replaces.
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Collection, Iterator
from typing import BinaryIO

from marey import _native
from marey._common.paths import local_path
from marey._native import Error

_STANDARD_OUTPUT = 1
_STANDARD_ERROR = 2


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a result was made from, and so must not be written over."""

    # The files and folders that were given.
    paths: Collection[str] = ()
    # The files that a trace was imported from, perhaps long ago. A trace keeps their names without their folders.
    imported_names: Collection[str] = ()


def checked_file(path: str | os.PathLike[str], inputs: Inputs) -> str:
    """Returns the path of an output file, unless writing there would lose an input or spoil a trace."""
    file = local_path(path)
    if not os.path.basename(file) or os.path.isdir(file):
        raise Error(f"{file!r} cannot be written: it is a folder; name a file")
    if _is_inside_a_trace(file):
        raise Error(f"{file!r} cannot be written: that place is part of a trace; choose another")
    if os.path.isfile(file):
        reason = _why_it_must_stay(file, inputs)
        if reason is not None:
            raise Error(f"{file!r} cannot be written: {reason}; choose another name")
    return file


def checked_page_file(path: str | os.PathLike[str], inputs: Inputs) -> str:
    """Returns the name of a report or a plot, if it may be written."""
    file = local_path(path)
    if not file.lower().endswith((".html", ".htm")) and not is_stream(file):
        raise Error(f"a page needs a file that ends in .html, not {file!r}")
    return checked_file(file, inputs)


def is_stream(file: str) -> bool:
    """Whether no rename can replace the file, so that bytes must be sent to it: a pipe, a device or a descriptor."""
    if not os.path.exists(file) or os.path.isdir(file):
        return False
    if is_standard_output(file) or _is_descriptor(file, _STANDARD_ERROR):
        return True
    # A link in /dev/fd may lead to a file that has no name.
    return not os.path.isfile(file) or not _is_same_file(file, os.path.realpath(file))


def is_standard_output(file: str) -> bool:
    return _is_descriptor(file, _STANDARD_OUTPUT)


@contextlib.contextmanager
def replacing(file: str) -> Iterator[BinaryIO]:
    """Yields an open draft, which becomes `file` if the block ends well."""
    with drafting_file(file) as draft, open(draft, "wb") as out:
        yield out
        out.flush()
        os.fsync(out.fileno())


@contextlib.contextmanager
def drafting_file(file: str, ending: str = "") -> Iterator[str]:
    """Yields the path of an empty draft with this ending, which becomes `file` if the block ends well."""
    if is_stream(file):
        with _draft(file, tempfile.gettempdir(), ending) as draft:
            _create(draft, 0o600)
            yield draft
            _send(draft, file)
        return
    # Links are followed, so that a link stays one.
    target = os.path.realpath(file)
    with _draft(file, _nearest_folder(target), ending) as draft:
        if os.path.lexists(target):
            _create(draft, 0o600)
            _copy_permissions(target, draft)
        else:
            _create(draft, 0o666)
        yield draft
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(draft, target)


@contextlib.contextmanager
def drafting_folder(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yields an empty draft, whose trace goes to a new or empty folder if the block ends well."""
    folder = local_path(path)
    if not folder:
        raise Error("the output's name is empty; name a new or empty folder")
    target = os.path.realpath(folder)
    if _is_inside_a_trace(target):
        raise Error(f"{folder!r} cannot be written: that place is part of a trace; choose another")
    # A folder that exists is filled and never replaced: a shell may be in it, and it has its own owner and mode.
    is_new = not os.path.lexists(target)
    with _draft(folder, _nearest_folder(target) if is_new else target) as draft:
        if not is_new:
            _require_empty(folder, draft)
        os.mkdir(draft)
        yield draft
        if is_new:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.rename(draft, target)
        else:
            _require_empty(folder, draft)
            _move_contents(draft, target)


@contextlib.contextmanager
def _draft(output: str, folder: str, ending: str = "") -> Iterator[str]:
    """Yields a hidden path in `folder`, and removes what is left there. Errors name the output instead."""
    draft = os.path.join(folder, f".marey-draft-{uuid.uuid4().hex}{ending}")
    try:
        yield draft
    except BrokenPipeError:
        raise  # the reader has had enough, which is no failure
    except OSError as error:
        raise Error(f"{output!r} cannot be written: {error.strerror or error}") from None
    except Error as error:
        raise Error(str(error).replace(_in_messages(draft), _in_messages(output))) from None
    finally:
        _remove(draft)


def _in_messages(path: str) -> str:
    """The path as the native module spells it."""
    return _native.printable(os.fsencode(path).decode(errors="replace"))


def _nearest_folder(target: str) -> str:
    """The nearest folder above the target that exists, so that a failure leaves no new folders behind."""
    folder = os.path.dirname(target)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return folder


def _create(file: str, mode: int) -> None:
    os.close(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def _copy_permissions(replaced: str, draft: str) -> None:
    """Gives the draft the owner, the group, the mode and the access lists of the file that it will replace."""
    old = os.stat(replaced)
    if not os.access(replaced, os.W_OK):
        raise PermissionError("it is read-only")
    # Only root may give a file away, and others may choose only among their own groups.
    with contextlib.suppress(OSError):
        os.chown(draft, -1, old.st_gid)
        os.chown(draft, old.st_uid, -1)
    # Some file systems have no modes. The draft then stays as private as it can be.
    with contextlib.suppress(OSError):
        shutil.copystat(replaced, draft)
        if os.stat(draft).st_gid != old.st_gid:
            os.chmod(draft, stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)


def _send(draft: str, stream: str) -> None:
    # Opening /dev/stdout anew would empty a file that the shell appends to.
    destination: str | int = stream
    for descriptor in _STANDARD_ERROR, _STANDARD_OUTPUT:
        if _is_descriptor(stream, descriptor):
            destination = descriptor
    if sys.stdout is not None:
        sys.stdout.flush()
    with open(draft, "rb") as source, open(destination, "wb", closefd=destination == stream) as out:
        shutil.copyfileobj(source, out)


def _require_empty(folder: str, draft: str) -> None:
    advice = "marey overwrites nothing, so name a new or empty folder"
    if not os.path.isdir(folder):
        raise Error(f"{folder!r} already exists and is no folder; {advice}")
    for name in sorted(os.listdir(folder)):
        if name != os.path.basename(draft):
            raise Error(f"{folder!r} already exists and holds {name!r}; {advice}")


def _move_contents(draft: str, folder: str) -> None:
    # A folder is a trace once it has `processes`, so that goes last.
    names = sorted(os.listdir(draft), key=lambda name: name == "processes")
    try:
        for name in names:
            os.rename(os.path.join(draft, name), os.path.join(folder, name))
    except BaseException:
        for name in reversed(names):
            if not os.path.lexists(os.path.join(draft, name)):
                _remove(os.path.join(folder, name))
        raise


def _remove(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.remove(path)


def _is_inside_a_trace(path: str) -> bool:
    """Whether a trace's readers would look there. A report may lie beside a trace's folders, but not in them."""
    for spelling in os.path.abspath(path), os.path.realpath(path):
        folder, name = os.path.split(spelling)
        if name == "capture.json" and _is_a_trace(folder):
            return True
        if os.path.basename(folder) in _native.TRACE_FOLDERS and _is_a_trace(os.path.dirname(folder)):
            return True
    return False


def _is_a_trace(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, "processes")) and os.path.isdir(os.path.join(folder, "steps"))


def _why_it_must_stay(file: str, inputs: Inputs) -> str | None:
    if any(_is_same_file(file, given) for given in _files_of(inputs)):
        return "it is one of the inputs, which would be lost"
    for spelling in file, os.path.realpath(file):
        name = os.fsencode(os.path.basename(spelling)).decode(errors="replace")
        if name in inputs.imported_names:
            return "the trace was imported from a file of that name, which would be lost"
    # This covers every file that a folder or a pattern stands for.
    if _native.is_another_tools_trace(file):
        return "it holds a profiler's trace, which would be lost"
    return None


def _files_of(inputs: Inputs) -> Iterator[str]:
    for path in inputs.paths:
        yield path
        # The files of a trace may be links to elsewhere.
        if _is_a_trace(path):
            for folder in _native.TRACE_FOLDERS:
                yield from glob.iglob(os.path.join(glob.escape(path), folder, "*"))


def _is_same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def _is_descriptor(file: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(file), os.fstat(descriptor))
    except OSError:
        return False
