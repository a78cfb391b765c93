"""Headless Chromium, driven by Playwright. A test takes the fixture `page`."""

import os
import shutil
from urllib.parse import urlsplit

import pytest

_PATIENCE_MS = 60_000  # only ever reached by a test that is failing
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
# Playwright itself turns off background networking, sync and updates. No name but ours resolves.
_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


# Not for a whole session: Playwright keeps an event loop running, under which asyncio.run fails.
@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


@pytest.fixture
def page(browser):
    """A new tab. Its test fails on a script's error, a breach of the page's policy, or a fetch from afar."""
    problems = []

    def note_request(request):
        url = urlsplit(request.url)
        if url.scheme not in ("file", "data", "blob") and url.hostname != "127.0.0.1":
            problems.append(f"fetched {request.url}")

    def note_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    with browser.new_context(viewport=DESKTOP) as context:
        context.set_default_timeout(_PATIENCE_MS)
        tab = context.new_page()
        tab.on("request", note_request)
        tab.on("console", note_message)
        tab.on("pageerror", lambda error: problems.append(str(error)))
        yield tab
    assert not problems


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")
