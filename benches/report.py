"""The size and speed of reports of generated jobs, in headless Chromium. Exits with 1 if a target is missed.

The peer is a page with only plotly's own script and one small chart, which any offline page with plotly pays for.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

import plotly.graph_objects
from playwright.sync_api import Browser

import marey

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from browsing import chromium, visit
from generated import write_job

JOBS = {
    "1,024 ranks": {"ranks": 1024, "steps": 8, "layers": 96, "slow": 517},
    "10,000 steps": {"ranks": 4, "steps": 10_000, "layers": 8, "slow": 2, "worst_step": 7001},
    "16 ranks of 9,000 kernels": {"ranks": 16, "steps": 5, "layers": 2000, "slow": 3},
}
MOST_MB, MOST_FIRST_VIEW_MS, MOST_ZOOM_MS = 20, 2000, 100
TURNS = 5

# The frame after the one in which the condition first holds has been painted.
WHEN_PAINTED = """async (selector) => {
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector(selector)) await frame();
    await frame();
    await frame();
    return performance.now();
}"""
# Reading a pixel makes the browser finish the drawing.
ZOOMS = """() => [..."++++----"].map((key) => {
    const [canvas, began] = [document.getElementById("marey-canvas"), performance.now()];
    canvas.dispatchEvent(new KeyboardEvent("keydown", { key }));
    canvas.getContext("2d").getImageData(0, 0, 1, 1);
    return performance.now() - began;
})"""


def open_report(browser: Browser, file: Path) -> tuple[float, float, float]:
    """Milliseconds until the verdict, the graph and the flow show, until the charts do, and for the slowest zoom."""
    with visit(browser, file) as page:
        first, whole = (page.evaluate(WHEN_PAINTED, f"[data-state{state}]") for state in ("", "=complete"))
        return first, whole, max(page.evaluate(ZOOMS))


def open_peer(browser: Browser, file: Path) -> float:
    with visit(browser, file) as page:
        return page.evaluate(WHEN_PAINTED, ".main-svg")


def main() -> None:
    missed = False
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        peer = Path(scratch, "peer.html")
        plotly.graph_objects.Figure(plotly.graph_objects.Bar(y=[1, 2])).write_html(peer)
        for index, (name, job) in enumerate(JOBS.items()):
            folder, file = Path(scratch, str(index)), Path(scratch, f"{index}.html")
            write_job(folder, **job)
            began = time.monotonic()
            marey.open(folder).report(file)
            seconds, megabytes = time.monotonic() - began, file.stat().st_size / 1e6
            turns = [(*open_report(browser, file), open_peer(browser, peer)) for _ in range(TURNS)]
            first, whole, zoom, bare = map(statistics.median, zip(*turns, strict=True))
            print(
                f"{name}: written in {seconds:.1f} s, {megabytes:.1f} MB; first view {first:.0f} ms, with the charts "
                f"{whole:.0f} ms ({whole / bare:.1f} times a bare chart's); slowest zoom {zoom:.0f} ms",
                flush=True,
            )
            missed |= megabytes > MOST_MB or first > MOST_FIRST_VIEW_MS or zoom > MOST_ZOOM_MS
    sys.exit(missed)


if __name__ == "__main__":
    main()
