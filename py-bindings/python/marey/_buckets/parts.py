"""Parquet parts that stay in their bucket until a reader asks for some of their bytes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from marey._buckets.store import PARALLEL_REQUESTS, Store
from marey._native import Error

_BLOCK_BYTES = 16 << 10
# Longer stretches are split, so that they come in parallel and take little memory.
_BLOCKS_IN_A_REQUEST = 512


class LazyParts:
    """Each part is a sparse file of its full size, into which blocks are written as they are fetched."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._fetched_blocks: dict[Path, set[int]] = {}

    def add(self, name: str, size_bytes: int) -> None:
        part = self._folder / name
        part.parent.mkdir(parents=True, exist_ok=True)
        with part.open("wb") as file:
            file.truncate(size_bytes)
        self._fetched_blocks[part] = set()

    def remove(self, name: str) -> None:
        self._fetched_blocks.pop(self._folder / name, None)

    def fetch(self, pieces: Iterable[tuple[Path, int, int]]) -> None:
        """Takes the path, the start and the end of each piece. Several threads may call it at once."""
        missing: dict[Path, set[int]] = {}
        for part, start, end in pieces:
            if part in self._fetched_blocks:
                end = min(end, part.stat().st_size)
                blocks = set(range(start // _BLOCK_BYTES, -(-end // _BLOCK_BYTES)))
                missing.setdefault(part, set()).update(blocks - self._fetched_blocks[part])
        requests = [(part, run) for part, blocks in missing.items() for run in _runs(sorted(blocks))]
        pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        try:
            list(pool.map(lambda request: self._fetch_run(*request), requests))
        finally:
            pool.shutdown(cancel_futures=True)

    def fetch_all(self) -> None:
        self.fetch((part, 0, part.stat().st_size) for part in self._fetched_blocks)

    def _fetch_run(self, part: Path, blocks: range) -> None:
        start = blocks.start * _BLOCK_BYTES
        end = min(blocks.stop * _BLOCK_BYTES, part.stat().st_size)
        name = part.relative_to(self._folder).as_posix()
        content = self._store.read(name, start, end)
        if content is None or len(content) != end - start:
            raise Error(f"{self._store.address}/{name} has changed or gone since the trace was opened; open it again")
        try:
            with part.open("r+b") as file:
                file.seek(start, os.SEEK_SET)
                file.write(content)
        except OSError as error:
            raise Error(f"cannot keep what is fetched ({error.strerror}); set TMPDIR to a larger folder") from None
        self._fetched_blocks[part].update(blocks)


def _runs(blocks: list[int]) -> Iterable[range]:
    """The stretches of consecutive numbers."""
    for _, numbered in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
        run = [block for _, block in numbered]
        for first in run[::_BLOCKS_IN_A_REQUEST]:
            yield range(first, min(first + _BLOCKS_IN_A_REQUEST, run[-1] + 1))
