"""Opens reports in Chromium, offline."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@contextlib.contextmanager
def visit(browser, file, **options):
    """Fails if the page reports an error, opens a dialog or asks for anything outside itself."""
    problems = []
    with browser.new_context(viewport={"width": 1440, "height": 1400}, offline=True, **options) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("requestfailed", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.goto(file.as_uri())
        yield page
    assert problems == []
