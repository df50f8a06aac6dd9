"""The progress bar of a long import or export."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


class ProgressBar:
    """The bar appears at the first report, so a quick import neither shows it nor loads rich."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: Progress | None = None

    def show(self, fraction: float) -> None:
        if self._bar is None and sys.stderr is not None and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task(self._label, total=1)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=fraction)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
