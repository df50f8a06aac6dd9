"""The URL of a trace in a bucket."""

from __future__ import annotations

import importlib.util
import os
import re
from typing import NamedTuple

from marey._common.extras import missing_extra
from marey._native import Error

# One slash is enough, because pathlib turns `s3://bucket` into `s3:/bucket`.
_URL = re.compile(r"(s3|gs|az)://?(.*)", re.DOTALL)
# For each scheme, the module that reaches it and the extra that installs that.
_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "az": ("adlfs", "azure")}


class Address(NamedTuple):
    scheme: str
    # The bucket's name and the keys' prefix, with no slash at either end.
    path: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    def require_library(self) -> None:
        """It imports nothing, so a job can call it."""
        module, extra = _LIBRARIES[self.scheme]
        if importlib.util.find_spec(module) is None:
            raise missing_extra(module, extra, f"a trace at {self.scheme}://")


def bucket_address(given: str | bytes | os.PathLike[str]) -> Address | None:
    """None if that is no bucket's URL."""
    match = _URL.fullmatch(os.fsdecode(given))
    if match is None:
        return None
    address = Address(match[1], match[2].rstrip("/"))
    # These messages do not repeat the URL, which may hold a secret.
    if "?" in address.path or re.search(r"@|:", address.bucket):
        raise Error(f"a bucket's URL takes no credentials or options; write it like {address.scheme}://bucket/run")
    if not is_plain_path(address.path):
        raise Error(f"that is no path in a bucket; write it like {address.scheme}://bucket/run")
    return address


def is_plain_path(path: str) -> bool:
    """Whether it stays below any folder that it is joined to."""
    return path.isprintable() and not {"", ".", ".."} & set(path.split("/"))
