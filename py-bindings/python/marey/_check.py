from __future__ import annotations

import json
import os
from typing import Any

from marey import _native


def check(path: str | os.PathLike[str], *, repair: bool = False) -> dict[str, Any]:
    """Validate a trace, and return what `marey check --json` prints.

    With `repair`, first seal the journals that killed processes left behind. That is refused while any still records.
    """
    report: dict[str, Any] = json.loads(_native.check(os.fspath(path), repair))
    return report
