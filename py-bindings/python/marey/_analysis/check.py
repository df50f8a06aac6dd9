"""`check`."""

from __future__ import annotations

import json
from typing import Any

from marey import _native
from marey._analysis.importing import Sources, find_or_import


def check(path: Sources, *, repair: bool = False) -> dict[str, Any]:
    """Validate a trace, and return what `marey check --json` prints. It takes whatever `marey.open` takes.

    With `repair`, first seal the journals that killed processes left behind. That is refused while any still records.
    """
    folder = find_or_import(path, engine=None)
    report: dict[str, Any] = json.loads(_native.check(folder.path, repair))
    return report
