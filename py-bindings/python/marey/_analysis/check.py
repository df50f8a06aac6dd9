"""`check`."""

from __future__ import annotations

import json
from typing import Any

from marey import _native
from marey._analysis.importing import Sources, find_or_import, source_paths
from marey._common.bucket_urls import Address, bucket_address
from marey._common.scratch import scratch_folder


def check(path: Sources, *, repair: bool = False) -> dict[str, Any]:
    """Validate a trace, and return what `marey check --json` prints. It takes whatever `marey.open` takes.

    With `repair`, first seal the journals that killed processes left behind. That is refused while any still records.
    For a bucket, it also sends what recordings have left in this machine's spools.
    """
    first, *others = source_paths(path)
    address = bucket_address(first)
    if repair and address is not None and not others:
        return _repair_bucket(address)
    folder = find_or_import([first, *others], engine=None)
    folder.write_held_rows()
    report: dict[str, Any] = json.loads(_native.check(folder.path, repair))
    return report


def _repair_bucket(address: Address) -> dict[str, Any]:
    from marey._buckets.mirror import Mirror, send_what_is_left

    send_what_is_left(address)
    with scratch_folder() as scratch:
        mirror = Mirror(address, scratch)
        mirror.refresh()
        mirror.complete()
        with mirror.sending_changes():
            report: dict[str, Any] = json.loads(_native.check(str(mirror.path), True))
    return report
