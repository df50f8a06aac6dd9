from __future__ import annotations

import json
from typing import Any

from marey import _native
from marey._analysis import importing as _importing


def check(path: _importing.Sources, *, repair: bool = False) -> dict[str, Any]:
    """Validate a trace, and return what `marey check --json` prints. It takes whatever `marey.open` takes.

    With `repair`, first seal the journals that killed processes left behind. That is refused while any still records.
    """
    stored = _importing.Stored.of(path, engine=None)
    report: dict[str, Any] = json.loads(_native.check(stored.folder, repair))
    return report
