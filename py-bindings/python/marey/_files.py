"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from marey._native import Error

# One slash is enough, because pathlib turns `s3://bucket` into `s3:/bucket`. fsspec chains schemes with `::`.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*::)*[A-Za-z][A-Za-z0-9+._-]+:/")


def local_path(path: str | bytes | os.PathLike[str]) -> str:
    """A path that a user gave, with `~` expanded. A URL is refused, since it would name a local folder like `s3:`."""
    name = os.fsdecode(path)
    if _URL.match(name):
        raise Error(
            f"{name!r} is a URL, and marey reads and writes only files; "
            "give a path on a local or mounted disk, and copy from or to there"
        )
    return os.path.expanduser(name)


@contextlib.contextmanager
def replacing(file: str) -> Iterator[BinaryIO]:
    target = os.path.realpath(file)
    draft = os.path.join(os.path.dirname(target), f".marey-export-{uuid.uuid4().hex}")
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(draft, "wb") as out:
            yield out
        os.replace(draft, target)
    except OSError as error:
        raise Error(f"{file!r} cannot be written: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
