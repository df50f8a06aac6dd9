"""Temporary folders. A recorded process needs none, so `import marey` does not load this file or `tempfile`."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

from marey._native import Error


def temporary_folder() -> str:
    try:
        return tempfile.mkdtemp(prefix="marey-")
    except OSError as error:
        raise Error(f"that needs a temporary folder; set TMPDIR to one ({error})") from None


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    folder = temporary_folder()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
