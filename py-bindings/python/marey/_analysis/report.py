"""The report: one HTML file that needs no network. Its data comes from Rust, and its code from `page/`."""

from __future__ import annotations

import base64
import functools
import gzip
import html
import json
import os
from collections.abc import Iterator
from importlib.resources import files
from string import Template

from marey._analysis import palette
from marey._common import outputs

_PAGE_FOLDER = files("marey._analysis") / "page"
_NOTEBOOK_HEIGHT_PX = 900


class Report:
    """A page that shows a trace. It appears inline in a notebook, and `save` writes it to a file."""

    def __init__(
        self,
        overview: bytes,
        steps: list[tuple[int, bytes]],
        warnings: list[str],
        left_out: list[str],
        inputs: outputs.Inputs,
    ) -> None:
        self._parts = {"run": overview} | {f"step-{number}": packed for number, packed in steps}
        self._warnings = warnings
        self._left_out = left_out
        self._inputs = inputs

    @property
    def warnings(self) -> list[str]:
        """What to know before trusting the page: missing ranks, dropped events, a recording cut short."""
        return list(self._warnings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a file whose name ends in `.html`."""
        with outputs.replacing(outputs.checked_page_file(path, self._inputs)) as out:
            out.write(self._page().encode())

    def _page(self) -> str:
        page = (_PAGE_FOLDER / "page.html").read_text(encoding="utf-8")
        style = (_PAGE_FOLDER / "page.css").read_text(encoding="utf-8")
        return Template(page).substitute(style=style, scripts="\n".join(self._scripts()))

    def _scripts(self) -> Iterator[str]:
        # All that comes from the trace is in base64, so no name can end a script.
        for name, packed in (self._parts | {"plotly": _packed_plotly()}).items():
            yield f'<script type="application/gzip" id="{name}">{_base64(packed)}</script>'
        colours = json.dumps({"kinds": palette.KINDS, "memory": palette.MEMORY})
        yield f'<script type="application/json" id="palette">{colours}</script>'
        yield f'<script type="importmap">{json.dumps({"imports": _inlined_modules()})}</script>'
        yield '<script type="module">import "marey/main.js";</script>'

    def __repr__(self) -> str:
        return "<marey report; it shows in a notebook, and save(path) writes it to a file>"

    def _repr_html_(self) -> str:
        style = f"width: 100%; height: {_NOTEBOOK_HEIGHT_PX}px; border: 0"
        page = html.escape(self._page())
        return f'<iframe title="marey report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _inlined_modules() -> dict[str, str]:
    """The page's modules as data URLs, by name. A page that is one file has nowhere else to import them from."""
    modules = {}
    for file in sorted(_PAGE_FOLDER.iterdir(), key=lambda file: file.name):
        if file.name.endswith(".js"):
            modules[f"marey/{file.name}"] = f"data:text/javascript;base64,{_base64(file.read_bytes())}"
    return modules


@functools.cache
def _packed_plotly() -> bytes:
    from plotly.offline import get_plotlyjs

    return gzip.compress(get_plotlyjs().encode(), compresslevel=6, mtime=0)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
