"""The objects under a URL, through fsspec's file systems, which find credentials as each cloud's own tools do."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from marey._common.bucket_urls import Address, is_plain_path
from marey._native import Error

PARALLEL_REQUESTS = 16

# By default a server that is gone would be waited for for minutes. Whoever calls tries again anyway.
_OPTIONS: dict[str, dict[str, Any]] = {
    "s3": {"config_kwargs": {"retries": {"total_max_attempts": 1}}},
    "gs": {"requests_timeout": 30},
    "az": {"anon": False},
}


class Stamp(NamedTuple):
    """Tells one version of an object from the next."""

    size_bytes: int
    etag: str


class Store:
    """Names are relative to the address, and the empty name is the address itself."""

    def __init__(self, address: Address) -> None:
        address.require_library()
        import fsspec

        self.address = address
        with self._explaining("reached"):
            options = _OPTIONS[address.scheme]
            self._files = fsspec.filesystem(
                address.scheme, skip_instance_cache=True, use_listings_cache=False, **options
            )

    def list(self, folder: str = "", *, recursive: bool = True) -> dict[str, Stamp]:
        found = []
        with self._explaining("read"), contextlib.suppress(FileNotFoundError):
            # `find` would take a refusal for an empty folder.
            found = self._files.ls(self._key(folder), detail=True)
            if recursive:
                found = self._files.find(self._key(folder), detail=True).values()
        prefix = self.address.path + "/"
        files = [it for it in found if it["type"] == "file" and it["name"].startswith(prefix)]
        stamps = {it["name"].removeprefix(prefix): Stamp(it["size"], it.get("ETag") or it.get("etag")) for it in files}
        return {name: stamp for name, stamp in stamps.items() if is_plain_path(name)}

    def download(self, name: str, file: Path) -> bool:
        """False if there is no such object."""
        draft = file.with_name(f".{file.name}.download")
        with self._explaining("read"), contextlib.suppress(FileNotFoundError):
            self._files.get_file(self._key(name), str(draft))
            draft.replace(file)
            return True
        return False

    def read(self, name: str, start: int, end: int) -> bytes | None:
        """None if there is no such object."""
        with self._explaining("read"), contextlib.suppress(FileNotFoundError):
            return bytes(self._files.cat_file(self._key(name), start=start, end=end))
        return None

    def upload(self, name: str, content: bytes) -> None:
        with self._explaining("written"):
            self._files.pipe_file(self._key(name), content)

    def delete(self, name: str) -> None:
        with self._explaining("written"), contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._key(name))

    def _key(self, name: str) -> str:
        return f"{self.address.path}/{name}" if name else self.address.path

    @contextlib.contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each cloud's library has exceptions of its own
            # A signed URL carries its secret in the query.
            cause = " ".join(re.sub(r"\?\S+", "", str(error)).split()).rstrip(".")
            raise Error(f"{self.address} cannot be {verb} ({cause}); check its name and your credentials") from None
