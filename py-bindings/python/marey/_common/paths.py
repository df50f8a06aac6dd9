"""The paths that users give."""

from __future__ import annotations

import os
import re

from marey._native import Error

# One slash is enough, because pathlib turns `s3://bucket` into `s3:/bucket`. fsspec chains schemes with `::`.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*::)*[A-Za-z][A-Za-z0-9+._-]+:/")


def local_path(path: str | bytes | os.PathLike[str]) -> str:
    """A path that a user gave, with `~` expanded. A URL is refused, since it would name a local folder like `s3:`."""
    name = os.fsdecode(path)
    if _URL.match(name):
        raise Error(
            f"{name!r} is a URL; give a path on a local or mounted disk. "
            "Only a trace that is recorded or read can be in a bucket (s3://, gs:// or az://)"
        )
    if "\0" in name:
        raise Error(f"{name!r} is no path, since it holds a zero byte")
    return os.path.expanduser(name)
